"""Registration of 3D CT scans: `ctreg.register(fixed, moving, bundle=...).save(output_directory)`."""

from importlib import import_module
from typing import Any

from ctreg.errors import InputError
from ctreg.version import __version__

_LAZY_MODULES_BY_NAME = {
    "register": "ctreg.api.registrar",
    "Registrar": "ctreg.api.registrar",
    "Result": "ctreg.api.result",
    "Registerd": "ctreg.api.dictionary_transform",
}
"""These names are imported on first use, since importing torch and MONAI takes seconds."""

__all__ = ["InputError", "Registerd", "Registrar", "Result", "__version__", "register"]


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES_BY_NAME:
        raise AttributeError(f"module 'ctreg' has no attribute {name!r}")
    return getattr(import_module(_LAZY_MODULES_BY_NAME[name]), name)
