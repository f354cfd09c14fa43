"""A finished registration, and the operations that Python programs can apply to it."""

import json
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from numpy.typing import ArrayLike

from ctreg.analysis.case_result import CaseResult
from ctreg.analysis.measurement import measure_case
from ctreg.api.derived import compose_transforms, create_derived_record
from ctreg.api.stored_result import StoredResult
from ctreg.data.point_pairs import check_points_on_scans
from ctreg.data.points import Points
from ctreg.errors import InputError
from ctreg.geometry.grid import Grid
from ctreg.geometry.transform import Transform
from ctreg.geometry.volume import Volume
from ctreg.io.dicom.identity import create_identity
from ctreg.io.images import to_label_map
from ctreg.io.points import read_points
from ctreg.io.scans import read_scan_labels, read_voxels
from ctreg.io.tables import write_json
from ctreg.io.tensors import from_meta_tensor, to_meta_tensor
from ctreg.metrics.label_comparison import LabelComparison
from ctreg.metrics.landmarks import compute_landmark_error
from ctreg.options import to_absolute_path
from ctreg.outputs.output import Output, write_outputs
from ctreg.outputs.registration import (
    CASE_OUTPUTS,
    LEARN2REG,
    METRICS_NAME,
    OUTPUT_NAMES,
    REPORT_NAME,
    TRANSFORM_OUTPUTS,
    OutputSource,
    resample_uncertainty,
)
from ctreg.report.summary import describe_result
from ctreg.results.record import JsonObject
from ctreg.results.registration import RegistrationRecord
from ctreg.results.scores import AlignmentScores
from ctreg.storage.output_directory import OutputDirectory, lock_output_directory, resolve_input_paths
from ctreg.storage.run_kind import RunKind
from ctreg.transforms.warping import warp_image, warp_labels

Image = str | Path | MetaTensor
"""A file, a DICOM directory, or a MONAI tensor with its affine."""


def _read_volume(image: Image, name: str) -> Volume:
    """Read or convert `image`, which error messages call `name`."""
    if isinstance(image, str | Path):
        return read_voxels(to_absolute_path(image))[0]
    return from_meta_tensor(image, name, channels=True)


def _read_label_map(labels: Image, scan_grid: Grid, name: str) -> Volume:
    return read_scan_labels(scan_grid, _read_volume(labels, name), name)


def _read_points(points: ArrayLike | Path, scan_grid: Grid) -> Points:
    if isinstance(points, str | Path):
        return read_points(to_absolute_path(points), scan_grid)
    points_lps = np.atleast_2d(np.asarray(points, float))
    if points_lps.shape[1:] != (3,) or not np.isfinite(points_lps).all():
        raise InputError(f"points must be finite and have the shape (N, 3), not {points_lps.shape}")
    return Points(points_lps)


