"""What users hold: estimates, with a description of how they were made."""
