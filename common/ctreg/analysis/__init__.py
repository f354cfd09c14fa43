"""Measurements of a registered case: what is propagated across the registration, and the records of metrics.json."""
