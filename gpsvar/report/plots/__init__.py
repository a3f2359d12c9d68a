"""Plots, with a file for each subject. Each draws arrays or frames, and computes no estimate."""
