"""What each experiment compares."""

from dataclasses import dataclass, field

THORAX, ABDOMEN = "cbct_ct_vxmpp", "abdomen_rcn"
SEEDS = (0, 1, 2)
SWEEP_CASCADES = 3


@dataclass(frozen=True)
class Arm:
    """One method of an experiment.

    Attributes:
        name: the method's name in the tables.
        settings: the training options; None for a method that is not trained.
        baseline: the stem of an overlay in the bundle's configs.
        seed: the training seed.
    """

    name: str
    settings: dict[str, object] | None = field(default_factory=dict)
    baseline: str | None = None
    seed: int = 0


@dataclass(frozen=True)
class Experiment:
    """The `arms` of one `bundle`, each of which is tested against the last."""

    bundle: str
    arms: list[Arm]

    def with_seeds(self, count: int) -> Experiment:
        """Return the experiment with the arms of only the first `count` seeds."""
        return Experiment(self.bundle, [arm for arm in self.arms if arm.seed < count])


def _create_cascade_arm(count: int) -> Arm:
    return Arm(f"Base-Net-{count}" if count else "Base-Net", {"cascades": count})


EXPERIMENTS = {
    "nested": Experiment(
        THORAX,
        [
            *(Arm(f"VoxelMorph-2 seed {seed}", baseline="voxelmorph2", seed=seed) for seed in SEEDS),
            *(Arm(f"VoxelMorph++ seed {seed}", seed=seed) for seed in SEEDS),
        ],
    ),
    "cascades": Experiment(
        ABDOMEN,
        [
            Arm("Demons", None, "demons"),
            Arm("VoxelMorph-2", {}, "voxelmorph2"),
            Arm("VTN", {}, "vtn"),
            *map(_create_cascade_arm, (0, 1, 3, 5, 7)),
        ],
    ),
    "weights": Experiment(
        ABDOMEN,
        [
            *(Arm(f"lambda3 {w:g}", {"cascades": SWEEP_CASCADES, "variation_weight": w}) for w in (0, 1e-2, 1)),
            *(Arm(f"lambda4 {w:g}", {"cascades": SWEEP_CASCADES, "jacobian_weight": w}) for w in (0, 1e-2, 1)),
            _create_cascade_arm(SWEEP_CASCADES),
        ],
    ),
}
