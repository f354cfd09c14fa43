"""The kinds of run that own an output directory."""

from enum import StrEnum


class RunKind(StrEnum):
    """The core's values of a manifest's `run` key. Any string is a run kind, so a bundle defines its own."""

    REGISTRATION = "registration"
    BATCH = "batch"
    ACCUMULATION = "accumulation"
    EVALUATION = "evaluation"
    TRAINING = "training"
    PHANTOM = "phantom"
    COURSE = "course"
