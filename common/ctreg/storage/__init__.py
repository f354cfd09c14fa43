"""The output directory: its manifest, its lock, and atomic replacement of its files."""
