from dataclasses import dataclass
from pathlib import Path

import pytest

from ctreg import InputError
from ctreg.options import Options, declare_option
from ctreg.packaging.configs import generate_configs
from helpers import for_each_bundle


@dataclass(frozen=True, kw_only=True)
class Example(Options):
    path: Path | None = declare_option(None, "")
    text: str = declare_option("a", "")
    switch: bool = declare_option(False, "")
    count: int | None = declare_option(1, "")
    rate: float = declare_option(1.0, "")
    values: list[int] | None = declare_option(None, "")
    named: dict[str, int] = declare_option({}, "")


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("path", "2024.10", Path.cwd() / "2024.10"),
        ("text", ["PTV", "Cord"], "PTV, Cord"),
        ("switch", "Yes", True),
        ("switch", "", True),
        ("count", "None", None),
        ("count", "1e2", 100),
        ("rate", "1e-4", 1e-4),
        ("values", "[1, 2]", [1, 2]),
        ("values", 3, [3]),
        ("named", "{'liver': 6}", {"liver": 6}),
    ],
)
def test_option_is_parsed_by_its_annotation(name, text, expected):
    assert getattr(Example().with_values(**{name: text}), name) == expected


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("path", ""),
        ("switch", "maybe"),
        ("count", 1.5),
        ("count", True),
        ("rate", "nan"),
        ("rate", -1),
        ("values", "a"),
    ],
)
def test_invalid_value_names_its_option(name, text):
    with pytest.raises(InputError, match=f"--{name} (must be|needs)"):
        Example().with_values(**{name: text})


@for_each_bundle
def test_generated_configs_are_current(bundle):
    files = dict(generate_configs(bundle))
    assert len(files) >= 5 and [path.name for path, text in files.items() if path.read_text() != text] == []
