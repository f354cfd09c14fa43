"""Capture and replay of a step as a CUDA graph, because launching small kernels takes longer than running them."""

from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any

import torch
from torch import Tensor

Tensors = dict[str, Tensor]

WARM_UP_STEPS = 3
_captured_constants: list[Any] = []


def cache_device_constants[Result](build: Callable[..., Result]) -> Callable[..., Result]:
    """Cache the small constant tensors that `build` returns. Those that a CUDA graph captured are never freed.

    A graph refers to its tensors by address.
    """
    cached_build = lru_cache(maxsize=1024)(build)

    @wraps(build)
    def get_constant(*key: Any) -> Result:
        result = cached_build(*key)
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            _captured_constants.append(result)
        return result

    return get_constant


class CudaGraphStep:
    """Captures a step as a CUDA graph on the first call, and replays it for each batch.

    Args:
        step: maps a batch to its outputs. It must not synchronize the device.
    """

    def __init__(self, step: Callable[[Tensors], Tensors]) -> None:
        self.step = step
        self.graph: torch.cuda.CUDAGraph | None = None

    def _capture_graph(self, batch: Tensors) -> torch.cuda.CUDAGraph:
        self.inputs = {name: value.clone() for name, value in batch.items()}
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(WARM_UP_STEPS):
                self.step(self.inputs)
        with torch.cuda.graph(graph, stream=stream):
            self.outputs = self.step(self.inputs)
        return graph

    def __call__(self, batch: Tensors) -> Tensors:
        """Replay the step on `batch`, whose shapes must not change. The next call overwrites the outputs."""
        with torch.cuda.device(next(iter(batch.values())).device):
            self.graph = self.graph or self._capture_graph(batch)
            for name, value in batch.items():
                self.inputs[name].copy_(value)
            self.graph.replay()
        return self.outputs
