"""The search for a regression's terms: Friedman's MARS (1991), with steps and swaps, beside two ridges.

`search` runs the rounds. In each, `working_fit` fits the terms so far, `candidates` proposes others, and `stepwise`
adds, drops and swaps them by their entry thresholds.
"""
