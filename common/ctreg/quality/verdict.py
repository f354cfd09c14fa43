"""The QA status of a registration. Each bundle configures a quality check; docs/trust.md gives their rules."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace

from ctreg.quality.regions import Regions
from ctreg.registration.pipeline import Registration

REGION_SPACING_MM = 4.0
STATUSES_WORST_FIRST = ("fail", "warn", "pass")


def select_worst_status(statuses: Sequence[str]) -> str:
    """Return the worst of `statuses`, which are "fail", "warn" or "pass"."""
    return min(statuses, key=STATUSES_WORST_FIRST.index)


def format_list(items: Sequence[str], max_count: int = 3) -> str:
    """Join the first `max_count` of `items` with semicolons, and state how many are omitted."""
    omitted = f"; and {len(items) - max_count} more" if len(items) > max_count else ""
    return "; ".join(items[:max_count]) + omitted


@dataclass(frozen=True)
class Verdict:
    """The result of a quality check.

    Attributes:
        failures: the reasons for the status `fail`.
        warnings: the reasons for the status `warn`.
        metrics: the QA metrics, which `metrics.json` lists as `verdict_figures`.
        unmatched: the regions of the fixed scan in which the registered scans still differ.
        uncertain: the regions of the fixed scan with a large uncertainty; None without an uncertainty.
        max_surface_uncertainty_mm: the check's limit on a structure's mean surface uncertainty; None if it has none.
        mismatch_warning_level: the mismatch score above which the check warns; None if it computes no such score.
    """

    failures: Sequence[str]
    warnings: Sequence[str]
    metrics: dict[str, float]
    unmatched: Regions
    uncertain: Regions | None = None
    _: KW_ONLY
    max_surface_uncertainty_mm: float | None = None
    mismatch_warning_level: float | None = None

    @classmethod
    def from_registration(
        cls,
        registration: Registration,
        failures: Sequence[str],
        warnings: Sequence[str],
        metrics: dict[str, float],
        unmatched: Regions,
        uncertain: Regions | None = None,
        *,
        max_surface_uncertainty_mm: float | None = None,
        mismatch_warning_level: float | None = None,
    ) -> Verdict:
        """Combine a quality check's results with the failures and warnings of the registration's steps.

        Args:
            registration: the registration that was checked. Without a deformable step, it gets a warning.
            failures: the check's reasons to fail it.
            warnings: the check's reasons to warn.
            metrics: the QA metrics by name.
            unmatched: the regions in which the registered scans still differ.
            uncertain: the regions with a large uncertainty.
            max_surface_uncertainty_mm: the limit that the check applied to mean surface uncertainties.
            mismatch_warning_level: the warning level that the check applied to the mismatch score.
        """
        failures = [*failures, *(failure for step in registration.steps for failure in step.failures)]
        warnings = [*warnings, *(warning for step in registration.steps for warning in step.warnings)]
        if not registration.is_deformable:
            warnings.append("No deformable stage ran, so it was not checked that both scans show the same anatomy.")
        return cls(
            failures,
            warnings,
            metrics,
            unmatched,
            uncertain,
            max_surface_uncertainty_mm=max_surface_uncertainty_mm,
            mismatch_warning_level=mismatch_warning_level,
        )

    @property
    def status(self) -> str:
        """One of "fail", "warn" and "pass"."""
        if self.failures:
            return "fail"
        return "warn" if self.warnings else "pass"

    @property
    def reasons(self) -> list[str]:
        """The failures, then the warnings; for a pass, one sentence that says so."""
        return [*self.failures, *self.warnings] or ["The scans agree, and the field is plausible."]

    def warp_to_other_side(self, swapped: Registration) -> Verdict:
        """Warp the regions to the moving scan, which is the fixed scan of the registration `swapped`."""
        uncertain = self.uncertain and self.uncertain.warp_to_other_side(swapped.transform)
        return replace(self, unmatched=self.unmatched.warp_to_other_side(swapped.transform), uncertain=uncertain)


QualityCheck = Callable[[Registration], Verdict]
