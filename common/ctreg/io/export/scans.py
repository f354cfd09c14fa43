"""Read the planning CT and the treatment scans of a resolved export."""

from ctreg.data.scan import Scan
from ctreg.data.series import Series
from ctreg.data.structures import pair_structures
from ctreg.errors import wrap_read_errors
from ctreg.geometry.volume import Volume
from ctreg.io.dicom.dose_sum import read_total_dose
from ctreg.io.dicom.index import IndexEntry
from ctreg.io.dicom.objects import disable_dicom_validation
from ctreg.io.dicom.series import read_slices
from ctreg.io.dicom.structures import read_structures
from ctreg.io.export.course import CourseExport, FractionInputs


def _read_indexed_series(entry: IndexEntry) -> tuple[Volume, Series]:
    with wrap_read_errors(entry.path.parent, display_name=f"the {entry}"):
        return read_slices(entry.paths.values())


@disable_dicom_validation()
def read_planning_scan(export: CourseExport) -> Scan:
    """Read the planning CT of `export` with its structures, its plan, and the total dose of all beams and fractions."""
    image, series = _read_indexed_series(export.ct)
    dose = read_total_dose(export.doses, export.dose_fraction_count, export.planned_fraction_count, series)
    structures = read_structures(export.structures.path, series)
    return Scan(image, structures=structures, dose=dose, series=series, name=export.ct.location, plan=export.plan)


@disable_dicom_validation()
def read_fraction_scan(
    fraction: FractionInputs, planned_fraction_count: int, planning_scan: Scan, structure_pairs: str | None
) -> Scan:
    """Read the CBCT of a fraction with its structures and its recalculated dose.

    Args:
        fraction: the objects of the fraction.
        planned_fraction_count: the number of fractions that the dose is scaled to.
        planning_scan: the planning CT, whose structures are paired with those of the CBCT.
        structure_pairs: comma-separated `planning=fraction` names. A pair is ignored if the CBCT lacks its structure.
    """
    image, series = _read_indexed_series(fraction.cbct)
    structures = read_structures(fraction.structures.path, series) if fraction.structures else []
    names = {structure.name.casefold() for structure in structures}
    pairs = [pair for pair in (structure_pairs or "").split(",") if pair.partition("=")[2].strip().casefold() in names]
    dose = None
    if fraction.doses:
        dose = read_total_dose(fraction.doses, fraction.dose_fraction_count, planned_fraction_count, series)
    return Scan(
        image,
        structures=pair_structures(planning_scan.structures, structures, ",".join(pairs)),
        dose=dose,
        series=series,
        name=fraction.cbct.location,
    )
