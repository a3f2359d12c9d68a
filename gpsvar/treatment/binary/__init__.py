"""Propensity scores for a binary treatment, and their calibration."""
