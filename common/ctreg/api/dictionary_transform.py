"""Registration as a MONAI dictionary transform."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from monai.config import KeysCollection
from monai.transforms import MapTransform
from monai.utils import ensure_tuple_rep

from ctreg.api.registrar import Registrar
from ctreg.errors import InputError


class Registerd(MapTransform):
    """Register the scan under `moving_key` to the scan under `fixed_key`, and warp `keys` onto the fixed scan.

    It adds `displacement`, as `Result.displacement` returns it, and `verdict`. The scans must still be in HU.

    Args:
        keys: images in the moving scan's frame.
        registrar: by default, the thorax bundle's.
        fixed_key: the key of the fixed scan.
        moving_key: the key of the moving scan.
        interpolation: nearest, linear or cubic, for all keys or for each. Label maps need nearest.
        allow_failed: accept a result whose verdict is `fail`, instead of raising an `InputError`.
        allow_missing_keys: skip those of `keys` that the data lacks.
    """

    def __init__(
        self,
        keys: KeysCollection,
        registrar: Registrar | None = None,
        fixed_key: Hashable = "fixed",
        moving_key: Hashable = "moving",
        interpolation: str | Sequence[str] = "linear",
        allow_failed: bool = False,
        allow_missing_keys: bool = False,
    ) -> None:
        super().__init__(keys, allow_missing_keys)
        self.registrar = registrar or Registrar.load()
        self.fixed_key, self.moving_key, self.allow_failed = fixed_key, moving_key, allow_failed
        self.interpolation = ensure_tuple_rep(interpolation, len(self.keys))

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        """Return a copy of `data` with the warped images, `displacement` and `verdict`."""
        result = self.registrar(data[self.fixed_key], data[self.moving_key])
        if result.verdict == "fail" and not self.allow_failed:
            raise InputError(f"the registration failed: {' '.join(result.record.verdict_reasons)}")
        warped = {
            key: result.warp_image(data[key], interpolation=interpolation)
            for key, interpolation in self.key_iterator(data, self.interpolation)
        }
        return {**data, **warped, "displacement": result.displacement(), "verdict": result.verdict}
