"""Training through the shipped configs, with small networks and volumes."""

import json
import shutil

import pytest
import torch
from ignite.engine import Events
from monai.bundle import ConfigWorkflow
from monai.losses import DiceCELoss, LocalNormalizedCrossCorrelationLoss
from monai.networks.blocks import Warp

import ctreg_rcn.example
from ctreg.devices import Stopwatch
from ctreg.errors import InputError, find_input_error
from ctreg.evaluation.comparison import read_loss_curves
from ctreg.io.cases import write_case
from ctreg.io.images import write_image
from ctreg.metrics.landmarks import compute_landmark_error
from ctreg.training.options import TrainingOptions
from helpers import (
    ABDOMEN,
    CPU,
    RELEASED,
    ROOT,
    THORAX,
    build_bundle_component,
    build_registrar,
    for_each_bundle,
    get_config_path,
    get_mean_landmark_error,
    have_equal_weights,
    run_with_torchrun,
    scale_case,
)

SMALL_MODELS = {
    THORAX: {"settings::passes_mm": [12, 8], "settings::volume": [40, 32, 28], "architecture::channels": [16, 16, 16]},
    ABDOMEN: {
        "settings::box": [40, 32, 32],
        "settings::spacing_mm": 6,
        "finder_patch": [64, 32, 32],
        "cascades": 2,
        "architecture::finder::channels": [4] * 6,
    },
}
TINY_MODELS = {
    THORAX: {"settings::passes_mm": [12], "settings::volume": [32, 24, 24], "architecture::channels": [2, 2]},
    ABDOMEN: SMALL_MODELS[ABDOMEN]
    | {
        "settings::box": [24, 16, 16],
        "architecture::affine_channels": [4, 4, 4],
        "architecture::cascade_channels": [4, 4, 4, 4],
    },
}
ONE_STEP = {"max_epochs": 1, "pairs_per_epoch": 2, "validation_pairs": 1}


def build_trainer(bundle, output_directory, configs="train", **settings):
    """Build a trainer that by default runs one step of a tiny model."""
    settings = {"output_dir": output_directory} | TINY_MODELS[bundle] | ONE_STEP | settings
    return build_bundle_component(bundle, configs, "train::trainer", **settings)


@pytest.fixture(scope="module")
def small_abdomen():
    return scale_case(ctreg_rcn.example.phantom_case(spacing_mm=5), 0.6)


@pytest.fixture(scope="module")
def datasets(half_scale_phantom, small_abdomen, tmp_path_factory):
    """The options that select a small data set, by bundle. All tests share its cache, so it is preprocessed once.

    The thorax data set has real pairs, because simulating a CBCT takes much longer than a training step.
    """
    root = tmp_path_factory.mktemp("datasets")
    for name in "ab":
        write_case(root / THORAX / name, half_scale_phantom)
    volumes = {}
    for name, scan in (("a", small_abdomen.fixed), ("b", small_abdomen.moving), ("c", small_abdomen.moving)):
        volumes |= {f"{ABDOMEN}/images/{name}": scan.image, f"{ABDOMEN}/labels/{name}": scan.labels}
    for name, volume in volumes.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        write_image(root / f"{name}.nii.gz", volume)
    return {bundle: {"dataset_dir": root / bundle, "cache_dir": root / "cache"} for bundle in (THORAX, ABDOMEN)}


@pytest.mark.slow
def test_a_short_run_improves_the_alignment_of_an_unseen_thorax(coarse_phantom, tmp_path):
    schedule = {"max_epochs": 3, "pairs_per_epoch": 40, "reuse": 10, "learning_rate": 3e-3, "max_motion_mm": 25}
    build_trainer(THORAX, tmp_path, **SMALL_MODELS[THORAX] | schedule).run()
    result = build_registrar(THORAX, checkpoint=tmp_path / "model.pt", refine=False).register(coarse_phantom)
    assert get_mean_landmark_error(result) < 0.8 * get_mean_landmark_error(result, "linear")


