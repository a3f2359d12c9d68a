"""Scores for three or more arms."""
