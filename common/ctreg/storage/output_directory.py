"""Lock an output directory, and replace its result atomically.

A run replaces only the files that an earlier run listed in the manifest, `.ctreg.json`, which holds the run kind and
a checksum of each file. A run writes into `.ctreg-work/new`, moves the old files to `.ctreg-work/old` and the new files
to the directory, and commits by renaming the new manifest over the old one. Before that commit, an error rolls the
moves back; after a kill, the next run does.
"""

import json
import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from filelock import FileLock, Timeout

from ctreg.errors import OutputError, wrap_write_errors
from ctreg.io.tables import write_json
from ctreg.storage.digest import compute_checksum
from ctreg.storage.legacy import detect_legacy_outputs, detect_legacy_phantom
from ctreg.storage.run_kind import RunKind

FORMAT_VERSION = 1
MANIFEST_NAME = ".ctreg.json"
WORK_DIRECTORY_NAME = ".ctreg-work"
LOCK_NAME = ".ctreg.lock"
COMPLETION_MARKERS = ("metrics.json", "summary.json")
"""These files are removed first and installed last, so a result is complete wherever one exists."""


def resolve_input_paths(inputs: Iterable[Path]) -> frozenset[Path]:
    """Return the resolved paths of `inputs`. For a symbolic link, both the link and its target are included."""
    return frozenset(resolved for path in inputs for resolved in (path.resolve(), path.parent.resolve() / path.name))


def _list_files(path: Path) -> list[Path]:
    """Return the files and symbolic links at or below `path`, without following a link."""
    if path.is_dir() and not path.is_symlink():
        return [file for child in sorted(path.iterdir()) for file in _list_files(child)]
    return [path] if os.path.lexists(path) else []


def _list_relative_paths(directory: Path) -> list[str]:
    return [path.relative_to(directory).as_posix() for path in _list_files(directory)]


def _compute_checksums(directory: Path, names: Iterable[str]) -> dict[str, str]:
    return {name: compute_checksum(directory / name) for name in names}


def _has_checksum(path: Path, checksum: str | None) -> bool:
    return path.is_file() and not path.is_symlink() and compute_checksum(path) == checksum


def _move_files(names: Iterable[str], source: Path, target: Path, *, markers_last: bool) -> None:
    """Move files without replacing any, and remove the subdirectories of `source` that become empty."""
    for name in sorted(names, key=lambda name: (name in COMPLETION_MARKERS) == markers_last):
        if os.path.lexists(target / name):
            raise OutputError(f"{target / name} is in the way; move it")
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).rename(target / name)
        with suppress(OSError):
            for parent in Path(name).parents[:-1]:
                (source / parent).rmdir()


def _read_manifest(path: Path) -> tuple[str, dict[str, str]]:
    """Return the run kind, and the checksum of each file by its relative path."""
    try:
        manifest = json.loads(path.read_bytes())
        if manifest["format_version"] != FORMAT_VERSION:
            raise OutputError(f"{path} has format version {manifest['format_version']}; upgrade ctreg to write there")
        checksums = {str(name): str(checksum) for name, checksum in manifest["files"].items()}
        if any(Path(name).anchor or ".." in Path(name).parts for name in checksums):
            raise ValueError("a file is outside the directory")
        if not isinstance(manifest["run"], str):
            raise TypeError("the run kind is not a string")
        return manifest["run"], checksums
    except OutputError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise OutputError(f"{path} is damaged; delete it, or choose another --output_dir") from error


def _roll_back_replacement(directory: Path) -> None:
    """Undo an uncommitted replacement and delete the work directory. Safe to interrupt and repeat."""
    work_directory = directory / WORK_DIRECTORY_NAME
    staging_directory, backup_directory = work_directory / "new", work_directory / "old"
    pending_manifest = work_directory / MANIFEST_NAME
    if pending_manifest.exists():
        _, checksums = _read_manifest(pending_manifest)
        installed_names = [
            name
            for name in json.loads(pending_manifest.read_bytes())["written"]
            if not (staging_directory / name).exists() and _has_checksum(directory / name, checksums[name])
        ]
        _move_files(installed_names, directory, staging_directory, markers_last=False)
        _move_files(_list_relative_paths(backup_directory), backup_directory, directory, markers_last=True)
        pending_manifest.unlink()
    shutil.rmtree(work_directory, ignore_errors=True)  # The result is already consistent; the next run retries.


