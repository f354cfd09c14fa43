"""Readers and writers. Only this package converts coordinate frames and units."""
