"""The training state from which a run resumes, and the check that a command continues the same run."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ctreg.errors import InputError, wrap_read_errors
from ctreg.io.checkpoint import save_tensors
from ctreg.storage.digest import compute_digest
from ctreg.training.networks import find_differing_keys

STATE_FILE_NAME = "training_state.pt"
OUTPUT_NAMES = ("model.pt", "model.json", STATE_FILE_NAME)
ADJUSTABLE_OPTIONS = ("learning_rate", "batch_size")
"""While epochs remain, these may change, to recover from a non-finite loss or a lack of memory."""

RESUME_HINT = "choose another --output_dir, or replace that run with --resume False"


def compute_run_sha256(run_settings: Mapping[str, Any]) -> str:
    """Hash `run_settings` for model.json, which is distributed and must not name the training data."""
    return compute_digest({}, run_settings)


@dataclass(frozen=True)
class TrainingState:
    """A run after its last completed epoch. The attribute names are the keys of training_state.pt.

    Attributes:
        description: the bundle, the architecture and the settings, as in model.json.
        epoch: the number of completed epochs.
        best_score: the lowest validation score so far.
        network: the network's state dict.
        optimizer: the optimizer's state dict; None if the run resumes from its best model.
        run: all other settings that the weights depend on; None for release 0.2.0, which did not record them.
    """

    description: dict[str, Any]
    epoch: int
    best_score: float
    network: dict[str, Any]
    optimizer: dict[str, Any] | None = None
    run: dict[str, Any] | None = None

    def save(self, directory: Path) -> None:
        """Write training_state.pt to `directory`."""
        save_tensors(directory / STATE_FILE_NAME, vars(self))

    def check_resumable(
        self, description: Mapping[str, Any], run_settings: Mapping[str, Any], max_epochs: int, directory: Path
    ) -> None:
        """Raise an `InputError` if a new command has other data or settings than this state.

        Args:
            description: the new command's bundle, architecture and settings.
            run_settings: its other settings.
            max_epochs: its number of epochs.
            directory: the output directory, for the message.
        """
        adjustable_names = ADJUSTABLE_OPTIONS if max_epochs > self.epoch else ()
        changed_names = [
            *find_differing_keys(description, {"bundle": self.description["bundle"]}),
            *find_differing_keys(description["architecture"], self.description["architecture"]),
            *find_differing_keys(description["settings"], self.description["settings"]),
            *(name for name in find_differing_keys(run_settings, self.run or {}) if name not in adjustable_names),
        ]
        if changed_names:
            raise InputError(f"{directory} holds a run with other settings ({', '.join(changed_names)}); {RESUME_HINT}")


def _read_state_from_model(path: Path, run_settings: Mapping[str, Any]) -> TrainingState:
    """Create a state from the best model `path`, if it was trained in its directory with `run_settings`."""
    description = json.loads(path.with_suffix(".json").read_bytes())
    weights = torch.load(path, weights_only=True)
    expected_sha256 = compute_run_sha256(run_settings)
    if description.get("run_sha256", expected_sha256) != expected_sha256 or not (path.parent / "logs").is_dir():
        raise InputError(f"is from another run, and has no {STATE_FILE_NAME} to resume from")
    run = dict(run_settings) if "run_sha256" in description else None
    return TrainingState(description, description["epoch"], description["validation_score"], weights, run=run)


def read_training_state(directory: Path, run_settings: Mapping[str, Any]) -> TrainingState | None:
    """Read the state to resume from. If only the best model is left, resume from that with a new optimizer.

    Args:
        directory: the run's output directory.
        run_settings: the settings of the new command, which a model without a state must have been trained with.

    Returns:
        The state, or None if the directory has neither a state nor a model.
    """
    state_path, model_path = directory / STATE_FILE_NAME, directory / "model.pt"
    try:
        if state_path.exists():
            with wrap_read_errors(state_path):
                if not model_path.exists():
                    raise InputError("has lost the model.pt beside it, which was the run's best")
                return TrainingState(**torch.load(state_path, map_location="cpu", weights_only=True))
        if model_path.exists():
            with wrap_read_errors(model_path):
                return _read_state_from_model(model_path, run_settings)
    except InputError as error:
        raise InputError(f"{error}; {RESUME_HINT}") from None
    return None
