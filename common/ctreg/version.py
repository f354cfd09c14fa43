"""The release, which each bundle's metadata.json must name too."""

__version__ = "0.10.0"
