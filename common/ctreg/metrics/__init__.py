"""Metrics of registration accuracy and regularity."""
