"""The search for a regression's terms: Friedman's MARS (1991), with steps and swaps, beside two ridges."""
