# Train VoxelMorph++ on planning CTs, from which it simulates CBCTs, or on pairs.

# The main settings. `--help` lists all options; set any of them here, or as --name value.
dataset_dir: null
output_dir: output/cbct_ct_vxmpp/training
max_epochs: $4 if @dataset_dir is None else 40
pairs_per_epoch: $24 if @dataset_dir is None else 400
validation_pairs: $4 if @dataset_dir is None else 24
validation_fraction: 0.2
batch_size: 2
learning_rate: 0.001
initial_weights: null
device: auto
options: {_target_: ctreg.cli.runner.read_options, options_class: ctreg_vxmpp.options.ThoraxTrainingOptions}

bundle_root: {_target_: ctreg.bundles.find_package_root, package: ctreg_vxmpp}
torch_device: {_target_: ctreg.devices.select_device, name: "$@options.device"}
clip_norm: 2.0

# These two are stored in model.json, from which inference takes them.
architecture:
  channels: [32, 32, 48, 64, 64]
  nested: "$@options.nested"
  evidence: true
settings:
  passes_mm: [12, 8, 8, 4, 4]
  window_hu: [-1000, 2000]
  volume: [96, 72, 60]
  patching: null
network_def:
  _target_: ctreg.training.networks.create_network
  network_class: {_target_: ctreg_vxmpp.network.VoxelMorph, _mode_: callable}
  architecture: "@architecture"
  seed: "$@options.seed"

train:
  dataset:
    _target_: ctreg_vxmpp.pairs.TrainingPairs
    options: "@options"
    settings: "@settings"
    device: "@torch_device"
  inferer: {_target_: ctreg_vxmpp.passes.PassesInferer, passes_mm: "@settings::passes_mm"}
  objective:
    _target_: ctreg_vxmpp.objective.Objective
    spacing_mm: "$min(@settings::passes_mm)"
    diffusion_weight: "$@options.diffusion_weight"
    known_field_weight: "$@options.known_field_weight"
    similarity: {_target_: ctreg.losses.similarity.MaskedLocalCorrelationLoss, kernel_size: 9}
    warp: {_target_: ctreg.losses.warp.create_spatial_transformer, padding: zeros, uses_cuda_graph: "$@options.uses_cuda_graph"}
  trainer:
    _target_: ctreg.training.trainer.Trainer
    bundle: cbct_ct_vxmpp
    network: "@network_def"
    dataset: "@train::dataset"
    inferer: "@train::inferer"
    objective: "@train::objective"
    max_epochs: "$@options.max_epochs"
    clip_norm: "@clip_norm"
    distributed: false

training: {_target_: ctreg.cli.runner.run_config, job_id: "train::trainer"}
