# Build the mean patient of a data set. Give these as --name value.
dataset_dir: null  # the scans, with or without label maps: a folder or a list
output_dir: output/abdomen_rcn/template  # where the results go
checkpoint: null  # your own weights, as training wrote them
device: auto  # cpu, cuda or cuda:N
linear: true  # false leaves out the linear stage
network: true  # false leaves out the network
refine: true  # false leaves out the refinement
use_labels: true  # two label maps steer the registration; false only scores them
rounds: 2  # how often each scan is registered with the template so far
spacing_mm: 2.0  # of the template's voxels

options: {  # `make configs` writes these settings from the class below.
  _target_: ctreg.workflows.command.options, kind: ctreg_rcn.options.Template,
  dataset_dir: "@dataset_dir", output_dir: "@output_dir", checkpoint: "@checkpoint", device: "@device",
  linear: "@linear", network: "@network", refine: "@refine", use_labels: "@use_labels", rounds: "@rounds",
  spacing_mm: "@spacing_mm"}

# Parts, copied from inference.yaml by `make configs`
bundle_root: {_target_: ctreg.bundles.package_root, package: ctreg_rcn}
torch_device: {_target_: ctreg.devices.choose_device, name: "$@options.device"}
weights:
  _target_: ctreg.io.checkpoint.Checkpoint
  path: "$@options.checkpoint or @bundle_root + '/models/model.pt'"
  bundle: abdomen_rcn
  network_class: {_target_: ctreg_rcn.network.RecursiveCascades, _mode_: callable}
  device: "@torch_device"
network_def: "$@weights.network"

# A pyramid's levels are [image spacing in mm, warps]. Given, these replace those of each kind of refinement.
fine_levels: null
similarity: {_target_: ctreg.registration.evidence.linearise, _mode_: callable}
solver:
  _target_: ctreg.registration.solver.Solver
  bending: 0.002
  yield_per_mm: 1
  diffusion: 0
  damping: 0.005
  bandwidth: 1
  iterations: 6
soft_tone: {_target_: ctreg.registration.evidence.SoftTissue, window_hu: "$@weights.settings['window_hu']", noise_hu: 15}
soft_correlation: {_target_: ctreg.registration.refine.LocalCorrelation, tone: "@soft_tone"}

# One patient. docs/performance.md says on which cases these were chosen.
wide_window_hu: [-1000, 2000]
correlation:
  _target_: ctreg.registration.refine.LocalCorrelation
  tone: {_target_: ctreg.registration.evidence.SoftTissue, window_hu: "@wide_window_hu", noise_hu: 6}
coarse_solver: {_target_: ctreg.registration.solver.Solver, bending: 15, yield_per_mm: 0.05, diffusion: 0.001,
  damping: 0.03, bandwidth: 0.37, iterations: 16}
fine_solver: {_target_: ctreg.registration.solver.Solver, bending: 7, yield_per_mm: 0.05, diffusion: 0.0002,
  damping: 0.03, bandwidth: 0.35, iterations: 16}
loosely: [1.0e-4, 0]

