"""The documented import path of `keep_freed_memory`, for programs that use the Python API."""

from ctreg.cli.process import keep_freed_memory

__all__ = ["keep_freed_memory"]
