"""Tables and plots, from frames and arrays."""
