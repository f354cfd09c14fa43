"""Sampling and filtering primitives on tensors, independent of grids and patient coordinates."""
