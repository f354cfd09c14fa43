"""List and name the files of an input directory."""

from collections.abc import Iterator
from pathlib import Path


def get_stem(path: Path) -> str:
    """Return the name of `path` without its suffix, which may be double: `.nii.gz` or `.mrk.json`."""
    has_double_suffix = path.suffix.lower() == ".gz" or path.name.lower().endswith(".mrk.json")
    return Path(path.stem).stem if has_double_suffix else path.stem


def iterate_files(directory: Path) -> Iterator[Path]:
    """Yield every file and broken symbolic link below `directory`, in sorted order.

    Linked subdirectories are followed. Each directory is visited once, and a link to an ancestor is not followed.
    """
    root = directory.resolve()
    visited = {root, *root.parents, *directory.absolute().parents}

    def visit_directory(parent: Path) -> Iterator[Path]:
        for path in sorted(parent.iterdir()):
            if not path.is_dir():
                if path.is_file() or not path.exists():
                    yield path
            elif (target := path.resolve()) not in visited:
                visited.add(target)
                yield from visit_directory(path)

    return visit_directory(directory)
