"""Walk a directory tree, reporting unreadable entries instead of raising an error as `ctreg.io.directories` does."""

from collections.abc import Callable, Iterator
from pathlib import Path


def iterate_accessible_files(
    root: Path, output_directory: Path, report_problem: Callable[[Path, str], None]
) -> Iterator[Path]:
    """Yield the files below `root` that are not hidden, following symbolic links and entering each directory once.

    Args:
        root: the resolved directory to walk.
        output_directory: a resolved directory to skip, unless it contains `root`.
        report_problem: called with the path and the reason for each broken link and unreadable directory.
    """
    # A link to a parent of `root` is a cycle, and would also include the neighboring exports.
    visited = {root, *root.parents}

    def is_excluded(path: Path) -> bool:
        is_output = path.resolve().is_relative_to(output_directory) and not root.is_relative_to(output_directory)
        return path.name.startswith(".") or is_output

    def report_error(error: OSError) -> None:
        report_problem(Path(error.filename), error.strerror or "")

    for directory, directory_names, file_names in root.walk(on_error=report_error, follow_symlinks=True):
        for name in sorted(directory_names, reverse=True):
            path = directory / name
            if is_excluded(path) or path.resolve() in visited:
                directory_names.remove(name)
            else:
                visited.add(path.resolve())
        for name in file_names:
            path = directory / name
            if is_excluded(path):
                continue
            if path.is_file():
                yield path
            elif not path.exists():
                report_problem(path, "broken link" if path.is_symlink() else "not accessible")
