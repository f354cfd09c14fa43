"""Everything that is computed from one registered case before it is measured."""

from dataclasses import dataclass, replace

from ctreg.data.case import Case
from ctreg.data.scan import Scan
from ctreg.geometry.volume import Volume
from ctreg.quality.surface_uncertainty import get_surface_uncertainties
from ctreg.quality.verdict import Verdict
from ctreg.radiotherapy.consolidation import describe_solid_lung
from ctreg.radiotherapy.deformed_ct import (
    compute_deformed_ct,
    conserve_lung_mass,
    create_deformed_ct_grid,
    insert_rigid_couch,
    split_couch,
)
from ctreg.radiotherapy.fraction import FractionAnalysis
from ctreg.radiotherapy.propagation import Propagation
from ctreg.registration.changed_tissue import ChangedTissue
from ctreg.registration.pipeline import Registration


@dataclass(frozen=True)
class CaseResult:
    """A case with its registration, its verdict and its propagated annotations.

    Attributes:
        case: the scans and their annotations.
        registration: the pipeline's result.
        verdict: the quality check's result.
        onto_moving: the fixed scan's labels, points, structures and dose on the moving scan.
        onto_fixed: those of the moving scan on the fixed scan.
        fraction_scan: the scan that was passed as the moving one. Its date distinguishes the DICOM objects of this
            result from those of other fractions, so `swap_sides` keeps it.
        changed_tissue: the anatomical changes; None if there are none.
        fraction_analysis: the comparison of that fraction with its plan, which `swap_sides` keeps too. None without
            a planned dose, and if the verdict is `fail`.
    """

    case: Case
    registration: Registration
    verdict: Verdict
    onto_moving: Propagation
    onto_fixed: Propagation
    fraction_scan: Scan
    changed_tissue: ChangedTissue | None
    fraction_analysis: FractionAnalysis | None

    @classmethod
    def from_registration(cls, case: Case, registration: Registration, verdict: Verdict) -> CaseResult:
        """Propagate the annotations of `case` in both directions through `registration`, which got `verdict`."""
        transform = registration.transform
        fixed_surfaces, moving_surfaces = get_surface_uncertainties(registration)
        onto_moving = Propagation.from_case(case, transform, fixed_surfaces)
        onto_fixed = Propagation.from_case(case.swap_sides(), transform.swap_sides(), moving_surfaces)
        changed_tissue = registration.changed_tissue
        if changed_tissue and verdict.status != "fail":
            verdict = replace(verdict, warnings=[*verdict.warnings, *describe_solid_lung(case.fixed, changed_tissue)])
        analysis = (
            None if verdict.status == "fail" else FractionAnalysis.from_registration(registration, changed_tissue)
        )
        return cls(case, registration, verdict, onto_moving, onto_fixed, case.moving, changed_tissue, analysis)

    @property
    def has_deformed_ct(self) -> bool:
        """Whether the case is intra-patient and its verdict is not `fail`."""
        return self.case.is_intra_patient and self.verdict.status != "fail"

    def swap_sides(self) -> CaseResult:
        """Return the same result with the fixed and moving scans exchanged."""
        registration = self.registration.swap_sides()
        return CaseResult(
            case=self.case.swap_sides(),
            registration=registration,
            verdict=self.verdict.warp_to_other_side(registration),
            onto_moving=self.onto_fixed,
            onto_fixed=self.onto_moving,
            fraction_scan=self.fraction_scan,
            changed_tissue=registration.changed_tissue,
            fraction_analysis=self.fraction_analysis,
        )

    def compute_deformed_ct(self) -> Volume | None:
        """Return the fixed scan in HU, warped onto the moving scan's anatomy; None unless `has_deformed_ct`."""
        if not self.has_deformed_ct:
            return None
        (ct, couch), transform = split_couch(self.case.fixed), self.registration.transform
        grid = create_deformed_ct_grid(ct.grid, transform.coarse_forward.linear, self.case.moving.grid)
        deformed_ct = compute_deformed_ct(conserve_lung_mass(ct, self.registration), transform.coarse_inverse, grid)
        if couch is not None:
            insert_rigid_couch(deformed_ct, couch, transform.coarse_forward.linear)
        if self.changed_tissue:
            self.changed_tissue.override_densities(deformed_ct, transform.coarse_forward, transform.coarse_inverse)
        return deformed_ct
