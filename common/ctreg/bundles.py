"""Locating a bundle's files without importing it."""

import json
import sys
from importlib.machinery import PathFinder
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path

from ctreg.errors import InputError
from ctreg.version import __version__

DEFAULT_BUNDLE = "cbct_ct_vxmpp"
ENTRY_POINT_GROUP = "ctreg.bundles"
RUN_TARGET = "ctreg.cli.runner.run_config"
"""A config's top-level entry with this `_target_` is a run, and its key is the run's ID."""


def find_package_root(package: str) -> str:
    """Return the directory that holds `configs` and `models` for the bundle whose Python package is `package`.

    It lies inside the package in a wheel, and around it in a checkout or an archive.

    Raises:
        InputError: if the package is not installed, or the bundle needs another version of ctreg.
    """
    # MONAI inserts the running bundle at sys.path[1]. That copy counts, even if another one is imported.
    spec = PathFinder.find_spec(package, sys.path[1:2]) or find_spec(package)
    if spec is None or spec.origin is None:
        raise InputError(f"the bundle's package {package} is not installed")
    directory = Path(spec.origin).absolute().parent
    root = directory / "bundle" if (directory / "bundle").is_dir() else directory.parent
    metadata = json.loads((root / "configs" / "metadata.json").read_bytes())
    version = metadata.get("ctreg_version", metadata["version"])  # A user's bundle has its own `version`.
    if version != __version__:
        raise InputError(f"the bundle in {root} needs ctreg {version}, but {__version__} is loaded")
    return str(root)


def list_bundle_names() -> list[str]:
    """Return the names of the installed bundles, `DEFAULT_BUNDLE` first."""
    return sorted(entry_points(group=ENTRY_POINT_GROUP).names, key=lambda name: (name != DEFAULT_BUNDLE, name))


def get_bundle_package(name: str) -> str:
    """Return the Python package of the installed bundle `name`."""
    bundles = entry_points(group=ENTRY_POINT_GROUP)
    if name not in bundles.names:
        raise InputError(f"there is no bundle {name}; installed are {', '.join(sorted(bundles.names))}")
    return bundles[name].value


def get_bundle_root(name: str) -> Path:
    """Return the root directory of the installed bundle `name`."""
    return Path(find_package_root(get_bundle_package(name)))


def is_bundle_weights(directory: Path) -> bool:
    """Return whether `directory` is the `models` directory of a bundle."""
    directory = directory.resolve()
    return directory.name == "models" and (directory.parent / "configs" / "metadata.json").exists()
