"""Reading a result from its output directory."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ctreg.errors import InputError, wrap_read_errors
from ctreg.geometry.grid import Grid
from ctreg.geometry.transform import FieldsOfView, Transform, create_full_fov
from ctreg.geometry.volume import Volume
from ctreg.io.datasets import to_directory_name
from ctreg.io.images import read_field, read_image
from ctreg.outputs.registration import FIXED_FOV, FORWARD, INVERSE, METRICS_NAME, MOVING_FOV, UNCERTAINTY
from ctreg.results.migrations import read_registration_record
from ctreg.results.record import JsonObject
from ctreg.results.registration import RegistrationRecord
from ctreg.storage.output_directory import recover_directory


@dataclass(frozen=True)
class StoredResult:
    """The files of a result, as they were when it was loaded.

    Attributes:
        directory: the output directory.
        metrics: its metrics.json, without migrations and with any keys that this release does not know.
        record: the typed content of `metrics`.
    """

    directory: Path
    metrics: JsonObject
    record: RegistrationRecord

    @classmethod
    def from_directory(cls, directory: Path) -> StoredResult:
        """Read the metrics.json in `directory`, after rolling back any interrupted write.

        Raises:
            InputError: if it is unreadable, of a later format, or not that of a registration.
        """
        recover_directory(directory)
        path = directory / METRICS_NAME
        with wrap_read_errors(path):
            metrics = json.loads(path.read_bytes())
            record = read_registration_record(metrics)
            names = record.output_names
            if FORWARD.name not in names or any(name != to_directory_name(name) for name in names):
                raise InputError("is not that of a registration")
        return cls(directory, metrics, record)

    def _read_fov(self, name: str, grid: Grid) -> Volume:
        """Read the field of view `name`. Release 0.2.0 wrote none, so there it is all of `grid`."""
        return read_image(self.directory / name) if name in self.record.output_names else create_full_fov(grid)

    def read_transform(self) -> Transform:
        """Read both DVFs. Beyond its scan, each is the linear part plus the deformation at the nearest face."""
        linear = np.array(self.record.linear_fixed_to_moving)
        forward = read_field(self.directory / FORWARD.name).with_linear(linear)
        inverse = read_field(self.directory / INVERSE.name).with_linear(np.linalg.inv(linear))
        fields_of_view = FieldsOfView(
            self._read_fov(FIXED_FOV.name, forward.grid), self._read_fov(MOVING_FOV.name, inverse.grid)
        )
        transform = Transform(forward, inverse, forward, inverse, fields_of_view)
        if UNCERTAINTY.name in self.record.output_names:
            transform = transform.with_uncertainty(read_image(self.directory / UNCERTAINTY.name))
        return transform

    def get_output_path(self, name: str) -> Path:
        """Return the path of the output `name`.

        Raises:
            InputError: if another run has replaced the result since it was loaded.
        """
        path = self.directory / METRICS_NAME
        if not path.is_file() or json.loads(path.read_bytes()) != self.metrics:
            raise InputError(f"{self.directory} no longer holds the result that was loaded from it")
        return self.directory / name
