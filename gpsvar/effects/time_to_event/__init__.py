"""Risks from censored times: hazards, pseudo-outcomes, and what is reported of them."""
