"""The second stage: making the treated comparable, without a look at the outcome."""
