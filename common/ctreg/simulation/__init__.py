"""Synthetic data: phantoms, motion, anatomical changes and a cone-beam model."""
