"""Create the network that training starts from."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from ctreg.networks.blocks import ExportableNetwork


def create_network(
    network_class: Callable[..., ExportableNetwork], architecture: Mapping[str, Any], seed: int, **overrides: Any
) -> ExportableNetwork:
    """Create an untrained network in evaluation mode, without advancing the global random generator.

    Args:
        network_class: builds the network.
        architecture: the keyword arguments of `network_class`.
        seed: determines the initial weights.
        **overrides: arguments that replace those in `architecture`.
    """
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        network = network_class(**{**architecture, **overrides})
    return network.to(memory_format=torch.channels_last_3d).eval()  # type: ignore[call-overload]


def find_differing_keys(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    """Return the keys that `first` and `second` both have, with different values."""
    return [key for key in first if key in second and first[key] != second[key]]