@dataclass
class OutputDirectory:
    """An output directory that one run has locked with `lock_output_directory`.

    Attributes:
        path: the directory.
        run_kind: a `RunKind`, or a bundle's string.
        names: the files and subdirectories that this kind of run writes. No foreign file may have such a name.
        inputs: the run's input paths, from `resolve_input_paths`.
        files: the checksum of each file that ctreg wrote, by its path relative to the directory.
    """

    path: Path
    run_kind: str
    names: Collection[str]
    inputs: Collection[Path]
    files: dict[str, str]

    @property
    def is_complete(self) -> bool:
        """Whether the directory holds an earlier result whose files are all unchanged."""
        return bool(self.files) and all(_has_checksum(self.path / name, value) for name, value in self.files.items())

    def check_replaceable(self, additional_names: Iterable[str] = ()) -> None:
        """Check that the outputs, the earlier result and the relative paths `additional_names` can be replaced.

        Raises:
            OutputError: if one of them is an input, or a foreign or edited file. Such a file would be overwritten or,
                in one of the run's subdirectories, be mistaken for an output.
        """
        resolved_directory = self.path.resolve()
        top_level_names = {Path(name).parts[0] for name in (*self.names, *self.files, *additional_names)}
        with wrap_write_errors(self.path):
            for top_level_name in sorted(top_level_names):
                for path in _list_files(self.path / top_level_name):
                    relative_path = path.relative_to(self.path)
                    lineage = (relative_path, *relative_path.parents[:-1])
                    if any(resolved_directory / ancestor in self.inputs for ancestor in lineage):
                        raise OutputError(f"the input {path} would be overwritten; choose another --output_dir")
                    checksum = self.files.get(relative_path.as_posix())
                    if not (_has_checksum(path, checksum) or path.name.startswith(".")):
                        problem = "has changed since ctreg wrote it" if checksum else "was not written by ctreg"
                        raise OutputError(f"{path} {problem}; move it, or choose another --output_dir")

    def remove(self) -> None:
        """Delete the earlier result and its manifest. Files that ctreg did not write stay."""
        with self.stage_replacement():
            pass
        with wrap_write_errors(self.path):
            (self.path / MANIFEST_NAME).unlink()

    @contextmanager
    def stage_replacement(self, keep_other_files: bool = False) -> Iterator[Path]:
        """Yield an empty staging directory, whose files atomically replace the earlier result if the block succeeds.

        Args:
            keep_other_files: keep those files of the earlier result that are not staged again.
        """
        staging_directory = self.path / WORK_DIRECTORY_NAME / "new"
        with wrap_write_errors(self.path):
            _roll_back_replacement(self.path)
            try:
                staging_directory.mkdir(parents=True)
                yield staging_directory
                if self.run_kind == RunKind.PHANTOM and not (self.path / MANIFEST_NAME).exists():
                    self.files = _compute_checksums(self.path, detect_legacy_phantom(self.path, staging_directory))
                self._commit_files(staging_directory, keep_other_files)
            finally:
                _roll_back_replacement(self.path)

    def _commit_files(self, staging_directory: Path, keep_other_files: bool) -> None:
        work_directory = staging_directory.parent
        staged = _compute_checksums(staging_directory, _list_relative_paths(staging_directory))
        self.check_replaceable(staged)
        files = (self.files if keep_other_files else {}) | staged
        manifest = {"format_version": FORMAT_VERSION, "run": self.run_kind, "files": files, "written": list(staged)}
        write_json(work_directory / "manifest.partial", manifest)
        pending_manifest = (work_directory / "manifest.partial").rename(work_directory / MANIFEST_NAME)
        obsolete_names = [
            name for name in self.files if (name in staged or not keep_other_files) and (self.path / name).exists()
        ]
        _move_files(obsolete_names, self.path, work_directory / "old", markers_last=False)
        _move_files(staged, staging_directory, self.path, markers_last=True)
        pending_manifest.replace(self.path / MANIFEST_NAME)
        self.files = files


@contextmanager
def _acquire_lock(path: Path) -> Iterator[None]:
    """Create and lock a directory, and remove it again if it stays empty. The OS releases a killed run's lock."""
    if os.path.lexists(path) and not path.is_dir():
        raise OutputError(f"--output_dir {path} is a file")
    created_directories = list(takewhile(lambda directory: not directory.exists(), (path, *path.parents)))
    lock = FileLock(path / LOCK_NAME, timeout=0)
    with wrap_write_errors(path):
        path.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise OutputError(
                f"another run is writing to {path}; wait for it, or choose another --output_dir"
            ) from None
    try:
        yield
    finally:
        with suppress(OSError):  # Unlink before the release, so that no other run can have locked this file.
            (path / LOCK_NAME).unlink()
        lock.release()
        with suppress(OSError):
            for directory in created_directories:
                directory.rmdir()


def _find_earlier_files(path: Path, run_kind: str) -> dict[str, str]:
    """Return the checksums of the earlier result's files. Raise if that result is of another run kind."""
    if (path / MANIFEST_NAME).exists():
        earlier_kind, checksums = _read_manifest(path / MANIFEST_NAME)
        results = {earlier_kind: checksums} if any(os.path.lexists(path / name) for name in checksums) else {}
    else:
        results = {kind: _compute_checksums(path, names) for kind, names in detect_legacy_outputs(path).items()}
    if results and run_kind not in results:
        earlier_kind, checksums = next(iter(results.items()))
        example_name = max(checksums, key=lambda name: name in COMPLETION_MARKERS)
        raise OutputError(
            f"{path} holds the result of another kind of run ({earlier_kind}: {example_name}); "
            f"choose another --output_dir for this {run_kind}"
        )
    return results.get(run_kind, {})


@contextmanager
def lock_output_directory(
    path: Path, run_kind: str, names: Collection[str], inputs: Collection[Path] = ()
) -> Iterator[OutputDirectory]:
    """Lock a directory for one run, and roll back what a killed run left. Call `check_replaceable` before long work.

    Args:
        path: the output directory, which is created if necessary.
        run_kind: a `RunKind`, or any string that names a bundle's run. The manifest stores it.
        names: the files and subdirectories that this kind of run writes.
        inputs: the run's input paths, from `resolve_input_paths`; none of them is ever replaced.

    Raises:
        OutputError: if another run has the lock, or the directory holds the result of another kind of run.
    """
    with _acquire_lock(path):
        with wrap_write_errors(path):
            _roll_back_replacement(path)
            files = _find_earlier_files(path, run_kind)
        yield OutputDirectory(path, run_kind, names, inputs, files)


def recover_directory(path: Path) -> None:
    """Make the directory `path` consistent for reading, if a run was killed while it replaced the result."""
    if (path / WORK_DIRECTORY_NAME / MANIFEST_NAME).exists():
        with _acquire_lock(path), wrap_write_errors(path):
            _roll_back_replacement(path)