@pytest.mark.slow
def test_the_refinement_completes_the_alignment_after_a_barely_trained_network(thorax):
    registrar = build_registrar(THORAX, checkpoint=RELEASED / "training" / "model.pt")
    _, _, forward = registrar.pipeline.estimate_forward_field(thorax, Stopwatch(CPU))
    assert compute_landmark_error(thorax.fixed.points, thorax.moving.points, forward).mean < 1


@pytest.mark.slow
def test_a_short_run_improves_the_organ_overlap_of_unseen_abdomens(small_abdomen, tmp_path):
    settings = SMALL_MODELS[ABDOMEN] | {"architecture::finder": None}
    settings |= {"max_epochs": 2, "pairs_per_epoch": 60, "validation_pairs": 1, "reuse": 4}
    del settings["architecture::finder::channels"]
    build_bundle_component(ABDOMEN, "train", "train::trainer", output_dir=tmp_path, **settings).run()
    metrics = build_registrar(ABDOMEN, checkpoint=tmp_path / "model.pt", refine=False).register(small_abdomen).metrics
    assert metrics["after"]["dice"]["mean"] > metrics["linear"]["dice"]["mean"] + 0.03


@for_each_bundle
def test_a_resumed_run_equals_an_uninterrupted_run(bundle, datasets, tmp_path):
    settings = datasets[bundle] | {"max_epochs": 2, "pairs_per_epoch": 4, "reuse": 2}
    uninterrupted = build_trainer(bundle, tmp_path / "a", **settings)
    uninterrupted.run()
    interrupted = build_trainer(bundle, tmp_path / "b", **settings)
    interrupted.add_event_handler(Events.ITERATION_COMPLETED(once=3), interrupted.terminate)
    interrupted.run()
    assert not have_equal_weights(uninterrupted.network, interrupted.network)
    resumed = build_trainer(bundle, tmp_path / "b", **settings)
    resumed.run()
    assert have_equal_weights(uninterrupted.network, resumed.network)
    assert len(read_loss_curves(tmp_path / "a")["validation/score"]) == 2
    with pytest.raises(InputError, match=r"other settings \(window_hu"):
        build_trainer(bundle, tmp_path / "a", **settings | {"settings::window_hu": [-100, 200]}).run()


def test_samples_are_reused_by_default_only_with_cuda_graphs(tmp_path, monkeypatch):
    def count_distinct_samples(**settings):
        dataset = build_bundle_component(THORAX, "train", "train::dataset", output_dir=tmp_path, **settings)
        dataset.generate_sample = lambda index, rng: index
        assert dataset.create_validation_set().reuse == 1
        return len({dataset.get_sample(position) for position in range(60)})

    cpu_run_settings = build_trainer(THORAX, tmp_path).run_settings
    assert count_distinct_samples() == 60
    monkeypatch.setattr(TrainingOptions, "uses_cuda_graph", True)
    assert count_distinct_samples() == 20
    assert count_distinct_samples(reuse=1) == 60
    assert count_distinct_samples(reuse=2) == 30
    assert count_distinct_samples(pairs_per_epoch=None) == 60
    assert build_trainer(THORAX, tmp_path).run_settings == cpu_run_settings and cpu_run_settings["reuse"] == 1


def test_a_non_finite_loss_stops_the_run_and_keeps_the_best_model(datasets, tmp_path):
    trainer = build_trainer(THORAX, tmp_path, **datasets[THORAX], max_epochs=2)
    trainer.add_event_handler(Events.EPOCH_STARTED(once=2), lambda: trainer.network.head.bias.data.fill_(torch.nan))
    with pytest.raises(InputError, match="not finite in epoch 2"):
        trainer.run()
    assert all(value.isfinite().all() for value in torch.load(tmp_path / "model.pt").values())


@for_each_bundle
def test_the_directory_of_the_shipped_weights_is_rejected_as_output(bundle):
    with pytest.raises((InputError, RuntimeError)) as raised:
        build_trainer(bundle, ROOT / "bundles" / bundle / "models")
    assert "shipped weights" in str(find_input_error(raised.value))


