"""The training run, built on MONAI's engine and handlers."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Any

import torch
from ignite.engine import Events
from ignite.metrics import Average
from monai.engines import SupervisedEvaluator
from monai.engines import Trainer as MonaiTrainer
from monai.handlers import LrScheduleHandler, TensorBoardStatsHandler, ValidationHandler
from monai.utils import CommonKeys
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader, DistributedSampler
from torch.utils.tensorboard import SummaryWriter

from ctreg.bundles import is_bundle_weights
from ctreg.cuda_graphs import CudaGraphStep
from ctreg.distributed import (
    all_reduce_sum,
    barrier,
    convert_to_sync_batch_norm,
    get_rank,
    get_world_size,
    initialize_process_group,
)
from ctreg.errors import InputError, wrap_write_errors
from ctreg.io.checkpoint import Checkpoint, write_checkpoint
from ctreg.networks.blocks import ExportableNetwork
from ctreg.progress import RunOutcome, create_progress_bar, logger
from ctreg.storage.digest import describe_component
from ctreg.storage.output_directory import OutputDirectory, lock_output_directory, resolve_input_paths
from ctreg.storage.run_kind import RunKind
from ctreg.training.samples import Sample, TrainingDataset
from ctreg.training.state import OUTPUT_NAMES, TrainingState, compute_run_sha256, read_training_state

Objective = Callable[[Any, Sample], dict[str, Tensor]]
"""Maps (prediction, batch) to named scalars. `loss` is minimized; the lowest validation `score` selects the model."""

VALIDATION_SCORE_KEY = "validation/score"
WARM_UP_RATIO = 0.03
MIN_WARM_UP_STEPS = 10
RUN_INDEPENDENT_OPTIONS = ("output_dir", "cache_dir", "max_epochs", "resume", "replay", "device")
"""A run may be resumed with other values of these options."""


def _prepare_batch(batch: Sample, *_: Any, **__: Any) -> tuple[Sample, Sample]:
    """Return the batch as both input and target. Its samples were generated on the device."""
    return batch, batch


class _LossModule(nn.Module):
    """Maps a batch to its loss terms in one forward call, which is what DistributedDataParallel must wrap."""

    def __init__(self, network: nn.Module, inferer: Any, objective: Objective) -> None:
        super().__init__()
        self.network = network
        self.inferer = inferer
        self.objective = objective

    def forward(self, batch: Sample) -> dict[str, Tensor]:
        return self.objective(self.inferer(batch, self.network), batch)


class Trainer(MonaiTrainer):
    """Trains with Adam, validates after each epoch, and writes the best model, TensorBoard logs and a training state.

    Files are saved through the output directory, because MONAI's `CheckpointSaver` does not write atomically.

    Args:
        bundle: the bundle's name, which model.json records.
        network: the network to train.
        dataset: the training set. It also supplies the options, the device and the validation set.
        inferer: maps (batch, network) to a prediction.
        objective: computes the loss terms and the validation score.
        max_epochs: the total number of epochs, including those of a resumed run.
        clip_norm: the maximum gradient norm; None disables clipping.
        distributed: whether the config is meant for several processes.
        train_handlers: additional MONAI handlers.

    Attributes:
        description: the bundle, architecture and settings, as model.json stores them.
        initial_checkpoint: the checkpoint of `--initial_weights`, if any.
        gradients: computes the gradients of a batch and returns its loss terms, as a CUDA graph where possible.
    """

    def __init__(
        self,
        bundle: str,
        network: ExportableNetwork,
        dataset: TrainingDataset,
        inferer: Any,
        objective: Objective,
        max_epochs: int,
        clip_norm: float | None,
        distributed: bool = False,
        train_handlers: Sequence | None = None,
    ) -> None:
        self.options = dataset.options
        self.dataset = dataset
        self.objective = objective
        self.clip_norm = clip_norm
        self.epoch_count = max_epochs
        self._check_options(distributed)
        initialize_process_group(dataset.device)
        self.description: dict[str, Any] = {
            "bundle": bundle,
            "architecture": network.architecture,
            "settings": dataset.settings,
        }
        self.network = network.to(dataset.device)
        self.validation_dataset = dataset.create_validation_set()
        self.initial_checkpoint = self._load_initial_weights()
        self.optimizer = torch.optim.Adam(network.parameters(), self.options.learning_rate, fused=True)
        self.loss_module: nn.Module = _LossModule(network.train(), inferer, objective)
        self.compute_gradients = (
            CudaGraphStep(self._compute_gradients) if self.options.uses_cuda_graph else self._compute_gradients
        )
        if get_world_size() > 1:
            convert_to_sync_batch_norm(network)
            # A static graph may leave a part of the network unused.
            self.loss_module = DistributedDataParallel(self.loss_module, broadcast_buffers=False, static_graph=True)
        shard = DistributedSampler[int](dataset, get_world_size(), get_rank(), shuffle=False, drop_last=True)
        loader = DataLoader(dataset, min(self.options.batch_size, len(shard)), sampler=shard, drop_last=True)
        self.step_count = len(loader) * max_epochs
        super().__init__(dataset.device, max_epochs, loader, decollate=False, handlers=train_handlers)
        self.validator = self._create_validator(inferer)
        self.best_score = math.inf
        self.epoch_loss_terms: list[dict[str, Tensor]] = []
        for engine in (self, self.validator):
            engine.logger.disabled = True  # It would print every InputError a second time, with a traceback.

    def _check_options(self, distributed: bool) -> None:
        if min(self.epoch_count, self.options.batch_size, self.options.learning_rate) <= 0:
            raise InputError("--max_epochs, --batch_size and --learning_rate must be above zero")
        if get_world_size() > 1 and not distributed:
            raise InputError("under torchrun, add configs/multi_gpu_train.yaml to --config_file")
        if is_bundle_weights(self.options.output_dir):
            raise InputError(f"--output_dir {self.options.output_dir} holds a bundle's shipped weights; choose another")
        if len(self.dataset) < get_world_size():
            raise InputError(f"--pairs_per_epoch must be at least {get_world_size()}, the number of processes")

    def _create_validator(self, inferer: Any) -> SupervisedEvaluator:
        def compute_score(output: dict) -> Tensor:
            return self.objective(output[CommonKeys.PRED], output[CommonKeys.LABEL])["score"].cpu()

        loader = DataLoader(self.validation_dataset, batch_size=1)
        validator = SupervisedEvaluator(
            self.dataset.device, loader, self.network, inferer=inferer, prepare_batch=_prepare_batch, decollate=False
        )
        Average(compute_score).attach(validator, VALIDATION_SCORE_KEY)
        return validator

    def _load_initial_weights(self) -> Checkpoint | None:
        if self.options.initial_weights is None:
            return None
        checkpoint = Checkpoint(self.options.initial_weights, self.description["bundle"], type(self.network))
        self.network.initialize_from(checkpoint.network)
        return checkpoint

    @cached_property
    def run_settings(self) -> dict[str, Any]:
        """Everything that the weights depend on besides `description`. Files are represented by their hashes."""
        return self.options.to_json_values(excluded_names=RUN_INDEPENDENT_OPTIONS) | {
            "reuse": self.options.reuse or 1,  # The default depends on the device, which may change on resuming.
            "dataset_dir": self.dataset.compute_content_digest(),
            "initial_weights": self.initial_checkpoint and self.initial_checkpoint.sha256,
            "samples": describe_component(self.dataset),
            "objective": describe_component(self.objective),
            "clip_norm": self.clip_norm,
        }

    def _compute_gradients(self, batch: Sample) -> dict[str, Tensor]:
        self.optimizer.zero_grad()
        terms = self.loss_module(batch)
        terms["loss"].backward()
        if self.clip_norm is not None:
            nn.utils.clip_grad_norm_(self.network.parameters(), self.clip_norm)
        return {name: value.detach() for name, value in terms.items()}

    def _iteration(self, engine: Any, batchdata: Sample) -> dict[str, Tensor]:
        """Run one optimizer step. MONAI's engine prescribes the name and the signature."""
        terms = {name: value.clone() for name, value in self.compute_gradients(batchdata).items()}
        self.epoch_loss_terms.append(terms)
        self.optimizer.step()
        return terms

    def _start_epoch(self) -> None:
        self.dataset.epoch = self.state.epoch - 1
        self.epoch_loss_terms = []

    def _average_loss_terms(self) -> None:
        for name in self.epoch_loss_terms[0]:
            local_mean = torch.stack([terms[name] for terms in self.epoch_loss_terms]).mean()
            self.state.metrics[f"train/{name}"] = all_reduce_sum(local_mean).item() / get_world_size()

    def _create_scheduler(self) -> LambdaLR:
        """Create a constant schedule or, with `--anneal`, a linear warm-up followed by a linear decay to zero."""
        completed_steps = self.state.iteration
        warm_up_steps = max(WARM_UP_RATIO * self.step_count, MIN_WARM_UP_STEPS)

        def compute_factor(index: int) -> float:
            step = completed_steps + index + 0.5
            return min(step / warm_up_steps, 1 - step / self.step_count) if self.options.anneal else 1

        self.optimizer.param_groups[0]["initial_lr"] = self.options.learning_rate
        return LambdaLR(self.optimizer, compute_factor)

    def _compute_validation_score(self) -> float:
        self.validator.run()
        return float(self.validator.state.metrics[VALIDATION_SCORE_KEY])

    def _save_state(self, directory: OutputDirectory | None, score: float) -> None:
        """Write the training state and, if `score` is the best so far, the model, in one atomic replacement."""
        is_best = score < self.best_score
        self.best_score = min(score, self.best_score)
        if directory is None:
            return
        state = TrainingState(
            description=self.description,
            epoch=self.state.epoch,
            best_score=self.best_score,
            network=self.network.state_dict(),
            optimizer=self.optimizer.state_dict(),
            run=self.run_settings,
        )
        with directory.stage_replacement(keep_other_files=True) as staging_directory:
            state.save(staging_directory)
            if is_best:
                run_sha256 = compute_run_sha256(self.run_settings)
                provenance = {"epoch": state.epoch, "validation_score": score, "run_sha256": run_sha256}
                write_checkpoint(staging_directory, self.network, self.description | provenance)

    def _finish_epoch(self, directory: OutputDirectory | None) -> None:
        epoch = self.state.epoch
        loss = self.state.metrics["train/loss"]
        score = self.validator.state.metrics[VALIDATION_SCORE_KEY]
        if not math.isfinite(loss + score):
            raise InputError(
                f"the loss is not finite in epoch {epoch}; the last good checkpoint is kept. Lower --learning_rate"
            )
        self._save_state(directory, float(score))
        if directory:
            scores = f"validation score {score:.4f} (best {self.best_score:.4f})"
            logger.info(f"epoch {epoch}/{self.epoch_count}: loss {loss:.4f}, {scores}")

    def _restore_state(self) -> TrainingState | None:
        """Load the output directory's state into the network, optimizer and engine. Return None for a new run."""
        state = read_training_state(self.options.output_dir, self.run_settings) if self.options.resume else None
        if state is not None:
            state.check_resumable(self.description, self.run_settings, self.epoch_count, self.options.output_dir)
            self.network.load_state_dict(state.network)
            if state.optimizer is not None:
                self.optimizer.load_state_dict(state.optimizer)
            self.best_score = state.best_score
            self.state.epoch = state.epoch
            self.state.iteration = state.epoch * self.step_count // self.epoch_count
        return state

    def _open_best_checkpoint(self) -> Checkpoint:
        return Checkpoint(self.options.output_dir / "model.pt", self.description["bundle"], type(self.network))

    def _initialize_best_score(self, directory: OutputDirectory | None, resumed_state: TrainingState | None) -> None:
        """Validate the initial weights, or a best model whose data are unknown, so that no worse epoch replaces it."""
        if resumed_state is None and self.initial_checkpoint is not None:
            self._save_state(directory, self._compute_validation_score())
        elif resumed_state is not None and resumed_state.run is None:
            self.network.load_state_dict(self._open_best_checkpoint().network.state_dict())
            self.best_score = self._compute_validation_score()
            self.network.load_state_dict(resumed_state.network)

    def _attach_handlers(self, directory: OutputDirectory | None, stack: ExitStack) -> None:
        progress_bar = stack.enter_context(create_progress_bar(None, "step", self.step_count, self.state.iteration))
        self.add_event_handler(Events.EPOCH_STARTED, self._start_epoch)
        self.add_event_handler(Events.ITERATION_COMPLETED, lambda: progress_bar.update())
        scheduler = self._create_scheduler()
        LrScheduleHandler(scheduler, print_lr=False, epoch_level=False).attach(self)  # type: ignore[arg-type]
        self.add_event_handler(Events.EPOCH_COMPLETED, self._average_loss_terms)
        ValidationHandler(1, self.validator).attach(self)
        self.add_event_handler(Events.EPOCH_COMPLETED, lambda: self._finish_epoch(directory))
        if directory:
            with wrap_write_errors(directory.path):
                writer = SummaryWriter(str(directory.path / "logs"), purge_step=self.state.epoch + 1)
                stack.enter_context(writer)
            for engine in (self, self.validator):
                TensorBoardStatsHandler(writer, iteration_log=False).attach(engine)

    def _run_epochs(
        self, directory: OutputDirectory | None, resumed_state: TrainingState | None, stack: ExitStack
    ) -> None:
        for dataset in (self.dataset, self.validation_dataset):
            dataset.preprocess()
        if self.state.device.type == "cuda":
            stack.enter_context(torch.cuda.device(self.state.device))
            # All batches have one shape, so cuDNN benchmarks its algorithms only once.
            stack.enter_context(torch.backends.cudnn.flags(enabled=True, benchmark=True))
        self._initialize_best_score(directory, resumed_state)
        self._attach_handlers(directory, stack)
        super().run()

    def run(self) -> RunOutcome:  # type: ignore[override]
        """Train or resume until `max_epochs`, and return the summary. Only the process of rank 0 writes files."""
        inputs = resolve_input_paths([self.options.initial_weights] if self.options.initial_weights else [])
        with ExitStack() as stack:
            directory = None
            if get_rank() == 0:
                lock = lock_output_directory(self.options.output_dir, RunKind.TRAINING, OUTPUT_NAMES, inputs)
                directory = stack.enter_context(lock)
            barrier()  # Rank 0 recovers the directory before any process reads it.
            resumed_state = self._restore_state()
            was_finished = self.state.epoch >= self.epoch_count
            if not was_finished:
                if directory:
                    directory.check_replaceable()
                self._run_epochs(directory, resumed_state, stack)
            return RunOutcome(self._describe_run(resumed_state, was_finished) if directory else ())

    def _describe_run(self, resumed_state: TrainingState | None, was_finished: bool) -> list[str]:
        ending = " earlier; nothing was left to do." if was_finished else "."
        lines = [f"Trained for {self.state.epoch} epochs{ending}"]
        if resumed_state is not None and resumed_state.run is None:
            lines.append("The earlier run did not record its data, so it could not be compared with this one's.")
        if (self.options.output_dir / "model.pt").exists():  # A handler may have ended the first epoch early.
            checkpoint = self._open_best_checkpoint()
            if checkpoint.description["epoch"] == 0:
                lines.append("No epoch beat the initial weights, so model.pt holds those.")
            lines.append(f"Best validation score {self.best_score:.4f}: {checkpoint.path}")
        return lines
