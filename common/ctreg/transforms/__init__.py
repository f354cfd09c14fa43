"""Image operations: field of view, HU calibration, anatomical masks, label maps and warping."""
