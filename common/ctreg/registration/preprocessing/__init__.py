"""Preprocessing: from scans to an image pair, and the intensity corrections that need a rough alignment."""
