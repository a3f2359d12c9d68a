"""The third stage: what the treatment does."""
