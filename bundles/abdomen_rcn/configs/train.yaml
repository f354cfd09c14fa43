# Train the cascades and the organ segmentation network on scans with label maps.

# The main settings. `--help` lists all options; set any of them here, or as --name value.
dataset_dir: null
output_dir: output/abdomen_rcn/training
max_epochs: $3 if @dataset_dir is None else 40
pairs_per_epoch: $16 if @dataset_dir is None else 400
validation_pairs: $2 if @dataset_dir is None else 8
validation_fraction: 0.1
batch_size: 2
learning_rate: 0.0015
initial_weights: null
device: auto
options: {_target_: ctreg.cli.runner.read_options, options_class: ctreg_rcn.options.AbdomenTrainingOptions}

bundle_root: {_target_: ctreg.bundles.find_package_root, package: ctreg_rcn}
torch_device: {_target_: ctreg.devices.select_device, name: "$@options.device"}
clip_norm: 2.0
finder_patch: "$[96, 64, 64] if @options.finder_only else [128, 96, 96]"
all_organs: {_target_: ctreg_rcn.finetuning.merge_organs, options: "@options"}

# These two are stored in model.json, from which inference takes them.
architecture:
  cascades: "$@options.cascades"
  affine_channels: [16, 32, 48]
  cascade_channels: [32, 32, 32, 48]
  coarse: "$(@options.cascades + 1) // 2"
  evidence: true
  finder: {organs: "$len(@all_organs)", channels: [32, 48, 64, 80, 96, 32]}
settings:
  organs: "@all_organs"
  spacing_mm: 2.5
  window_hu: [-125, 275]
  box: [96, 64, 80]
  match: anatomy
network_def:
  _target_: ctreg.training.networks.create_network
  network_class: {_target_: ctreg_rcn.network.RecursiveCascades, _mode_: callable}
  architecture: "@architecture"
  seed: "$@options.seed"

train:
  dataset:
    _target_: ctreg_rcn.pairs.TrainingPairs
    options: "@options"
    settings: "@settings"
    device: "@torch_device"
    finder_patch: "$@finder_patch if @architecture::finder else None"
  inferer: {_target_: ctreg_rcn.objective.TrainingInferer}
  objective:
    _target_: ctreg_rcn.objective.Objective
    orthogonality_weight: 0.1
    determinant_weight: 0.1
    variation_weight: "$@options.variation_weight"
    jacobian_weight: "$@options.jacobian_weight"
    jacobian_margin: 0.25
    affine_weight: 0.2
    between_weight: 0.1
    local: null
    warp: {_target_: ctreg.losses.warp.create_spatial_transformer, padding: border, uses_cuda_graph: "$@options.uses_cuda_graph"}
  trainer:
    _target_: ctreg.training.trainer.Trainer
    bundle: abdomen_rcn
    network: "@network_def"
    dataset: "@train::dataset"
    inferer: "@train::inferer"
    objective: "@train::objective"
    max_epochs: "$@options.max_epochs"
    clip_norm: "@clip_norm"
    distributed: false

training: {_target_: ctreg.cli.runner.run_config, job_id: "train::trainer"}
