"""From a formula to a model matrix. Nothing outside this folder knows patsy."""
