"""Outcome models: searched, written or learned."""
