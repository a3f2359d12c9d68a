"""Matching. `propensity` and `gps` are the designs, and the rest are their searches, which take and return arrays.

`greedy`, `kd_tree` and `nearest_in_plane` are compiled. They are imported lazily, since numba is slow to load.
"""
