"""Models of the outcome: searched, written or learned, and those of its hazard and of its being missing."""
