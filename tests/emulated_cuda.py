"""CUDA's placement rules on CPU tensors, so that whole runs can be checked for device mismatches without a GPU."""

import threading
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

CPU = torch.device("cpu")
CUDA = torch.device("cuda", 0)
DEVICE_ATTRIBUTES = ("device", "is_cuda", "is_cpu")
MIXED_DEVICE_FUNCTIONS = ("copy_", "__set__", "_has_compatible_shallow_copy_type", "expand_as", "view_as")
"""The functions that accept tensors on different devices."""


def is_on_cuda(tensor: Tensor) -> bool:
    """Return whether `tensor` is flagged as a CUDA tensor. The flag is on the storage, so views inherit it."""
    return getattr(tensor.untyped_storage(), "emulates_cuda", False)


def move_tensor(tensor: Tensor, to_cuda: bool) -> Tensor:
    """Return `tensor` if its flag equals `to_cuda`, and otherwise a copy with that flag."""
    if is_on_cuda(tensor) != to_cuda:
        tensor = tensor.clone()
        tensor.untyped_storage().emulates_cuda = to_cuda
    return tensor


def collect_tensors(values: Iterable[object]) -> list[Tensor]:
    """Collect the tensors in `values` and in its nested lists and tuples, several times faster than `tree_leaves`."""
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, (tuple, list)):
            tensors += collect_tensors(value)
    return tensors


def emulate_transfer(function_name: str, tensor: Tensor, *args: object, **kwargs: object) -> Tensor:
    """Emulate `tensor.to(*args, **kwargs)` or `tensor.cpu()`, whichever `function_name` names."""
    if function_name == "cpu":
        return move_tensor(tensor, to_cuda=False)
    device, dtype, _, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    if args and isinstance(args[0], Tensor):
        to_cuda = is_on_cuda(args[0])
    else:
        to_cuda = is_on_cuda(tensor) if device is None else device.type == "cuda"
    return move_tensor(tensor.to(dtype or tensor.dtype, memory_format=memory_format), to_cuda)


def is_rejected_by_cuda(function_name: str, tensors: list[Tensor]) -> bool:
    """Return whether CUDA rejects a call on `tensors`, of which at least one is a CUDA tensor."""
    if function_name in ("numpy", "__array__"):
        return True
    if function_name in ("__getitem__", "__setitem__") and is_on_cuda(tensors[0]):
        return False  # A CUDA tensor accepts CPU indices, but not the reverse.
    return any(not is_on_cuda(tensor) and tensor.ndim > 0 for tensor in tensors)


class EmulatedCuda(TorchFunctionMode):
    """Compute on the CPU, and add to `mismatches` each call that CUDA would reject for its tensors' devices."""

    def __init__(self, mismatches: set[str]) -> None:
        super().__init__()
        self.mismatches = mismatches

    def record_mismatch(self, function_name: str) -> None:
        """Record `function_name` with its three innermost callers outside the installed libraries."""
        frames = [frame for frame in traceback.extract_stack()[:-2] if "site-packages" not in frame.filename]
        callers = [f"{frame.filename}:{frame.lineno}" for frame in reversed(frames[-3:])]
        self.mismatches.add(" <- ".join([function_name, *callers]))

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = function.__name__
        if name == "__get__" and (attribute := function.__self__.__name__) in DEVICE_ATTRIBUTES:
            device = CUDA if is_on_cuda(args[0]) else CPU
            return device if attribute == "device" else attribute == f"is_{device.type}"
        if name in ("to", "cpu"):
            return emulate_transfer(name, *args, **kwargs)
        if kwargs.get("device") is not None:
            is_cuda_call = torch.device(kwargs["device"]).type == "cuda"
            kwargs = kwargs | {"device": CPU}
        elif name in MIXED_DEVICE_FUNCTIONS:
            return function(*args, **kwargs)
        else:
            tensors = collect_tensors((*args, *kwargs.values()))
            is_cuda_call = any(map(is_on_cuda, tensors))
            if is_cuda_call and is_rejected_by_cuda(name, tensors):
                self.record_mismatch(name)
        result = function(*args, **kwargs)
        if is_cuda_call and name != "tolist":
            for tensor in collect_tensors((result,)):
                tensor.untyped_storage().emulates_cuda = True
        return result


@contextmanager
def emulate_cuda() -> Iterator[set[str]]:
    """Accept `device="cuda"` in all threads, and yield the set of the mismatches recorded so far."""
    mismatches: set[str] = set()
    run_thread = threading.Thread.run
    load = torch.load

    def run_in_mode(thread: threading.Thread) -> None:
        with EmulatedCuda(mismatches):
            run_thread(thread)

    def load_to_device(file, map_location="cpu", **options):
        return tree_map_only(Tensor, lambda tensor: tensor.to(map_location), load(file, CPU, **options))

    with (
        patch.multiple(torch.cuda, device_count=lambda: 1, synchronize=lambda _: None),
        patch.object(torch.cuda, "is_bf16_supported", lambda **_: False),
        patch.object(torch, "load", load_to_device),
        patch.object(threading.Thread, "run", run_in_mode),
        EmulatedCuda(mismatches),
    ):
        yield mismatches
