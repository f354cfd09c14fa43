"""The grammar of one clinical goal: `Spinal cord Dmax < 45 Gy a/b 2`, or AAPM TG-263's `Lungs V20Gy[%] < 35`."""

import re
from dataclasses import dataclass

from ctreg.data.goals import Constraint
from ctreg.errors import InputError

MAX_LIMIT_GY = 500
MAX_ALPHA_BETA_GY = 30
MIN_PERCENT_LEVEL = 80
"""From this value up, the x of a `Vx` without a unit is commonly a percentage of the prescription."""

COMPARATOR = r"[<>]=?|=[<>]|[≤≥⩽⩾≦≧]"
UNIT = r"c?gy|ccm?|cm3|ml|%"
_NUMBER = r"(?:\d+(?:[.,]\d+)?|\.\d+)(?:e[-+]\d\d)?"
_GAP = r"[ ,:]*"
METRIC = rf"""(?:
    (?:d[ _]?)?(?P<statistic>mean|(?:near[ _-]?)?(?:max|min)(?:imum)?)(?:[ ]?dose)?
  | (?P<kind>dc|cv|d|v)[ _]?(?P<amount>{_NUMBER})[ ]?(?P<amount_unit>{UNIT})?)"""
GOAL = re.compile(
    rf"""(?P<structure>.+?)[ ,:]+(?P<text>
    {METRIC}(?:[ ]?[\[(](?P<metric_unit>{UNIT})[\])])?{_GAP}
    (?P<comparator>{COMPARATOR}){_GAP}(?P<limit>{_NUMBER})(?:{_GAP}(?P<limit_unit>{UNIT}))?
    (?:{_GAP}\(?(?:eqd2{_GAP}\(?)?(?:a|α|alpha)[ ]?[/_]?[ ]?(?:b|β|beta)[ =:]*(?P<alpha_beta>{_NUMBER})[ ]?(?:gy)?\)*)?
    ){_GAP}(?:\#.*)?""",
    re.IGNORECASE | re.VERBOSE,
)
"""Matches a line whose whitespace and cell separators were reduced to single spaces."""


@dataclass(frozen=True)
class DoseContext:
    """The reference doses for relative values and omitted units in goals.

    Attributes:
        prescription_gy: the dose that equals 100 %; None if the plan states none, or several.
        max_dose_gy: the maximum of the planned dose.
    """

    prescription_gy: float | None
    max_dose_gy: float


def _normalize_unit(unit: str | None) -> str | None:
    return unit and {"gy": "Gy", "cgy": "cGy", "%": "%"}.get(unit.lower(), "cc")


def _parse_number(text: str, unit: str | None) -> float:
    """Parse a number, and reject a possible thousands separator. Only values in cGy and cc reach 1000."""
    if unit in ("cGy", "cc") and re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", text):
        raise InputError(
            f"has {text} {unit}, which may mean {re.sub('[.,]', '', text)} or {float(text.replace(',', '.')):g}; "
            "write one of those"
        )
    return float(text.replace(",", "."))


def _parse_dose_gy(text: str, unit: str, context: DoseContext, alpha_beta: float | None) -> float:
    if unit == "cc":
        raise InputError("has a dose in cc; write it in Gy, cGy or %")
    if unit == "%" and alpha_beta:
        raise InputError("has a dose in % together with a/b; write the EQD2 in Gy")
    if unit == "%" and context.prescription_gy is None:
        raise InputError(
            "is relative to the prescription, but the plan states none or several; give --prescription_gy, or write Gy"
        )
    gy_per_unit = {"Gy": 1, "cGy": 0.01, "%": (context.prescription_gy or 0) / 100}[unit]
    dose_gy = _parse_number(text, unit) * gy_per_unit
    if dose_gy > MAX_LIMIT_GY:
        raise InputError(f"has a dose of {dose_gy:g} Gy, above the limit of {MAX_LIMIT_GY} Gy; is it in cGy?")
    return dose_gy


def _parse_volume(text: str, unit: str) -> tuple[float, str]:
    if unit not in ("%", "cc"):
        raise InputError(f"has a volume in {unit}; write it in % or cc")
    volume = _parse_number(text, unit)
    if unit == "%" and volume > 100:
        raise InputError("has a volume of over 100 %")
    return volume, unit.replace("cc", "ml")


def _infer_amount_unit(kind: str, text: str, context: DoseContext) -> str:
    """Return the unit of the x in `Dx` or `Vx` where convention is unambiguous: D95 is in %, and V20 in Gy."""
    amount = _parse_number(text, None)
    if kind == "D" and amount >= 1:
        return "%"
    if kind == "V" and amount < min(MIN_PERCENT_LEVEL, 1.1 * context.max_dose_gy):
        return "Gy"
    raise InputError(
        f"has {kind}{text} without a unit; write {kind}{text}% or {kind}{text}{'Gy' if 'V' in kind else 'cc'}"
    )


def _get_limit_unit(match: re.Match[str]) -> str:
    units = {_normalize_unit(match[group]) or "" for group in ("metric_unit", "limit_unit")} - {""}
    if len(units) != 1:
        raise InputError("has a limit with two units" if units else "has no unit; write the limit with its unit")
    return units.pop()


def parse_constraint(match: re.Match[str], context: DoseContext) -> Constraint:
    """Convert a parsed goal to a constraint in Gy and ml.

    Args:
        match: a match of `GOAL`.
        context: the reference doses.

    Raises:
        InputError: if a value is ambiguous, implausible or in the wrong unit.
    """
    alpha_beta = _parse_number(match["alpha_beta"], None) if match["alpha_beta"] else None
    if alpha_beta is not None and not 0 < alpha_beta <= MAX_ALPHA_BETA_GY:
        raise InputError(f"has an α/β of {alpha_beta:g}; it must be above 0 and at most {MAX_ALPHA_BETA_GY} Gy")
    limit_unit = _get_limit_unit(match)
    amount, volume_unit = 0.0, "%"
    if match["statistic"]:
        metric = next(word for word in ("mean", "max", "min") if word in match["statistic"].lower())
        limit = _parse_dose_gy(match["limit"], limit_unit, context, alpha_beta)
    else:
        metric = match["kind"].upper()
        amount_unit = _normalize_unit(match["amount_unit"]) or _infer_amount_unit(metric, match["amount"], context)
        if "V" in metric:
            amount = _parse_dose_gy(match["amount"], amount_unit, context, alpha_beta)
            limit, volume_unit = _parse_volume(match["limit"], limit_unit)
        else:
            amount, volume_unit = _parse_volume(match["amount"], amount_unit)
            limit = _parse_dose_gy(match["limit"], limit_unit, context, alpha_beta)
    at_most = not set(match["comparator"]).isdisjoint("<≤⩽≦")
    return Constraint(metric, amount, volume_unit, at_most, limit, alpha_beta, match["text"])
