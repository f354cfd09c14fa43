"""The cases that a run's options specify."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from ctreg.api.options import RegistrationOptions
from ctreg.data.case import Case, PatientMode
from ctreg.errors import InputError
from ctreg.io.cases import read_case
from ctreg.io.datasets import find_cases, pair_with_atlas

SHARED_FILE_OPTIONS = ("start", "region", "exclude", "keep_rigid")
"""Files that may accompany a data set of pairs. They apply to each case that has no such file itself."""


@dataclass(frozen=True)
class CaseSource:
    """The single pair of the options, the cases of `dataset_dir`, or else a phantom.

    Attributes:
        options: the run's options.
        create_phantom: returns the bundle's phantom case for an optional seed.
        default_mode: the `PatientMode` of scans whose headers give none.
        first_is_atlas: whether a data set of single scans, with no `--fixed`, is registered to its first scan.
    """

    options: RegistrationOptions
    create_phantom: Callable[..., Case]
    default_mode: str = PatientMode.INTRA
    first_is_atlas: bool = False

    @property
    def input_files(self) -> dict[str, Path]:
        """The scans, labels, points, structure sets and doses of the options, by option name."""
        return {name: path for name, path in self.options.get_input_files().items() if name not in SHARED_FILE_OPTIONS}

    @cached_property
    def options_by_name(self) -> dict[str, RegistrationOptions]:
        """The options of each case of the data set. With an atlas, each scan is paired with that."""
        assert self.options.dataset_dir is not None
        atlas_files = self.input_files
        for option in atlas_files:
            if option.startswith("moving") or "fixed" not in atlas_files:
                raise InputError(f"give either --dataset_dir or --{option}, not both")
        entries = find_cases(self.options.dataset_dir)
        has_pairs = any("moving" in entry.files for entry in entries.values())
        if self.first_is_atlas and not atlas_files and not has_pairs:
            atlas_files = next((dict(entry.files) for entry in entries.values() if "fixed" in entry.files), {})
        if atlas_files:
            entries = pair_with_atlas(atlas_files, entries)
        return {name: replace(self.options, **entry.files, **entry.options) for name, entry in entries.items()}  # type: ignore[arg-type]

    def list_input_paths(self) -> list[Path]:
        """Return every file and directory that the run reads."""
        if self.options.dataset_dir is None:
            return list(self.options.get_input_files().values())
        paths = [path for options in self.options_by_name.values() for path in options.get_input_files().values()]
        return [self.options.dataset_dir, *paths]

    def read_case(self, options: RegistrationOptions) -> Case:
        """Read the case that `options` specify."""
        return read_case(options, PatientMode(self.default_mode))
