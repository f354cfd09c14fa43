"""Read clinical goals, one per line, from free text or a table. An ambiguous line is rejected, never skipped."""

import re
from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from unicodedata import normalize

from ctreg.data.goals import Goal
from ctreg.data.structures import Structure
from ctreg.errors import InputError, wrap_read_errors
from ctreg.io.goal_grammar import COMPARATOR, GOAL, METRIC, UNIT, DoseContext, parse_constraint
from ctreg.io.tables import COMMENT_COLUMNS, normalize_column_name, read_lines, split_cells
from ctreg.progress import logger

MAX_GOAL_COUNT = 2000
MAX_LINE_LENGTH = 2000
COLUMN_TITLES = {
    "structure": ("structure", "structurename", "structureid", "roi", "roiname", "organ", "name"),
    "metric": ("metric", "dvhmetric", "figure", "objective", "dvhobjective", "parameter"),
    "comparator": ("comparator", "comparison", "operator", "sign", "evaluator"),
    "limit": ("limit", "value", "goal", "constraint"),
    "unit": ("unit", "units"),
    "alpha_beta": ("αβ", "ab", "alphabeta"),
    "ignored": ("priority", *COMMENT_COLUMNS),
}
"""The roles of a table's columns, in the order of the grammar, with the titles that name each."""

_ROLES_BY_TITLE = {title: role for role, titles in COLUMN_TITLES.items() for title in titles}
_LIMIT_PATTERN = re.compile(rf"{COMPARATOR}|(?<!\w){METRIC}(?!\w).*\d", re.IGNORECASE | re.VERBOSE)
_LIMIT_FRAGMENT_PATTERN = re.compile(rf"\d|(?<!\w)(?:{METRIC}|c?gy)(?!\w)", re.IGNORECASE | re.VERBOSE)
_QUANTITY_PATTERN = re.compile(rf"\d ?(?:{UNIT})(?!\w)|\d.*(?<!\w)(?:mean|max|min)(?!\w)", re.IGNORECASE)
_PRESCRIPTION_PATTERN = re.compile(r"[\d.,]+ ?c?gy ?(?:in|/|x|×) ?\d+(?![\d.,]* ?(?:c?gy|cc|%))", re.IGNORECASE)


def _split_cells(line: str) -> list[str]:
    """Split a line. Commas are separators if one outside a number precedes the comparator; else they are decimal."""
    unquoted = re.sub(r'"[^"]*"', "_", line)
    has_commas = re.search(r",(?!\d)|(?<!\d),", re.split(COMPARATOR, unquoted)[0])
    default_separator = "," if has_commas else ";"
    return split_cells(line, next((separator for separator in ";\t|" if separator in unquoted), default_separator))


def _join_cells(cells: Sequence[str]) -> str:
    return " ".join(" ".join(cells).split())


def _normalize_name(name: str) -> str:
    """Casefold a structure name, and drop the separators and quotes that splitting a line into cells drops."""
    return " ".join(re.sub(r'[,;|"]', " ", normalize("NFKC", name)).split()).casefold()


def _is_header(cells: Sequence[str]) -> bool:
    roles = {_ROLES_BY_TITLE.get(normalize_column_name(cell)) for cell in cells} - {None}
    return "structure" in roles and len(roles) > 1


def _join_row(cells: Sequence[str], header: Sequence[str]) -> str:
    """Convert a table row to a line of the grammar. Only the header can make a bare number an α/β or a priority."""
    if any(cells[len(header) :]):
        raise InputError("has more cells than the header; put quotes around a number with a decimal comma")
    roles = [_ROLES_BY_TITLE.get(normalize_column_name(title), title or "ignored") for title in header]
    columns = []
    for title, role, cell in zip(header, roles, cells, strict=False):
        if role == "alpha_beta" and cell[:1].isdigit():
            cell = f"a/b {cell}"
        elif cell[-1:].isdigit() and (unit := re.search(rf"[(\[]({UNIT})[)\]]", title, re.IGNORECASE)):
            cell = f"{cell} {unit[1]}"
        if role != "ignored" or not (title or cell.isdigit()):
            columns.append((role, cell))
    if COLUMN_TITLES.keys() >= set(roles) and roles.count("limit") <= 1:
        columns.sort(key=lambda column: list(COLUMN_TITLES).index(column[0]))
    return _join_cells([cell for _, cell in columns]) or _join_cells(cells)


