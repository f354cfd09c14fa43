"""Abdominal organ registration with recursive cascades."""
