"""Write a single file atomically."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from ctreg.errors import wrap_write_errors


@contextmanager
def stage_file(path: Path) -> Iterator[Path]:
    """Yield a temporary path whose file replaces `path` if the block ends without an error."""
    with wrap_write_errors(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".partial-", dir=path.parent) as staging_directory:
            staged_path = Path(staging_directory, path.name)
            yield staged_path
            staged_path.replace(path)