@for_each_bundle
def test_training_and_validation_patients_are_disjoint(bundle):
    training_set = build_bundle_component(bundle, "train", "train::dataset")
    training_patients, validation_patients = (
        set(dataset.patients if bundle == THORAX else dataset.sources)
        for dataset in (training_set, training_set.create_validation_set())
    )
    assert training_patients and validation_patients and training_patients.isdisjoint(validation_patients)


@pytest.mark.slow
def test_the_thorax_paper_config_trains_on_patches_of_real_pairs_and_cts(half_scale_phantom, tmp_path):
    for name in ("a", "b"):
        write_case(tmp_path / "data" / name, half_scale_phantom)
    write_image(tmp_path / "data" / "c.nii.gz", half_scale_phantom.fixed.image)
    patching = {"size": [16, 16, 12], "step": [8, 4, 12], "middle": [6, 8, 0]}
    settings = {"settings::passes_mm": [8], "settings::volume": [24, 20, 12], "settings::patching": patching}
    settings |= {"dataset_dir": tmp_path / "data", "pairs_per_epoch": None, "max_epochs": 2}
    trainer = build_trainer(THORAX, tmp_path, "train paper", **settings)
    trainer.run()
    assert trainer.state.iteration == 2 * 2 * 4  # Epochs, patients, patches.
    result = build_registrar(THORAX, checkpoint=tmp_path / "model.pt").register(half_scale_phantom)
    assert result.metrics["settings"]["patching"] == patching
    assert get_mean_landmark_error(result) < 0.5 * get_mean_landmark_error(result, "linear")


def test_the_abdomen_paper_config_trains_against_an_atlas(datasets, small_abdomen, tmp_path):
    trainer = build_trainer(ABDOMEN, tmp_path, "train paper", **datasets[ABDOMEN])
    trainer.run()
    assert trainer.dataset.fixed_source.name == "a"
    assert trainer.dataset[0]["fixed"].shape[0] == 2  # The masked CT and its field of view.
    assert json.loads((tmp_path / "model.json").read_text())["settings"]["match"] == "masked_ct"
    metrics = build_registrar(ABDOMEN, checkpoint=tmp_path / "model.pt").register(small_abdomen).metrics
    assert metrics["after"]["dice"]["mean"] > metrics["linear"]["dice"]["mean"]


@pytest.mark.parametrize("baseline", ["vtn", "voxelmorph2"])
def test_an_abdomen_baseline_trains_and_registers(datasets, small_abdomen, tmp_path, baseline):
    settings = {"output_dir": tmp_path, "settings::box": [32, 32, 32], "settings::spacing_mm": 6}
    configs = f"train paper small {baseline}"
    build_bundle_component(ABDOMEN, configs, "train::trainer", **settings | datasets[ABDOMEN] | ONE_STEP).run()
    registrar = build_registrar(ABDOMEN, checkpoint=tmp_path / "model.pt", refine=False)
    _, steps, _ = registrar.pipeline.estimate_forward_field(small_abdomen, Stopwatch(CPU))
    assert len(registrar.weights.network.cascades) == 1 and steps[-2].field.deformation.any()
    with pytest.raises(InputError, match="no organ (finder|segmentation)"):
        build_registrar(ABDOMEN, checkpoint=tmp_path / "model.pt", use_labels=False).pipeline(small_abdomen)


