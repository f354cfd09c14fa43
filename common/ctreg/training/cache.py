"""A disk cache of preprocessed volumes."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from ctreg.geometry.grid import Grid
from ctreg.geometry.volume import Volume
from ctreg.io.checkpoint import save_tensors
from ctreg.storage.atomic import stage_file

Volumes = dict[str, Volume]


def _to_volumes(entry: dict[str, tuple[Tensor, Tensor]]) -> Volumes:
    return {
        name: Volume(data.float(), Grid(tuple(data.shape[2:]), index_to_lps.numpy()))
        for name, (data, index_to_lps) in entry.items()
    }


def load_cached_volumes(path: Path, build: Callable[[], Volumes]) -> Volumes:
    """Load a cache entry, or build and store it.

    Args:
        path: the entry's file. A missing or damaged entry is built again.
        build: computes the volumes by name.

    Returns:
        The float32 volumes on the CPU. They are stored as float16, and are rounded to that on the first call too.
    """
    with suppress(Exception):  # torch.load raises many unrelated types for a damaged file.
        return _to_volumes(torch.load(path, weights_only=True))
    entry = {
        name: (volume.data.half().cpu(), torch.from_numpy(volume.grid.index_to_lps)) for name, volume in build().items()
    }
    with stage_file(path) as staged_path:
        save_tensors(staged_path, entry)
    return _to_volumes(entry)
