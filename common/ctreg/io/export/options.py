"""The options that select one course from an export."""

from dataclasses import dataclass
from pathlib import Path

from ctreg.options import Options, create_choice_parser, declare_option


@dataclass(frozen=True, kw_only=True)
class ExportOptions(Options):
    """The location of an export, and the choices that disambiguate it."""

    export_dir: Path | None = declare_option(
        None, "planning CT, RTSTRUCT, RTPLAN, RTDOSE, CBCTs and registrations, in any layout; without it, a phantom"
    )
    patient: str | None = declare_option(None, "the patient ID, if there are several")
    plan: str | None = declare_option(None, "the plan's label, file name or UID, if there are several")
    structures: str | None = declare_option(None, "the structure set's label, file name or UID, if there are several")
    dose: str | None = declare_option(None, "the dose's label, file name or UID, if there are several")
    planned_fractions: int | None = declare_option(None, "the number of fractions, if the plan does not state it")
    dose_fractions: int | None = declare_option(
        None, "the number of fractions in the dose file; accepts a plan sum, or a dose that misses the prescription"
    )
    leave_out: str | None = declare_option(
        None, "comma-separated series (by identifier, date, number or UID) and files to ignore"
    )
    treatment_scans: str | None = declare_option(
        None, "comma-separated series that are fractions despite their headers; all: every ambiguous series"
    )
    phase: float | None = declare_option(None, "the phase of each 4D CBCT, as in its series description, such as 50")
    since: str | None = declare_option(None, "the first date to include, as 2020-01-17, such as the start of a boost")
    until: str | None = declare_option(None, "the last date to include")
    same_day: str | None = declare_option(
        None,
        "which of several CBCTs of one date are fractions: first, last or each",
        create_choice_parser("same_day", "first", "last", "each"),
    )
    couch_match: str | None = declare_option(
        None,
        "which of a CBCT's registrations was treated: first or last; headers: the CBCTs are already aligned",
        create_choice_parser("couch_match", "first", "last", "headers"),
    )