@pytest.mark.slow
@for_each_bundle
def test_two_processes_equal_one_process_with_twice_the_batch_size(bundle, datasets, tmp_path, monkeypatch):
    settings = TINY_MODELS[bundle] | datasets[bundle] | ONE_STEP | {"pairs_per_epoch": 4, "anneal": False}
    monkeypatch.setattr("ctreg.devices.has_bfloat16", lambda device: False)
    build_trainer(bundle, tmp_path / "single", **settings, batch_size=4).run()
    configs = repr([get_config_path(bundle, name) for name in ("train", "multi_gpu_train")])
    options = settings | {"batch_size": 2, "output_dir": tmp_path / "parallel"}
    process = run_with_torchrun("training", configs, *(f"--{name}={value}" for name, value in options.items()))
    assert process.stdout.count("Trained for") == 1 and len(list((tmp_path / "parallel" / "logs").iterdir())) == 1
    single, parallel = (torch.load(tmp_path / name / "training_state.pt") for name in ("single", "parallel"))
    # After one step, Adam's first moment is proportional to the gradient. The weights would show only its signs.
    expected, actual = (
        torch.cat([moments["exp_avg"].flatten() for moments in state["optimizer"]["state"].values()])
        for state in (single, parallel)
    )
    assert (actual - expected).norm() < 2e-3 * expected.norm()
    for name in single["network"]:
        if "running" in name:  # The statistics of batch normalization.
            assert torch.allclose(single["network"][name], parallel["network"][name], atol=1e-4)


def test_the_split_keeps_a_patients_fractions_together(tmp_path):
    rows = [f"{patient},ct_{index}.nii,cbct_{index}.nii" for index, patient in enumerate("aabbcc")]
    (tmp_path / "list.csv").write_text("\n".join(["patient,ct,cbct", *rows]))
    trainer = build_trainer(THORAX, tmp_path, dataset_dir=tmp_path / "list.csv")
    training_patients, validation_patients = (
        [entry.patient for entry in dataset.patients] for dataset in (trainer.dataset, trainer.validation_dataset)
    )
    assert (len(training_patients), len(validation_patients)) == (4, 2)
    assert set(training_patients).isdisjoint(validation_patients)


def test_a_pair_is_preprocessed_only_once(datasets, tmp_path, monkeypatch):
    expected = build_trainer(THORAX, tmp_path, **datasets[THORAX]).dataset[0]
    monkeypatch.setattr("ctreg_vxmpp.pairs.read_voxels", None)
    actual = build_trainer(THORAX, tmp_path, **datasets[THORAX]).dataset[0]
    assert torch.equal(actual["moving"], expected["moving"])


class TestFinishedRun:
    @pytest.fixture(scope="class")
    @classmethod
    def finished_directory(cls, datasets, tmp_path_factory):
        directory = tmp_path_factory.mktemp("finished_run")
        build_trainer(THORAX, directory, **datasets[THORAX]).run()
        return directory

    @pytest.fixture
    def build_next_trainer(self, finished_directory, datasets, tmp_path):
        """A function that builds a trainer with changed settings for a copy of the finished run in `tmp_path`."""
        shutil.copytree(finished_directory, tmp_path, dirs_exist_ok=True)
        return lambda **changes: build_trainer(THORAX, tmp_path, **datasets[THORAX] | changes)

    @pytest.mark.parametrize(
        ("name", "value"),
        [
            ("dataset_dir", None),
            ("initial_weights", RELEASED / "training" / "model.pt"),
            ("seed", 1),
            ("diffusion_weight", 0),
            ("learning_rate", 0.1),
        ],
    )
    def test_other_settings_are_rejected(self, build_next_trainer, finished_directory, tmp_path, name, value):
        with pytest.raises(InputError, match=f"other settings \\({name}.*--resume False"):
            build_next_trainer(**{name: value}).run()
        assert (tmp_path / "model.pt").read_bytes() == (finished_directory / "model.pt").read_bytes()

    def test_the_data_set_is_identified_by_content(self, build_next_trainer, datasets, tmp_path):
        weights = (tmp_path / "model.pt").read_bytes()
        dataset_copy = shutil.copytree(datasets[THORAX]["dataset_dir"], tmp_path / "data")
        assert "nothing was left to do" in build_next_trainer(dataset_dir=dataset_copy).run().lines[0]
        shutil.copyfile(dataset_copy / "a" / "fixed.nii.gz", dataset_copy / "b" / "moving.nii.gz")
        with pytest.raises(InputError, match=r"other settings \(dataset_dir.*--resume False"):
            build_next_trainer(dataset_dir=dataset_copy).run()
        assert (tmp_path / "model.pt").read_bytes() == weights

    def test_further_epochs_may_have_another_learning_rate(self, build_next_trainer):
        assert build_next_trainer(max_epochs=2, learning_rate=1e-4).run().lines[0].endswith("2 epochs.")

    def test_it_is_replaced_without_resume(self, build_next_trainer, finished_directory, tmp_path):
        build_next_trainer(seed=1, resume=False).run()
        assert (tmp_path / "model.pt").read_bytes() != (finished_directory / "model.pt").read_bytes()

    def test_it_resumes_from_its_best_model_without_its_state(self, build_next_trainer, tmp_path):
        (tmp_path / "training_state.pt").unlink()
        with pytest.raises(InputError, match="is from another run"):
            build_next_trainer(seed=1).run()
        resumed = build_next_trainer(max_epochs=2)
        resumed.run()
        assert resumed.state.epoch == 2 and (tmp_path / "training_state.pt").exists()
        assert {int(state["step"]) for state in resumed.optimizer.state.values()} == {1}

    def test_its_state_is_rejected_without_its_best_model(self, build_next_trainer, tmp_path):
        (tmp_path / "model.pt").unlink()
        with pytest.raises(InputError, match="has lost the model.pt"):
            build_next_trainer().run()


