"""Resolve a planning system's DICOM export into one plan and its imaged fractions."""
