"""The disk cache of preprocessed volumes."""

from unittest.mock import Mock

import numpy as np
import torch

from ctreg.training.cache import load_cached_volumes
from helpers import create_random_grid, create_random_volume


def test_an_entry_is_built_once_and_again_when_damaged(tmp_path):
    rng = np.random.default_rng(0)
    volume = create_random_volume(rng, create_random_grid(rng))
    build = Mock(return_value={"a": volume})
    path = tmp_path / "entry.pt"
    built, loaded = (load_cached_volumes(path, build)["a"] for _ in range(2))
    assert torch.equal(built.data, loaded.data) and loaded.grid.is_close(volume.grid) and build.call_count == 1
    path.write_bytes(b"PK")
    assert torch.allclose(load_cached_volumes(path, build)["a"].data, volume.data, atol=2e-3) and build.call_count == 2
