"""Archives for the model zoo, and for users who share their own weights."""

import json
import re
from importlib.util import find_spec
from pathlib import Path
from zipfile import ZIP_DEFLATED, BadZipFile, ZipFile

from monai.bundle import ConfigParser

from ctreg.bundles import get_bundle_package, get_bundle_root
from ctreg.configs import build_component, find_config_files
from ctreg.errors import InputError, OutputError
from ctreg.options import to_absolute_path
from ctreg.packaging.configs import JSON_CONFIGS, format_json
from ctreg.storage.atomic import stage_file
from ctreg.version import __version__

USER_MODEL_CARD = """# {name}

The ctreg bundle `{bundle}` with weights of its own. Research software, not a medical device.

```sh
python -m monai.bundle run inference --config_file configs/inference.yaml \\
    --fixed fixed.nii.gz --moving moving.nii.gz --output_dir out
```

## Training data, scores and limits

The author of these weights has not described them. `models/model.json` holds the architecture, the settings and the
validation score. The scores of the weights that ship with ctreg do not apply.
"""
BUFFERING_LOGGER = """
[logger_bundle]
qualname=monai.bundle.workflows
level=INFO
handlers=memory

[handler_memory]
class=logging.handlers.BufferingHandler
args=(1000,)
"""
SYS_PATH_EXPRESSION = (
    "$[__import__('sys').path.insert(1, __import__('os').path.abspath(match[1] or '.')) "
    "for handler in __import__('logging').getLogger('monai.bundle.workflows').handlers "
    "for record in getattr(handler, 'buffer', []) "
    "for match in [__import__('re').search('config: (.*?)configs.logging.conf', record.getMessage())] if match]"
)
"""Where ctreg is not installed, `monai.bundle.load` must find the archive's own copy, but it neither puts a bundle on
the path nor tells a config where it lies. It does log which logging.conf it applied,
so the archive's logger buffers that record.
"""

DEFAULT_FILE_MODE = 0o600 << 16
USER_DATA_STATEMENT = "The author of these weights has not stated their training data or its licence."


def _read_files(directory: Path, archive_directory: str) -> dict[str, bytes]:
    """Return the content of each file below `directory`, by its path under `archive_directory`."""
    contents = {}
    for path in sorted(directory.rglob("*")):
        parts = path.relative_to(directory).parts
        if path.is_file() and "__pycache__" not in parts and parts[0] != "bundle":
            contents["/".join((archive_directory, *parts))] = path.read_bytes()
    return contents


def _read_bundle(bundle: str) -> dict[str, bytes]:
    """Return the files of `bundle` and a copy of the `ctreg` package, by their paths in the archive."""
    root = get_bundle_root(bundle)
    contents = {"LICENSE": (root / "LICENSE").read_bytes()}
    for name in ("configs", "docs", "models"):
        contents |= _read_files(root / name, name)
    for package in ("ctreg", get_bundle_package(bundle)):
        spec = find_spec(package)
        assert spec is not None and spec.origin is not None
        contents |= _read_files(Path(spec.origin).parent, package)
    logging_config = contents["configs/logging.conf"].decode()
    logging_config = logging_config.replace("keys=root", "keys=root,bundle").replace(
        "keys=console", "keys=console,memory"
    )
    contents["configs/logging.conf"] = (logging_config + BUFFERING_LOGGER).encode()
    return contents


def _create_user_weights_files(
    bundle: str, checkpoint: Path, name: str, version: str, train_config: dict
) -> dict[str, bytes]:
    """Return the files that differ with a user's weights. They hold nothing of the training data, not even a path."""
    root = get_bundle_root(bundle)
    weights = build_component(
        find_config_files(root, ["inference"]), "weights", {"checkpoint": checkpoint, "device": "cpu"}
    )
    # This rejects weights that do not load. `monai.bundle.load` builds their network from train.json.
    train_config = train_config | {"architecture": weights.network.architecture, "settings": weights.settings}
    metadata = json.loads((root / "configs" / "metadata.json").read_bytes()) | {
        "name": name,
        "version": version,
        "ctreg_version": __version__,
        "changelog": {version: f"Own weights for {bundle}"},
        "data_source": USER_DATA_STATEMENT,
    }
    return {
        "configs/train.json": format_json(train_config).encode(),
        "models/model.pt": checkpoint.read_bytes(),
        "models/model.json": checkpoint.with_suffix(".json").read_bytes(),
        "configs/metadata.json": json.dumps(metadata, indent=2).encode(),
        "docs/README.md": USER_MODEL_CARD.format(name=name, bundle=bundle).encode(),
        "docs/data_license.txt": f"{USER_DATA_STATEMENT}\n".encode(),
    }


def _is_unmodified_archive(path: Path) -> bool:
    """Return whether ctreg wrote `path`. An archive that was unpacked and zipped again has its files' modes."""
    try:
        with ZipFile(path) as archive:
            has_ctreg = any(name.endswith("/ctreg/version.py") for name in archive.namelist())
            return has_ctreg and {entry.external_attr for entry in archive.infolist()} == {DEFAULT_FILE_MODE}
    except OSError, BadZipFile:
        return False


def build_archive(bundle: str, output_dir: str | Path, checkpoint: str = "", name: str = "", version: str = "") -> Path:
    """Write `<name>_v<version>.zip` with the bundle's files, a copy of `ctreg`, and each YAML config also as JSON.

    Args:
        bundle: the installed bundle.
        output_dir: the directory that receives the archive.
        checkpoint: a model.pt that replaces the shipped weights.
        name: the name of the bundle with `checkpoint`.
        version: the version of the bundle with `checkpoint`.

    Returns:
        The archive's path.
    """
    if bool(checkpoint) != bool(name) or (version and not checkpoint):
        raise InputError("--checkpoint and --name go together, and --version needs them")
    name = name or bundle
    version = version or ("1.0.0" if checkpoint else __version__)
    if not re.fullmatch(r"\w[\w-]*", name) or not re.fullmatch(r"\d+\.\d+\.\d+", version):
        raise InputError("--name takes letters, digits, _ and -, and --version three numbers such as 1.0.0")

    contents = _read_bundle(bundle)
    config_paths = sorted((get_bundle_root(bundle) / "configs").glob("*.yaml"))
    configs = {path.stem: ConfigParser.load_config_file(path) for path in config_paths}
    for stem in JSON_CONFIGS:
        configs[stem]["initialize"] = [SYS_PATH_EXPRESSION]
    contents |= {f"configs/{stem}.json": format_json(config).encode() for stem, config in configs.items()}
    if checkpoint:
        contents |= _create_user_weights_files(bundle, to_absolute_path(checkpoint), name, version, configs["train"])

    archive_path = to_absolute_path(output_dir) / f"{name}_v{version}.zip"
    if archive_path.exists() and not _is_unmodified_archive(archive_path):
        raise OutputError(f"{archive_path} was not written by ctreg; move it, or choose another --output_dir")
    with stage_file(archive_path) as staged_path, ZipFile(staged_path, "w", ZIP_DEFLATED) as archive:
        for relative_path, content in contents.items():
            archive.writestr(f"{name}/{relative_path}", content)
    return archive_path
