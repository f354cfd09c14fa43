"""Read and write a checkpoint: the state dict `model.pt` and its description `model.json`."""

import hashlib
import io
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ctreg.errors import InputError
from ctreg.io.tables import write_json
from ctreg.threads import locked_cached_property

FORMAT_VERSION = 1
REQUIRED_KEYS = ("format_version", "bundle", "architecture", "settings")


def save_tensors(path: Path, content: dict[str, Any]) -> None:
    """Save `content` to `path` like `torch.save`, but raise an `OSError` if the disk is full."""
    buffer = io.BytesIO()
    torch.save(content, buffer)
    path.write_bytes(buffer.getbuffer())


def write_checkpoint(directory: Path, network: nn.Module, description: dict[str, Any]) -> None:
    """Write `model.pt` and `model.json`.

    Args:
        directory: an existing directory.
        network: the network whose state dict is saved.
        description: `bundle`, `architecture` (the network's arguments), `settings` (its preprocessing), and any
            further JSON values.
    """
    state_dict = {name: value.cpu().contiguous() for name, value in network.state_dict().items()}
    save_tensors(directory / "model.pt", state_dict)
    write_json(directory / "model.json", {"format_version": FORMAT_VERSION} | description)


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint on disk, which is read on first use.

    Attributes:
        path: the `.pt` file. Its description is the `.json` file of the same name.
        bundle: the name of the bundle that the checkpoint must belong to.
        network_class: builds the network. The description supplies its arguments, but never the class.
        device: where the weights are loaded to.
    """

    path: str | Path = field(repr=False)
    bundle: str
    network_class: Callable[..., nn.Module]
    device: torch.device | str = field(default="cpu", repr=False)

    @locked_cached_property
    def description(self) -> dict[str, Any]:
        """The validated content of the `.json` file."""
        if not Path(self.path).is_file():
            raise InputError(f"the checkpoint {self.path} is not a file")
        json_path = Path(self.path).with_suffix(".json")
        try:
            description = json.loads(json_path.read_bytes())
            version, bundle, _, _ = (description[key] for key in REQUIRED_KEYS)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"the checkpoint {self.path} needs the {json_path.name} that training wrote beside it"
            ) from error
        if version != FORMAT_VERSION:
            raise InputError(f"{json_path} has format version {version}; upgrade ctreg to read it")
        if bundle != self.bundle:
            raise InputError(f"the checkpoint {self.path} belongs to the bundle {bundle}, not to {self.bundle}")
        return description

    @property
    def architecture(self) -> dict[str, Any]:
        """The keyword arguments of `network_class`."""
        return self.description["architecture"]

    @property
    def settings(self) -> dict[str, Any]:
        """The preprocessing settings that the network was trained with."""
        return self.description["settings"]

    @locked_cached_property
    def network(self) -> Any:
        """The network in evaluation mode, with all weights loaded and finite."""
        architecture = self.architecture
        try:
            weights = torch.load(io.BytesIO(self._file_bytes), map_location=self.device, weights_only=True)
            with torch.random.fork_rng(devices=[]):  # Initialization must not advance the caller's generator.
                network = self.network_class(**architecture)
            network.load_state_dict(weights, strict=True, assign=True)
        except Exception as error:  # torch.load raises many unrelated types for a damaged file.
            raise InputError(
                f"the checkpoint {self.path} is damaged, or is not the network that its .json describes"
            ) from error
        if not torch.stack([value.sum() for value in network.parameters()]).isfinite().all():
            raise InputError(f"the checkpoint {self.path} holds weights that are not finite")
        return network.to(memory_format=torch.channels_last_3d).eval()  # type: ignore[call-overload]

    @locked_cached_property
    def _file_bytes(self) -> bytes:
        """The file's bytes, read once so that `sha256` matches `network` even while training replaces the file."""
        return Path(self.path).read_bytes()

    @locked_cached_property
    def sha256(self) -> str:
        """The hexadecimal SHA-256 of the `.pt` file."""
        return hashlib.sha256(self._file_bytes).hexdigest()
