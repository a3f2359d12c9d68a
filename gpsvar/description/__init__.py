"""Typed records of how a result was made. Each stage writes its own, and summaries and Methods read them."""
