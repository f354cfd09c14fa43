"""The organ classes of the segmentation network in a training run that may start from trained weights."""

from itertools import count

from ctreg.io.checkpoint import Checkpoint
from ctreg_rcn.network import RecursiveCascades
from ctreg_rcn.options import AbdomenTrainingOptions


def read_pretrained_organs(options: AbdomenTrainingOptions) -> dict[str, int]:
    """Read the label value, by name, of each organ that `options.initial_weights` segment; empty without weights."""
    if options.initial_weights is None:
        return {}
    return Checkpoint(options.initial_weights, "abdomen_rcn", RecursiveCascades).settings["organs"]


def merge_organs(options: AbdomenTrainingOptions) -> dict[str, int]:
    """Merge the organs of `options.initial_weights` with `options.organs`.

    Returns:
        The label values by organ name: first the pretrained organs in their order, then the data set's new ones. An
        organ that the data set does not label keeps its value, unless the data set uses that for another organ.
    """
    pretrained = read_pretrained_organs(options)
    unused_values = count(1 + max([*pretrained.values(), *options.organs.values()]))
    renumbered = {
        name: next(unused_values) if value in options.organs.values() else value for name, value in pretrained.items()
    }
    return renumbered | options.organs
