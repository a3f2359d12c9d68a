"""Solvers, smoothers and searches: arrays in, arrays out."""
