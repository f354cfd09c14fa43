"""Reading the command line verbatim, and answering `--help`.

MONAI's runner ignores a mistyped option, reads `false` as a truthy string, turns the directory `2024.10` into a number
and cuts a path at `#`. The command line is therefore read again here.
"""

import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import yaml

from ctreg.errors import InputError


def read_cli_arguments() -> dict[str, str]:
    """Return the text of each `--name value` or `--name=value` in `sys.argv`; empty for a flag without a value."""
    arguments: dict[str, str] = {}
    pending_name = None
    for word in sys.argv[1:]:
        if word.startswith("--") or word == "-h":
            name, separator, value = word.lstrip("-").partition("=")
            name = name.replace("-", "_")
            arguments[name] = value
            pending_name = None if separator else name
        elif pending_name is not None:
            arguments[pending_name] = word
            pending_name = None
        elif arguments:
            raise InputError(f"{word} belongs to no option; put a path with spaces in quotes")
    return arguments


def _format_default(value: object) -> str:
    return yaml.safe_dump([value], default_flow_style=True, sort_keys=False, width=sys.maxsize).strip()[1:-1]


def format_help(config_path: Path, config: Mapping[str, Any]) -> str:
    """Return the first line of a run's config, then each option with its default and its help text.

    Args:
        config_path: the run's config file.
        config: its entries, with those of its base.
    """
    from ctreg.configs import get_options_class

    lines = config_path.with_suffix(".yaml").read_text(encoding="utf-8").splitlines()[:1]
    for name, option in get_options_class(dict(config)).get_declared_fields().items():
        default = _format_default(config.get(name, option.metadata["default"]))
        lines.append(f"--{name} {default}  # {option.metadata['help']}")
    return "\n".join(lines)


def exit_if_help_requested(argument_names: Collection[str], config_path: Path) -> None:
    """Print the help of the run in `config_path` and exit, if `argument_names` include `help` or `h`."""
    from ctreg.configs import load_config

    if "help" in argument_names or "h" in argument_names:
        print(format_help(config_path, load_config([config_path])))
        raise SystemExit(0)
