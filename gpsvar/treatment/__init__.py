"""The first stage: models of who gets what."""
