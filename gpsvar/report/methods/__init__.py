"""The Methods paragraph, written from a result's description."""
