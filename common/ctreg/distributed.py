"""Collective operations for the processes that `torchrun` starts. In a single process, each is the identity."""

import atexit
import os
import sys
from datetime import timedelta

import torch
from torch import Tensor, distributed, nn


def get_world_size() -> int:
    """Return the number of processes."""
    return int(os.environ.get("WORLD_SIZE", 1))


def get_rank() -> int:
    """Return the index of this process."""
    return int(os.environ.get("RANK", 0)) if get_world_size() > 1 else 0


def _destroy_process_group() -> None:
    """Stop the group's threads before interpreter shutdown, which would abort and make torchrun kill the other ranks.

    After an uncaught exception the other ranks should be killed, so this process does not wait for them.
    """
    if distributed.is_initialized() and not hasattr(sys, "last_value"):
        distributed.destroy_process_group()


def initialize_process_group(device: torch.device | None = None) -> None:
    """Join the process group, with a backend for tensors on `device`.

    The timeout is long because one rank may receive all the slow cases.
    """
    if get_world_size() > 1 and not distributed.is_initialized():
        backend = "cpu:gloo,cuda:nccl" if device is not None and device.type == "cuda" else "gloo"
        distributed.init_process_group(backend, timeout=timedelta(days=2))
        atexit.register(_destroy_process_group)


def get_shard[Item](items: list[Item]) -> list[Item]:
    """Return the `items` that are assigned to this rank, round-robin."""
    return items[get_rank() :: get_world_size()]


def all_gather_dict[Item](local_items: dict[str, Item]) -> dict[str, Item]:
    """Merge the dictionaries `local_items` of all ranks."""
    if get_world_size() == 1:
        return local_items
    initialize_process_group()
    gathered: list[dict[str, Item]] = [{}] * get_world_size()
    distributed.all_gather_object(gathered, local_items)
    return {name: item for rank_items in gathered for name, item in rank_items.items()}


def barrier() -> None:
    """Wait until all ranks have called this function."""
    all_gather_dict({})


class _AllReduceSum(torch.autograd.Function):
    """A differentiable sum over all ranks."""

    @staticmethod
    def forward(ctx: object, values: Tensor) -> Tensor:
        values = values.clone()
        distributed.all_reduce(values)
        return values

    @staticmethod
    def backward(ctx: object, *gradients: Tensor) -> Tensor:
        return _AllReduceSum.apply(gradients[0].contiguous())


def all_reduce_sum(values: Tensor) -> Tensor:
    """Sum `values` over all ranks, differentiably. A loss that divides by a sum over the batch needs this."""
    return _AllReduceSum.apply(values) if get_world_size() > 1 and distributed.is_initialized() else values


def all_gather_batch(values: Tensor) -> Tensor:
    """Concatenate the batches `values`, (B, ...), of all ranks, for a loss that is not a mean over samples."""
    if get_world_size() == 1 or not distributed.is_initialized():
        return values
    batches = [values if rank == get_rank() else torch.zeros_like(values) for rank in range(get_world_size())]
    return all_reduce_sum(torch.cat(batches))


class SyncBatchNorm(nn.BatchNorm3d):
    """Batch normalization over the batches of all ranks. Unlike torch's `SyncBatchNorm`, it also runs on a CPU."""

    def forward(self, features: Tensor) -> Tensor:
        """Normalize `features`, (B, C, X, Y, Z)."""
        if not (self.training and get_world_size() > 1):
            return super().forward(features)
        assert self.running_mean is not None and self.running_var is not None and self.momentum is not None
        values, reduced_dims, channel_shape = features.float(), (0, 2, 3, 4), (-1, 1, 1, 1)
        mean = all_reduce_sum(values.mean(reduced_dims)) / get_world_size()
        variance = all_reduce_sum((values - mean.view(channel_shape)).square().mean(reduced_dims)) / get_world_size()
        count = get_world_size() * values[:, 0].numel()
        self.running_mean.lerp_(mean.detach(), self.momentum)
        self.running_var.lerp_(variance.detach() * count / (count - 1), self.momentum)
        gain = self.weight * (variance + self.eps).rsqrt()
        return (values * gain.view(channel_shape) + (self.bias - mean * gain).view(channel_shape)).to(features.dtype)


def convert_to_sync_batch_norm(network: nn.Module) -> None:
    """Convert each `BatchNorm3d` of `network` to `SyncBatchNorm`, in place."""
    for module in network.modules():
        if type(module) is nn.BatchNorm3d:
            module.__class__ = SyncBatchNorm  # The same parameters and buffers, so the same state dict.
