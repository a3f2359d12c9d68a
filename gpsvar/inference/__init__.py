"""Influence functions, covariances, intervals and bands."""
