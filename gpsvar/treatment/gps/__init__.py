"""The generalized propensity score: a model of the mean and spread of a dose."""
