"""Simulations that can be run again. They use only the public names."""
