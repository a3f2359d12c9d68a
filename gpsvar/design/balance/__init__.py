"""Covariate balance: its measures, the report, and a paper's Table 1."""
