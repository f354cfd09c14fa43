"""Contour propagation, dose warping and accumulation, DVHs, clinical goals, and the evaluation of a course."""
