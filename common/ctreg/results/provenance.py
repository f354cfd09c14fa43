"""What produced a result, and which scans it describes."""

from typing import Annotated

from ctreg.results.record import JsonObject, Record, declare_json_key

FORMAT_VERSION = 1
"""The `format_version` of every metrics.json. Adding a key does not change it."""


class Provenance(Record):
    """The software and settings of a run. A run's record inherits these fields, since they are top-level JSON keys.

    A result that was derived from other results has none of them.

    Attributes:
        bundle: the bundle's name.
        settings: the options, the device and the checkpoint's settings, by name. They are for readers: code takes an
            option from the options object.
        components: the class and constructor arguments of each component of the pipeline and the quality check.
        versions: the versions of ctreg, MONAI and torch, by package name.
        weights_sha256: the hexadecimal digest of the checkpoint.
    """

    bundle: str = ""
    settings: JsonObject = {}
    components: Annotated[JsonObject, declare_json_key("parts")] = {}
    versions: dict[str, str] = {}
    weights_sha256: str = ""


class ScanIdentity(Record):
    """One scan, without the patient's name and birth date.

    Attributes:
        role: the scan's role in the run, such as `fixed`.
        patient_id: the DICOM Patient ID; None if the scan has none, like `date` and `description`.
        date: the series date, as YYYY-MM-DD.
        description: the DICOM Series Description.
        source: the scan's path, or `in memory`.
    """

    role: str
    patient_id: str | None
    date: str | None
    description: str | None
    source: str


class Identity(Record):
    """The scans of a run. An anonymous run has none.

    Attributes:
        scans: one entry for each scan.
        run_time: the local time of the run, as YYYY-MM-DD HH:MM.
    """

    scans: list[ScanIdentity]
    run_time: Annotated[str, declare_json_key("run")]
