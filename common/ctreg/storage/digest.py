"""Checksums and content hashes that detect changed files and settings."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from isal import isal_zlib

from ctreg.errors import wrap_read_errors
from ctreg.io.directories import iterate_files

CHUNK_BYTES = 2**22


@lru_cache(maxsize=2**16)
def _compute_file_sha256(path: Path, *_cache_key: int) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


@lru_cache(maxsize=2**12)
def _compute_file_crc32(path: Path, size_bytes: int, *_cache_key: int) -> str:
    crc = 0
    with path.open("rb") as stream:
        while chunk := stream.read(CHUNK_BYTES):
            crc = isal_zlib.crc32(chunk, crc)
    return f"{size_bytes} bytes, crc32 {crc:08x}"


def compute_checksum(path: Path) -> str:
    """Return the size and CRC-32 of the file `path`, as a manifest stores them.

    Unlike a timestamp, the checksum survives a copy of the directory. It is computed as fast as the file is read.
    """
    stat = path.stat()
    return _compute_file_crc32(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino)


def _list_content_files(path: Path) -> list[Path]:
    """Return the files of a directory, or a file and the voxel files that it names if it is a detached header."""
    if path.is_dir():
        return [file for file in iterate_files(path) if file.is_file()]
    if path.suffix.lower() in (".mhd", ".nhdr"):
        header = path.read_text(encoding="latin-1")
        return [path, *sorted(file for file in path.parent.iterdir() if file.is_file() and file.name in header)]
    return [path]


def _compute_content_hash(path: Path) -> str:
    stat = path.stat()
    return _compute_file_sha256(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


def compute_digest(files: Mapping[str, Path], settings: object) -> str:
    """Return a SHA-256 of the content of `files` and of `settings`. File names do not affect it.

    Args:
        files: a file or directory for each role, such as `fixed`.
        settings: any value that JSON can encode; other objects are encoded by `str`.
    """
    hashes_by_role = {}
    for role, path in files.items():
        with wrap_read_errors(path):
            hashes_by_role[role] = [_compute_content_hash(file) for file in _list_content_files(path)]
    text = json.dumps([hashes_by_role, settings], sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()


def describe_component(component: Any) -> Any:
    """Return the class name and settings of a `component` that a config built, as JSON values.

    Dataclass fields with `repr=False` are not settings and are omitted.
    """
    if is_dataclass(component) and not isinstance(component, type):
        names = [field.name for field in fields(component) if field.repr]
        settings = {name: describe_component(getattr(component, name)) for name in names}
        return {"type": type(component).__name__} | settings
    if isinstance(component, partial):
        return {"type": describe_component(component.func)} | describe_component(component.keywords)
    if isinstance(component, Mapping):
        return {str(name): describe_component(value) for name, value in component.items()}
    if isinstance(component, list | tuple):
        return [describe_component(value) for value in component]
    if isinstance(component, bool | int | float | str | None):
        return component
    return getattr(component, "__qualname__", None) or re.sub(r" at 0x[0-9a-fA-F]+", "", repr(component))
