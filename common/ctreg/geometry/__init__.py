"""Grids, volumes and displacement fields, and the mathematics on them."""
