"""The generated parts of the bundles' configs, which `make configs` writes.

MONAI's runner applies an override such as `--solver::bending` before any ctreg code runs, and raises if its parent key
is missing. A config with a `base_config` therefore ends with placeholders for its entries. `monai.bundle.load`
reads only JSON, so inference.yaml and train.yaml are repeated as JSON.
"""

import json
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from ctreg.bundles import RUN_TARGET, get_bundle_root, list_bundle_names
from ctreg.configs import BASE_KEY, PLACEHOLDER_KEY

OVERRIDE_KEYS_HEADER = (
    "\n# Placeholders for the base config's entries, which an override with :: needs. `make configs` writes them.\n"
)
JSON_CONFIGS = ("inference", "train")


def _create_placeholders(entries: Mapping[str, Any] | list[Any], id_prefix: str = "") -> dict[str, Any]:
    """Return a placeholder for each mapping and list among `entries`, which holds those nested in it."""
    items = enumerate(entries) if isinstance(entries, list) else entries.items()
    return {
        str(key): {PLACEHOLDER_KEY: f"{id_prefix}{key}"} | _create_placeholders(value, f"{id_prefix}{key}::")
        for key, value in items
        if isinstance(value, dict | list)
    }


def _list_override_keys(base: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the placeholders of the entries that `config` inherits from `base`."""
    excluded = {
        "options",
        "bundle_root",
        "torch_device",
        "evaluator",
        *(key for key, entry in base.items() if _is_run(entry)),
    }
    return {key: value for key, value in _create_placeholders(base).items() if key not in {*config, *excluded}}


def _is_run(entry: object) -> bool:
    return isinstance(entry, dict) and entry.get("_target_") == RUN_TARGET


def format_json(config: Mapping[str, Any]) -> str:
    """Return `config` as JSON, with one line for each top-level entry."""
    return "{\n" + ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in config.items()) + "\n}\n"


def generate_configs(bundle: str) -> Iterator[tuple[Path, str]]:
    """Yield each config of `bundle` that has a generated part, with the text that it should have."""
    directory = get_bundle_root(bundle) / "configs"
    for path in sorted(directory.glob("*.yaml")):
        text = path.read_text(encoding="utf-8").partition(OVERRIDE_KEYS_HEADER)[0]
        config = yaml.safe_load(text)
        if BASE_KEY in config:
            base = yaml.safe_load((directory / config[BASE_KEY]).read_text(encoding="utf-8"))
            lines = [
                f"{key}: {yaml.safe_dump(entry, default_flow_style=True, sort_keys=False, width=sys.maxsize)}"
                for key, entry in _list_override_keys(base, config).items()
            ]
            yield path, text + OVERRIDE_KEYS_HEADER + "".join(lines)
        if path.stem in JSON_CONFIGS:
            description = f"`make configs` writes this from {path.name}, for monai.bundle.load."
            yield path.with_suffix(".json"), format_json({"_desc_": description} | config)


if __name__ == "__main__":
    for bundle_name in list_bundle_names():
        for config_path, config_text in list(generate_configs(bundle_name)):
            config_path.write_text(config_text, encoding="utf-8")
