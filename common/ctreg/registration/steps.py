"""The interfaces of a pipeline's components: stages, the steps that they yield, and intensity corrections."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from enum import Enum, auto

from ctreg.geometry.field import Field
from ctreg.geometry.volume import Volume
from ctreg.registration.constraints import DisplacementPrior
from ctreg.registration.pair import ImagePair


class StepKind(Enum):
    """Whether a step belongs to the linear or to the deformable part of a registration."""

    LINEAR = auto()
    DEFORMABLE = auto()


@dataclass(frozen=True, eq=False)
class BoneEstimate:
    """A stage's estimate of the bones, which replaces both of these entries of the pair's context.

    Attributes:
        mask: partial-volume mask of the bones, in the fixed scan's frame.
        prior: the bones' motion; None if it could not be estimated, which discards an earlier prior.
    """

    mask: Volume
    prior: DisplacementPrior | None


@dataclass(frozen=True)
class Step:
    """An intermediate or final field of a stage, with the stage's messages and named outputs.

    A stage never modifies the image pair. `run_stages` merges `bones`, `exclusion_mask` and `sliding_lungs` into the
    context of the pair that later stages receive.

    Attributes:
        field: the map from fixed to moving points.
        kind: whether the step is linear or deformable.
        notes: messages for the user that do not affect the verdict.
        warnings: messages that make the verdict at best `warn`.
        failures: messages that make the verdict `fail`.
        bones: the new bone mask and bone prior; None keeps the current ones.
        exclusion_mask: suspected anatomical change, which later stages ignore; None keeps the current mask.
        sliding_lungs: the mask of lungs that were registered apart from the chest wall; None keeps the current one.
        is_final_refinement: whether the final refinement yielded the step. The uncertainty depends on that.
        stage: the stage's key in the config. The pipeline sets it.
        name: the step's name in `metrics.json`. The pipeline sets it.
        correction_keys: the keys of the intensity corrections that changed the pair at this field, each of which
            has a row in `metrics.json`. The pipeline sets them.
    """

    field: Field
    kind: StepKind
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()
    failures: Sequence[str] = ()
    _: KW_ONLY
    bones: BoneEstimate | None = None
    exclusion_mask: Volume | None = None
    sliding_lungs: Volume | None = None
    is_final_refinement: bool = False
    stage: str = ""
    name: str = ""
    correction_keys: tuple[str, ...] = ()


Stage = Callable[[ImagePair, Field], Iterator[Step]]
"""Improves a field. Yields a step per pass, cascade or level, the last being its result; none if it does not apply."""


class IntensityCorrection(ABC):
    """Preprocessing that needs roughly aligned scans, and therefore runs between stages. It yields no step."""

    @abstractmethod
    def __call__(self, pair: ImagePair, field: Field) -> ImagePair:
        """Return `pair` with corrected intensities, given the current map `field` from fixed to moving points."""