def load_cached_record(directory: OutputDirectory, fingerprint: str) -> RegistrationRecord | None:
    """Return the record of the result in `directory`, if that result is complete and has `fingerprint`."""
    if METRICS_NAME not in directory.files or not directory.is_complete:
        return None
    metrics = json.loads((directory.path / METRICS_NAME).read_bytes())
    return RegistrationRecord.from_json(metrics) if metrics.get("fingerprint") == fingerprint else None


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """A registration of two scans. A side, as in `on` and `onto`, is `fixed` or `moving`.

    Attributes:
        transform: the DVFs of both directions.
        record: the typed content of metrics.json.
        case_result: the scans and their propagated annotations; None for a result that was loaded or derived.
        stored: the files of a loaded result.
        has_learn2reg_output: whether `save` also writes the DVF in Learn2Reg's format.
    """

    transform: Transform
    record: RegistrationRecord
    case_result: CaseResult | None = None
    stored: StoredResult | None = None
    has_learn2reg_output: bool = False

    def __repr__(self) -> str:
        return f"<ctreg.Result: {self.verdict}>"

    @classmethod
    def load(cls, output_dir: str | Path) -> Result:
        """Load the result that a command or `save` wrote to `output_dir`."""
        stored = StoredResult.from_directory(to_absolute_path(output_dir))
        return cls(stored.read_transform(), stored.record, stored=stored)

    @cached_property
    def metrics(self) -> JsonObject:
        """The content of metrics.json, as a plain dictionary. That of a loaded result is exactly what was stored."""
        return self.stored.metrics if self.stored else self.record.to_json()

    @property
    def verdict(self) -> str:
        """`pass`, `warn` or `fail`."""
        return self.record.verdict

    def with_record(self, **changes: Any) -> Result:
        """Return a copy in whose record the attributes named in `changes` are set.

        Raises:
            ValueError: for a loaded result, whose files are only ever copied.
        """
        if self.stored:
            raise ValueError(f"the record of the result loaded from {self.stored.directory} is read-only")
        return replace(self, record=self.record.replace(**changes))

    def _get_transform(self, side: str) -> Transform:
        """Return the transform that has the scan `side` as its fixed scan."""
        if side not in ("fixed", "moving"):
            raise InputError(f"a side is 'fixed' or 'moving', not {side!r}")
        return self.transform if side == "fixed" else self.transform.swap_sides()

    def displacement(self, on: str = "fixed") -> MetaTensor:
        """Return the DVF on the grid of the scan `on`, of shape (3, X, Y, Z), in mm along L, P and S."""
        field = self._get_transform(on).forward
        return to_meta_tensor(Volume(field.compute_displacement_lps(), field.grid))

    def jacobian(self, on: str = "fixed") -> MetaTensor:
        """Return the Jacobian determinant on the scan `on`, of shape (1, X, Y, Z), by central differences."""
        return to_meta_tensor(self._get_transform(on).forward.compute_jacobian())

    def uncertainty(self, on: str = "fixed") -> MetaTensor:
        """Return the 95 % error bound of the DVF on the scan `on`, of shape (1, X, Y, Z), in mm.

        Raises:
            InputError: if the result has no uncertainty.
        """
        uncertainty_mm = resample_uncertainty(self._get_transform(on))
        if uncertainty_mm is None:
            raise InputError("this result has no uncertainty: it is one of two patients, or of a release before 0.5.0")
        return to_meta_tensor(uncertainty_mm)

    def warp_image(
        self, image: Image, onto: str = "fixed", interpolation: str = "linear", outside: float | None = None
    ) -> MetaTensor:
        """Warp an image onto the grid of one scan.

        Args:
            image: in the other scan's frame, with any number of channels.
            onto: the side of the output grid.
            interpolation: `nearest`, `linear` or `cubic`.
            outside: the value beyond `image`; by default, the minimum of each channel.
        """
        field = self._get_transform(onto).forward
        return to_meta_tensor(warp_image(field, _read_volume(image, "the image"), outside, interpolation))

    def warp_labels(self, labels: Image, onto: str = "fixed") -> MetaTensor:
        """Warp the other scan's label map `labels` onto the scan `onto`.

        It interpolates by nearest neighbour, or smoothly if the output grid is finer than the label map.
        """
        label_map = to_label_map(_read_volume(labels, "the label map"), "the image")
        return to_meta_tensor(warp_labels(self._get_transform(onto).forward, label_map))

    def warp_points(self, points: ArrayLike | Path, onto: str = "fixed") -> np.ndarray:
        """Map the other scan's `points`, a file or an array (N, 3) in LPS mm, into the scan `onto`."""
        transform = self._get_transform(onto).swap_sides()
        return transform.map_points(_read_points(points, transform.forward.grid).lps)

    def score(
        self, labels: tuple[Image, Image] | None = None, points: tuple[ArrayLike | Path, ArrayLike | Path] | None = None
    ) -> JsonObject:
        """Score the registration against annotations.

        Args:
            labels: the fixed and the moving label map.
            points: the fixed and the moving points, each a file or an array (N, 3) in LPS mm.

        Returns:
            `dice` for `labels` and `landmark_error_mm` for `points`, as under `after` in metrics.json.
        """
        transform, scores = self.transform, AlignmentScores()
        fixed_grid, moving_grid = transform.forward.grid, transform.inverse.grid
        if labels is not None:
            fixed_image, moving_image = labels
            comparison = LabelComparison.from_labels(
                _read_label_map(fixed_image, fixed_grid, "the fixed label map"),
                _read_label_map(moving_image, moving_grid, "the moving label map"),
                transform.forward,
                transform.fields_of_view,
            )
            scores = scores.replace(dice=comparison.dice)
        if points is not None:
            fixed_points, moving_points = map(_read_points, points, (fixed_grid, moving_grid), strict=True)
            check_points_on_scans((fixed_points, moving_points), (fixed_grid, moving_grid))
            scores = scores.replace(landmark_error_mm=compute_landmark_error(fixed_points, moving_points, transform))
        return scores.to_json()

    @torch.no_grad()
    def inverse(self) -> Result:
        """Return the same registration with the fixed and moving scans exchanged, without registering again."""
        transform = self.transform.swap_sides()
        if self.case_result is None:
            return Result(transform, create_derived_record(transform, "inverse", [self.metrics]))
        case_result = self.case_result.swap_sides()
        scans = {"fixed": case_result.case.fixed, "moving": case_result.case.moving}
        record = self.record.replace(
            **measure_case(case_result).get_fields(),
            is_inverted=not self.record.is_inverted,
            identity=create_identity(scans, anonymous=self.record.identity is None),
        )
        return replace(self, transform=transform, record=record, case_result=case_result)

    @torch.no_grad()
    def compose(self, other: Result) -> Result:
        """Return the registration of this result's fixed scan with the moving scan of `other`.

        Raises:
            InputError: unless the fixed scan of `other` is this result's moving scan.
        """
        transform, warnings, failures = compose_transforms(self.transform, other.transform)
        record = create_derived_record(transform, "composition", [self.metrics, other.metrics], warnings, failures)
        return Result(transform, record)

    def summary(self) -> str:
        """Return the scores, the notes and the verdict as a few lines of text."""
        return "\n".join(describe_result(self.record))

    def report(self) -> str:
        """Return the HTML report.

        Raises:
            InputError: if the result was derived without its scans.
        """
        if self.case_result is not None:
            return OutputSource(self.case_result, self.record).render_report()
        if self.stored is None or REPORT_NAME not in self.record.output_names:
            raise InputError("this result was derived without its scans, so it has no report")
        return self.stored.get_output_path(REPORT_NAME).read_text(encoding="utf-8")

    def save(self, output_dir: str | Path) -> None:
        """Write all outputs to `output_dir` atomically, replacing those of an earlier registration."""
        input_paths = resolve_input_paths(self.case_result.case.input_paths if self.case_result else ())
        path = to_absolute_path(output_dir)
        with lock_output_directory(path, RunKind.REGISTRATION, OUTPUT_NAMES, input_paths) as directory:
            directory.check_replaceable()
            self.write(directory)

    def _list_outputs(self, extra_outputs: Sequence[Output[OutputSource]]) -> list[tuple[Output[Any], Any]]:
        """Return each output with the source that it is computed from."""
        outputs: list[tuple[Output[Any], Any]] = []
        if self.has_learn2reg_output:
            outputs.append((LEARN2REG, self.transform))
        if self.case_result is not None:
            source = OutputSource(self.case_result, self.record)
            _ = source.viewer_content  # It takes longest, so it is computed first, on both worker threads.
            outputs += [(output, source) for output in (*CASE_OUTPUTS, *extra_outputs)]
        return outputs + [(output, self.transform) for output in TRANSFORM_OUTPUTS]

    def write(self, directory: OutputDirectory, extra_outputs: Sequence[Output[OutputSource]] = ()) -> None:
        """Write the outputs of `save`, and `extra_outputs`, to a `directory` that the caller has locked."""
        with directory.stage_replacement() as staging_directory:
            if self.stored:
                for name in self.record.output_names:
                    source = self.stored.get_output_path(name)
                    copy = shutil.copytree if source.is_dir() else shutil.copyfile
                    copy(source, staging_directory / name)
                metrics = self.stored.metrics
            else:
                write_outputs(staging_directory, self._list_outputs(extra_outputs))
                output_names = sorted(path.name for path in staging_directory.iterdir())
                metrics = self.record.replace(output_names=output_names).to_json()
            write_json(staging_directory / METRICS_NAME, metrics)
