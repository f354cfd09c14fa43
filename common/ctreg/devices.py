"""Device selection, mixed precision and timing."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from time import perf_counter

import torch

from ctreg.errors import InputError

ITERATIONS_PER_SYNC = {"cpu": 1, "cuda": 5}
"""The iterations between two convergence checks, by device type. On a GPU, each check is a synchronization."""


def select_device(name: str | torch.device | None = None) -> torch.device:
    """Return the device `name`: "cpu", "cuda" or "cuda:N". None and "auto" select CUDA if it is available.

    Raises:
        InputError: `name` is invalid, or the GPU does not exist.
    """
    if name is None or name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if str(name).lower() == "cuda" and "LOCAL_RANK" in os.environ:  # Under torchrun, each process has its own GPU.
        name = f"cuda:{os.environ['LOCAL_RANK']}"
    device_type, _, index = str(name).lower().partition(":")
    if device_type == "cpu":
        return torch.device("cpu")
    if device_type != "cuda" or not (index or "0").isdigit():
        raise InputError(f"--device {name} is not one of auto, cpu, cuda and cuda:N")
    if int(index or 0) >= torch.cuda.device_count():
        raise InputError(f"--device {name}: this machine has {torch.cuda.device_count()} usable GPUs")
    return torch.device(str(name).lower())


def has_bfloat16(device: torch.device) -> bool:
    """Return whether `device` supports bfloat16 in hardware. Emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    has_instructions = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return device.type == "cpu" and has_instructions and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def use_mixed_precision(device: torch.device) -> AbstractContextManager:
    """Return a context in which convolutions on `device` run in bfloat16, if the hardware supports it.

    Fields, losses and an exported network stay in float32.
    """
    enabled = not torch.jit.is_tracing() and has_bfloat16(device)
    return torch.autocast("cuda" if device.type == "cuda" else "cpu", torch.bfloat16, enabled=enabled)


def synchronize_device(device: torch.device) -> None:
    """Wait until all queued kernels on `device` have finished."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


class Stopwatch:
    """Measures the wall time of named blocks in `seconds`, and synchronizes `device` at the end of each."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.seconds: dict[str, float] = {}

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        """Time the enclosed block, and store the duration under `name`."""
        start = perf_counter()
        yield
        synchronize_device(self.device)
        self.seconds[name] = perf_counter() - start