inferer:
  _target_: ctreg.registration.pipeline.Pipeline
  device: "@torch_device"
  prepare:
    _target_: ctreg_rcn.prepare.PrepareOrgans
    weights: "@weights"
    use_labels: "$@options.use_labels"
    same_patient: "$@options.same_patient"
    wide_window_hu: "@wide_window_hu"
    likeness:
      _target_: ctreg_rcn.identity.Likeness
      stages:
        - {_target_: ctreg.registration.rigid.RigidStage, levels: [[8, 6]]}
        - {_target_: ctreg.registration.refine.RefineStage, similarity: "@soft_correlation", solver: "@coarse_solver",
          levels: [[16, 3], [8, 4]]}
      same_above: 0.24
  stages:
    linear: {_target_: ctreg_rcn.stages.BoxStage, _disabled_: "$not @options.linear"}
    network:
      _target_: ctreg.registration.guard.UnlessWorse
      _disabled_: "$not @options.network"
      stage: {_target_: ctreg_rcn.stages.CascadeStage, weights: "@weights"}
    coarse:
      _target_: ctreg.registration.guard.IfNeeded
      _disabled_: "$not @options.refine"
      trial: {_target_: ctreg.registration.refine.RefineStage, similarity: "@similarity", solver: "@solver",
        levels: [[16, 3], [8, 3]]}
      stage: {_target_: ctreg.registration.refine.RefineStage, similarity: "@similarity", solver: "@solver",
        levels: [[16, 3], [8, 10], [4, 6]]}
      mismatch: {_target_: ctreg.registration.guard.squared_difference, _mode_: callable}
      worthwhile: 1
    refine:
      _target_: ctreg_rcn.refine.RefineAnatomy
      _disabled_: "$not @options.refine"
      organs_alone: {_target_: ctreg.registration.refine.RefineStage, similarity: "@similarity", solver: "@solver",
        levels: "$@fine_levels or [[4, 2], [2, 3]]"}
      similarity: "@similarity"
      solver: {_target_: ctreg.registration.solver.Solver, bending: 0.1, yield_per_mm: 1, diffusion: 0.001,
        damping: 0.005, bandwidth: 1, iterations: 16, volume: 0.1, volume_range: [0.35, 3]}
      levels: "$@fine_levels or [[6, 6], [3, 3]]"
      frame_weight: 0.3
      texture: "@soft_correlation"
      texture_weight: 0.015
      spine_stiffness: 300
      firmness: [1.0e-4, 1.0e-5]
    demons: {_target_: ctreg.registration.demons.DemonsStage, _disabled_: "$not @options.demons"}
  same_patient_stages:
    linear: {_target_: ctreg.registration.rigid.RigidStage, _disabled_: "$not @options.linear"}
    bones: {_target_: ctreg.registration.skeleton.BonyMatch, _disabled_: "$not @options.linear", loosely: "@loosely"}
    contrast: {_target_: ctreg.registration.contrast.ContrastStage}
    network:  # The images know better, so the cascades only stand in for the refinement.
      _target_: ctreg.registration.guard.UnlessWorse
      _disabled_: "$@options.refine or not @options.network"
      stage: {_target_: ctreg_rcn.stages.CascadeStage, weights: "@weights"}
    coarse: {_target_: ctreg.registration.refine.RefineStage, _disabled_: "$not @options.refine",
      similarity: "@correlation", solver: "@coarse_solver", levels: [[16, 3], [8, 8], [4, 4]]}
    skeleton: {_target_: ctreg.registration.skeleton.SkeletonStage, _disabled_: "$not @options.refine",
      loosely: "@loosely"}
    change:
      _target_: ctreg.registration.change.ChangeStage
      _disabled_: "$not @options.refine"
      retry: {_target_: ctreg.registration.refine.RefineStage, similarity: "@correlation", solver: "@coarse_solver",
        levels: [[4, 3]]}
    refine: {_target_: ctreg.registration.refine.RefineStage, _disabled_: "$not @options.refine",
      similarity: "@correlation", solver: "@fine_solver", levels: "$@fine_levels or [[3, 4], [2, 3]]"}
    demons: {_target_: ctreg.registration.demons.DemonsStage, _disabled_: "$not @options.demons"}
    taper: {_target_: ctreg.registration.taper.TaperStage, fade_mm: 56}
    hold: {_target_: ctreg.registration.hold.HoldBones, _disabled_: "$not @options.refine"}
    steer:
      _target_: ctreg.registration.steering.SteerStage
      _disabled_: "$not @options.refine"
      match: {_target_: ctreg.registration.refine.RefineStage, similarity: "@similarity", solver: "@solver",
        levels: [[4, 3], [2, 3]]}
  unfold: {_target_: ctreg.registration.unfold.Unfold, _disabled_: "$not @options.unfold", min_jacobian: 0.03}
  uncertainty:
    _target_: ctreg.registration.uncertainty.Uncertainty
    path: "$@bundle_root + '/models/uncertainty.pt'"
    cues: {_target_: ctreg.registration.cues.Cues, tone: "$@correlation.tone"}
judge:
  _target_: ctreg_rcn.judge.ByPatients
  weights: "@weights"
  two: {_target_: ctreg_rcn.judge.SameOrgans, weights: "@weights", min_overlap: 0.25, fail_below: 0.5, warn_below: 0.85}
  one: {_target_: ctreg.registration.judge.SamePatient}
dataset:
  _target_: ctreg.registration.cases.Cases
  options: "@options"
  phantom: {_target_: ctreg_rcn.example.phantom_case, _mode_: callable}
  across_patients: true
registrar:
  _target_: ctreg.workflows.registrar.Registrar
  cases: "@dataset"
  pipeline: "@inferer"
  judge: "@judge"
  weights: "@weights"

# Run
job: {_target_: ctreg_rcn.template.Template, registrar: "@registrar", options: "@options"}
template:
  - _target_: ctreg.workflows.command.begin
  - {_target_: ctreg.workflows.command.run, job: "@job"}
