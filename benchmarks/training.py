"""A training step beside the same network and loss from stock MONAI parts, and the cost of its data."""

import warnings
from argparse import Namespace
from collections.abc import Callable, Iterator
from itertools import count
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch
from monai.losses import DiffusionLoss, LocalNormalizedCrossCorrelationLoss
from monai.networks.blocks import Warp
from torch.utils.data import default_collate

from benchmarks.common import ABDOMEN, THORAX, build_bundle_component, measure_warm_seconds, print_table
from ctreg.training.samples import Sample
from ctreg.training.trainer import Trainer
from ctreg_vxmpp.network import VoxelMorph


def _create_stock_step(batch: Sample, device: torch.device) -> Callable[[], None]:
    """Return a training step of the paper's network in float32, with MONAI's unmodified warp and losses."""
    network = VoxelMorph().to(device)
    optimizer = torch.optim.Adam(network.parameters(), 1e-4)
    warnings.filterwarnings("ignore", module="monai")
    warp, similarity = Warp(), LocalNormalizedCrossCorrelationLoss(kernel_size=9).to(device)
    fixed, moving = batch["fixed"][:, :1], batch["moving"][:, :1]

    def run_step() -> None:
        optimizer.zero_grad()
        with (
            patch("ctreg.devices.has_bfloat16", lambda _: False),
            patch("ctreg.networks.voxelmorph.to_channels_last", lambda x: x),
            patch("ctreg.networks.blocks.to_channels_last", lambda x: x),
        ):
            field = network(torch.cat([fixed, moving], dim=1))
        (similarity(warp(moving, field), fixed) + 0.5 * DiffusionLoss()(field)).backward()
        optimizer.step()

    return run_step


def _measure_trainer(trainer: Trainer, device: torch.device, batch_size: int, compare_stock: bool) -> list[object]:
    indices = count()

    def generate_batch() -> Sample:
        return default_collate([trainer.dataset[next(indices)] for _ in range(batch_size)])

    for _ in range(4):  # Loads each patient.
        fixed_batch = generate_batch()

    def run_step() -> None:
        trainer.compute_gradients(fixed_batch)
        trainer.optimizer.step()

    data_seconds, step_seconds = measure_warm_seconds(generate_batch, device), measure_warm_seconds(run_step, device)
    if not compare_stock:
        return [data_seconds, step_seconds, "", ""]
    stock_seconds = measure_warm_seconds(_create_stock_step(fixed_batch, device), device)
    return [data_seconds, step_seconds, stock_seconds, stock_seconds / step_seconds]


def benchmark_training(arguments: Namespace) -> None:
    """Print the time to simulate a batch and the time of a training step, for the CLI `arguments`."""
    device = arguments.device
    torch.backends.cudnn.benchmark = True
    patch_size = [160, 128, 160] if device.type == "cuda" else [96, 64, 80]
    paper_settings = {"settings::volume": patch_size, "settings::patching": None, "settings::passes_mm": [2]}
    paper_settings |= {  # The recipe itself runs MONAI's warp and loss; this compares ours with those.
        "replay": True,
        "train::objective::warp": {"_target_": "ctreg.losses.warp.CtregWarp", "padding": "zeros"},
        "train::objective::similarity": {"_target_": "ctreg.losses.similarity.MaskedLocalCorrelationLoss"},
    }
    recipes = (
        (f"thorax, the paper's network, {'×'.join(map(str, patch_size))}", THORAX, "train paper", 1, paper_settings),
        ("thorax, default, batch 2", THORAX, "train", 2, {}),
        ("abdomen, default, batch 2", ABDOMEN, "train", 2, {}),
    )

    def measure_recipes() -> Iterator[list[object]]:
        for name, bundle, configs, batch_size, settings in recipes:
            with TemporaryDirectory() as directory:
                run_settings = {"device": str(device), "output_dir": directory, "reuse": 1}
                trainer = build_bundle_component(bundle, configs, "train::trainer", **run_settings, **settings)
                yield [name, *_measure_trainer(trainer, device, batch_size, compare_stock=bool(settings))]

    print_table("Training", ["recipe", "new data s", "step s", "stock step s", "speed-up"], measure_recipes())