def test_a_worse_epoch_never_replaces_the_initial_weights(datasets, tmp_path):
    shipped_path = ROOT / "bundles" / THORAX / "models" / "model.pt"
    settings = datasets[THORAX] | ONE_STEP | {"settings::volume": [32, 24, 24], "settings::passes_mm": [12]}
    settings |= {"initial_weights": shipped_path, "learning_rate": 0.02, "anneal": False}
    outcome = build_bundle_component(THORAX, "train", "train::trainer", output_dir=tmp_path, **settings).run()
    saved_weights, initial_weights = torch.load(tmp_path / "model.pt"), torch.load(shipped_path)
    assert all(torch.equal(saved_weights[name], initial_weights[name]) for name in initial_weights)
    assert json.loads((tmp_path / "model.json").read_text())["epoch"] == 0
    assert "No epoch beat the initial weights" in outcome.lines[1]


@pytest.mark.parametrize(
    ("bundle", "configs", "monai_classes"),
    [
        (THORAX, "train", [Warp]),
        (ABDOMEN, "train", [Warp, DiceCELoss]),
        (THORAX, "train paper small", [Warp, LocalNormalizedCrossCorrelationLoss]),
    ],
)
def test_a_training_step_calls_monai_components(bundle, configs, monai_classes, datasets, tmp_path, monkeypatch):
    called_classes = set()

    def record_calls(monai_class):
        forward = monai_class.forward
        monkeypatch.setattr(monai_class, "forward", lambda *args: called_classes.add(monai_class) or forward(*args))

    for monai_class in monai_classes:
        record_calls(monai_class)
    trainer = build_trainer(bundle, tmp_path, configs, **datasets[bundle])
    trainer.compute_gradients({name: value[None] for name, value in trainer.dataset[0].items()})
    assert called_classes == set(monai_classes)


@for_each_bundle
def test_network_def_is_the_network_that_is_trained(bundle, tmp_path):
    overrides = {THORAX: {"nested": False}, ABDOMEN: {"cascades": 1}}[bundle]
    settings = TINY_MODELS[bundle] | ONE_STEP | {f"network_def::{name}": value for name, value in overrides.items()}
    config_path = get_config_path(bundle, "train")
    workflow = ConfigWorkflow(config_path, logging_file=False, output_dir=str(tmp_path), **settings)
    workflow.initialize()
    assert workflow.network_def is workflow.trainer.network
    assert workflow.trainer.description["architecture"].items() >= overrides.items()
