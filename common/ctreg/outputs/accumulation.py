"""The record and the output files of a dose accumulation."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pydicom import Dataset

from ctreg.data.dose import Dose
from ctreg.data.scan import Scan
from ctreg.data.structures import Structure
from ctreg.geometry.grid import Grid
from ctreg.geometry.volume import Volume
from ctreg.io.dicom.dose import SUMMED_DOSE_DESCRIPTION, create_dose_object
from ctreg.io.dicom.identity import create_identity
from ctreg.io.dicom.objects import SeriesStamp, write_object
from ctreg.io.images import write_image
from ctreg.io.tables import write_json
from ctreg.outputs.output import Output
from ctreg.quality.verdict import select_worst_status
from ctreg.radiotherapy.accumulation import Assumptions
from ctreg.radiotherapy.mapped_dose import MappedDose
from ctreg.radiotherapy.rasterization import get_roi_masks
from ctreg.radiotherapy.targets import list_volumetric_structures
from ctreg.report.course import render_accumulation_page
from ctreg.report.page import write_page
from ctreg.results.accumulation import (
    AccumulatedDoseComparison,
    AccumulatedFraction,
    AccumulatedStructure,
    AccumulationRecord,
)
from ctreg.results.dose import DoseGridSummary
from ctreg.results.provenance import FORMAT_VERSION, Provenance
from ctreg.threads import locked_cached_property
from ctreg.transforms.anatomy import remove_couch
from ctreg.transforms.masks import segment_body_and_lungs

BODY_MASK_SPACING_MM = 2.0
MIN_REPORTED_ML = 0.5

OUTSIDE_FOV = (
    "lay outside a CBCT's field of view. There, that fraction's dose was warped as if the anatomy were as planned"
)
IMPUTED_FROM_PLAN = (
    "had no dose calculated in some or all fractions. There, the planned dose is imputed, scaled to each such fraction"
)
IMPUTED_FROM_FRACTIONS = (
    "had no dose calculated in some fractions. There, it is imputed from the other fractions, scaled to each such one"
)
UNKNOWN = "had no dose calculated in any fraction. That is written as 0 Gy but is UNKNOWN"


def describe_assumptions(assumptions: Assumptions, grid: Grid, ct: Scan) -> Iterator[str]:
    """Yield a message for each assumption of a sum, with the volume of the patient that it concerns.

    Args:
        assumptions: where the sum depends on each.
        grid: the grid of the sum. The volumes are limited to it.
        ct: the planning CT, whose body is segmented without the couch.
    """
    hu, fov = (volume.to("cpu") for volume in ct.get_hu_and_fov(BODY_MASK_SPACING_MM))
    fov_mask = fov.data > 0.5
    body, _ = segment_body_and_lungs(remove_couch(hu, fov_mask), fov_mask)
    body_mask = hu.with_data(body.float()).resample_to(grid, "zeros").data > 0.5
    for mask, clause in (
        (assumptions.outside_fov, OUTSIDE_FOV),
        (assumptions.imputed_from_fractions, IMPUTED_FROM_FRACTIONS),
        (assumptions.imputed_from_plan, IMPUTED_FROM_PLAN),
        (assumptions.unknown, UNKNOWN if ct.dose else f"{UNKNOWN}; give --fixed_dose to fill it from the plan"),
    ):
        if (volume_ml := Volume(mask & body_mask, grid).volume_ml) >= MIN_REPORTED_ML:
            yield f"{volume_ml:.0f} ml of the patient {clause}."
    yield "Beyond the written grid, no fraction has a dose."


@dataclass(frozen=True)
class AccumulationSummary:
    """A finished dose accumulation.

    Attributes:
        ct: the planning CT.
        total: the sum in Gy, with the ratio of it that was `imaged`.
        assumptions: where the sum depends on an assumption.
        dose: the same sum with its DICOM references.
        fractions: the rows of the fraction list.
        registration_references: a reference to the DICOM object of each registration that did not fail.
        latest_stamp: the stamp of the latest CBCT, which dates the RT Dose object.
        provenance: the software and settings of the run.
        anonymous: whether the record omits the identity.
    """

    ct: Scan
    total: MappedDose
    assumptions: Assumptions
    dose: Dose
    fractions: Sequence[AccumulatedFraction]
    registration_references: Sequence[Dataset]
    latest_stamp: SeriesStamp
    provenance: Provenance
    anonymous: bool

    @locked_cached_property
    def _planned_dose(self) -> MappedDose | None:
        return MappedDose(self.ct.dose.volume) if self.ct.dose else None

    def _measure_structure(self, structure: Structure, max_dose_gy: float) -> AccumulatedStructure:
        assert self.total.imaged is not None
        mask = get_roi_masks(self.ct)[structure.number]
        doses = AccumulatedDoseComparison(accumulated=self.total.sample_structure(mask).summarize(max_dose_gy))
        if self._planned_dose:
            doses = doses.replace(planned=self._planned_dose.sample_structure(mask).summarize(max_dose_gy))
        return AccumulatedStructure(
            name=structure.name,
            color=list(structure.color),
            imaged_ratio=MappedDose(self.total.imaged).sample_structure(mask).dvh.mean,
            doses={"fixed": doses},
        )

    @locked_cached_property
    def record(self) -> AccumulationRecord:
        """The content of metrics.json."""
        dvh_max_gy = max(dose.max_dose for dose in (self.total, self._planned_dose) if dose)
        structures = list_volumetric_structures(self.ct)
        return AccumulationRecord(
            format_version=FORMAT_VERSION,
            verdict=select_worst_status([fraction.verdict for fraction in self.fractions]),
            fractions=list(self.fractions),
            total_weight=sum(fraction.weight for fraction in self.fractions),
            assumptions=list(describe_assumptions(self.assumptions, self.total.dose.grid, self.ct)),
            max_dose_gy=self.total.max_dose,
            structures=[self._measure_structure(structure, dvh_max_gy) for structure in structures],
            doses={"fixed": DoseGridSummary(units="GY", max_dose=dvh_max_gy)},
            identity=create_identity({"planning CT": self.ct}, self.anonymous),
            **self.provenance.get_fields(),
        )

    def create_dose_object(self) -> Dataset | None:
        """Create the RT Dose object of the sum; None if a registration failed."""
        if self.record.verdict == "fail" or self.ct.series is None:
            return None
        comment = f"Sum of {len(self.fractions)} warped doses, not recalculated. {' '.join(self.record.assumptions)}"
        return create_dose_object(
            self.dose, self.ct.series, comment, self.latest_stamp, self.registration_references, SUMMED_DOSE_DESCRIPTION
        )


OUTPUTS: tuple[Output[AccumulationSummary], ...] = (
    Output("accumulated_dose.dcm", AccumulationSummary.create_dose_object, write_object),
    Output(
        "seen.nii.gz", lambda summary: None if summary.record.verdict == "fail" else summary.total.imaged, write_image
    ),
    Output("report.html", lambda summary: render_accumulation_page(summary.record), write_page),
    Output("metrics.json", lambda summary: summary.record.to_json(), write_json),
)
