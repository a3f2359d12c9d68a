"""Treatment effects and dose-response curves from observational data."""