def _is_title(text: str, names: Mapping[str, object], precedes_goals: bool) -> bool:
    """Return whether a line that is not a goal can be skipped, because it cannot be a limit in another notation."""
    words = f" {_normalize_name(text.replace(':', ' '))} "
    remainders = (words.replace(f" {name} ", " ") for name in names if f" {name} " in words)
    if _LIMIT_PATTERN.search(text) or any(map(_LIMIT_FRAGMENT_PATTERN.search, remainders)):
        return False
    if not re.search(r"\d", text):
        return True
    return precedes_goals and not _QUANTITY_PATTERN.search(_PRESCRIPTION_PATTERN.sub("", text))


def _find_structures(requested_name: str, structures_by_name: Mapping[str, list[Structure]]) -> list[Structure]:
    """Return the structures of exactly that name or, if there are none, those that match it with * as a wildcard."""
    name = _normalize_name(requested_name)
    pattern = re.compile(".*".join(map(re.escape, re.split(r"\*+", name))))
    keys = [name] if name in structures_by_name else list(filter(pattern.fullmatch, structures_by_name))
    if keys:
        return [structure for key in keys for structure in structures_by_name[key]]
    nearest_keys = get_close_matches(name, structures_by_name, n=1, cutoff=0)
    hint = "".join(f"; did you mean {structures_by_name[key][0].name!r}?" for key in nearest_keys)
    raise InputError(f"names {requested_name!r}, which is no structure with contours{hint}")


def _is_comment(text: str, names: Iterable[str]) -> bool:
    """Return whether `text` starts with a # that is not part of one of the structure `names`."""
    return text.startswith("#") and not any(_normalize_name(text).startswith(f"{name} ") for name in names)


def _parse_lines(
    lines: Sequence[str], structures_by_name: Mapping[str, list[Structure]], context: DoseContext
) -> list[Goal]:
    for line_number, line in enumerate(lines, start=1):
        if len(line) > MAX_LINE_LENGTH:
            raise InputError(f"line {line_number} is longer than {MAX_LINE_LENGTH} characters")
    goals: list[Goal] = []
    header: list[str] = []
    for line_number, line in enumerate(lines, start=1):
        cells = _split_cells(normalize("NFKC", line))
        text = _join_cells(cells)
        if _is_header(cells):
            header = cells
            continue
        if not text or _is_comment(text, structures_by_name):
            continue
        try:
            is_table_row = header and sum(map(bool, cells)) > 1
            if match := GOAL.fullmatch(_join_row(cells, header) if is_table_row else text):
                constraint = parse_constraint(match, context)
                structures = _find_structures(match["structure"], structures_by_name)
                goals += [Goal(structure, constraint) for structure in structures]
            elif _is_title(text, structures_by_name, precedes_goals=not goals and not header):
                logger.info(f"Line {line_number} of the goals is read as a title: {text[:80]!r}")
            else:
                raise InputError(
                    "is no goal; write one limit with its unit, as 'Lungs V20Gy < 35 %' or "
                    "'Cord Dmax < 45 Gy a/b 2', and start a title or a remark with #"
                )
            if len(goals) > MAX_GOAL_COUNT:
                raise InputError(f"brings the number of goals above the limit of {MAX_GOAL_COUNT}")
        except InputError as error:
            raise InputError(f"line {line_number}, {line.strip()[:80]!r}, {error}") from None
    return goals


def read_goals(path: Path, structures: Sequence[Structure], context: DoseContext) -> list[Goal]:
    """Read a goals file, and return one goal for each line and each structure that the line names.

    Args:
        path: a UTF-8 text file or table.
        structures: the structures with contours that a line may name.
        context: the reference doses for relative values and omitted units.
    """
    structures_by_name: dict[str, list[Structure]] = {}
    for structure in structures:
        structures_by_name.setdefault(_normalize_name(structure.name), []).append(structure)
    with wrap_read_errors(path):
        goals = _parse_lines(read_lines(path), structures_by_name, context)
        if not goals:
            raise InputError("holds no goal, such as 'Lungs V20Gy < 35 %'")
    return goals
