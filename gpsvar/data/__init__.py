"""From formulas and a frame to checked arrays, and the records that pass between stages."""
