# Register an abdominal CT (moving) to an atlas, another patient's CT or the same patient's (fixed).

# The main settings. `--help` lists all options; set any of them here, or as --name value.
fixed: null
moving: null
dataset_dir: null
output_dir: output/abdomen_rcn
options: {_target_: ctreg.cli.runner.read_options, options_class: ctreg_rcn.options.AbdomenOptions}

# The pipeline. Every other run that registers loads it from here.
checkpoint: null
device: auto
network: true
refine: true
bundle_root: {_target_: ctreg.bundles.find_package_root, package: ctreg_rcn}
torch_device: {_target_: ctreg.devices.select_device, name: "$@options.device"}
weights:
  _target_: ctreg.io.checkpoint.Checkpoint
  path: "$@options.checkpoint or @bundle_root + '/models/model.pt'"
  bundle: abdomen_rcn
  network_class: {_target_: ctreg_rcn.network.RecursiveCascades, _mode_: callable}
  device: "@torch_device"
network_def: "$@weights.network"

# Each pyramid level is [image spacing in mm, outer iterations]. If set, these replace the levels of both `refine` stages.
fine_levels: null
similarity: {_target_: ctreg.registration.similarity.compute_normal_equations, _mode_: callable}
solver:
  _target_: ctreg.registration.solver.Solver
  bending: 0.002
  charbonnier_scale_per_mm: 1
  diffusion: 0
  damping: 0.005
  bandwidth: 1
  iterations: 6
soft_tissue_correlation:
  _target_: ctreg.registration.stages.refinement.LocalCorrelation
  intensity_transform: {_target_: ctreg.registration.similarity.SoftTissueTransform,
    window_hu: "$@weights.settings['window_hu']", noise_hu: 15}

# Intra-patient registration. docs/performance.md lists the cases on which these were tuned.
wide_window_hu: [-1000, 2000]
correlation:
  _target_: ctreg.registration.stages.refinement.LocalCorrelation
  intensity_transform: {_target_: ctreg.registration.similarity.SoftTissueTransform, window_hu: "@wide_window_hu", noise_hu: 6}
coarse_solver: {_target_: ctreg.registration.solver.Solver, bending: 15, charbonnier_scale_per_mm: 0.05, diffusion: 0.001,
  damping: 0.03, bandwidth: 0.37, iterations: 16}
fine_solver: {_target_: ctreg.registration.solver.Solver, bending: 7, charbonnier_scale_per_mm: 0.05, diffusion: 0.0002,
  damping: 0.03, bandwidth: 0.35, iterations: 16}
background_weights: [1.0e-4, 0]  # The weights of the bone prior in air and in tissue.

inferer:
  _target_: ctreg.registration.pipeline.Pipeline
  device: "@torch_device"
  preprocess:
    _target_: ctreg_rcn.preprocessing.OrganPreprocessor
    weights: "@weights"
    use_labels: "$@options.use_labels"
    same_patient: "$@options.same_patient"
    wide_window_hu: "@wide_window_hu"
    classifier:
      _target_: ctreg_rcn.same_patient.SamePatientClassifier
      stages:
        - {_target_: ctreg.registration.stages.rigid.RigidStage, levels: [[8, 6]]}
        - {_target_: ctreg.registration.stages.refinement.RefinementStage, similarity: "@soft_tissue_correlation", solver: "@coarse_solver",
          levels: [[16, 3], [8, 4]]}
      threshold: 0.24
  # Inter-patient mode. Stages run in order. Their keys name the steps and timings in metrics.json, and have no
  # other effect.
  stages:
    linear: {_target_: ctreg_rcn.stages.MomentAlignmentStage, _disabled_: "$not @options.linear"}
    network:
      _target_: ctreg.registration.stages.conditional.FallbackStage
      _disabled_: "$not @options.network"
      stage: {_target_: ctreg_rcn.stages.CascadeStage, weights: "@weights"}
    coarse:
      _target_: ctreg.registration.stages.conditional.ConditionalStage
      _disabled_: "$not @options.refine"
      trial: {_target_: ctreg.registration.stages.refinement.RefinementStage, similarity: "@similarity", solver: "@solver",
        levels: [[16, 3], [8, 3]]}
      stage: {_target_: ctreg.registration.stages.refinement.RefinementStage, similarity: "@similarity", solver: "@solver",
        levels: [[16, 3], [8, 10], [4, 6]]}
      cost: {_target_: ctreg.registration.stages.conditional.compute_squared_difference, _mode_: callable}
      max_cost_ratio: 1
    refine:
      _target_: ctreg_rcn.refinement.AnatomyRefinementStage
      _disabled_: "$not @options.refine"
      masked_scan_stage: {_target_: ctreg.registration.stages.refinement.RefinementStage, similarity: "@similarity", solver: "@solver",
        levels: "$@fine_levels or [[4, 2], [2, 3]]"}
      similarity: "@similarity"
      solver: {_target_: ctreg.registration.solver.Solver, bending: 0.1, charbonnier_scale_per_mm: 1, diffusion: 0.001,
        damping: 0.005, bandwidth: 1, iterations: 16, volume: 0.1, volume_range: [0.35, 3]}
      levels: "$@fine_levels or [[6, 6], [3, 3]]"
      context_weight: 0.3
      texture: "@soft_tissue_correlation"
      texture_weight: 0.015
      spine_stiffness: 300
      axial_prior_weights: [1.0e-4, 1.0e-5]
    demons: {_target_: ctreg.registration.stages.demons.DemonsStage, _disabled_: "$not @options.demons"}
  same_patient_stages:  # Intra-patient mode.
    linear: {_target_: ctreg.registration.stages.rigid.RigidStage, _disabled_: "$not @options.linear"}
    bones: {_target_: ctreg.registration.stages.skeleton.BoneRigidStage, _disabled_: "$not @options.linear", background_weights: "@background_weights"}
    # An intensity correction: it needs the rigid alignment, and yields no step.
    contrast: {_target_: ctreg.registration.preprocessing.contrast.ContrastCorrection}
    network:  # Refining the images is more accurate, so the cascades run only without the refinement.
      _target_: ctreg.registration.stages.conditional.FallbackStage
      _disabled_: "$@options.refine or not @options.network"
      stage: {_target_: ctreg_rcn.stages.CascadeStage, weights: "@weights"}
    coarse: {_target_: ctreg.registration.stages.refinement.RefinementStage, _disabled_: "$not @options.refine",
      similarity: "@correlation", solver: "@coarse_solver", levels: [[16, 3], [8, 8], [4, 4]]}
    # Outputs the bone mask and the bone prior.
    skeleton: {_target_: ctreg.registration.stages.skeleton.SkeletonStage, _disabled_: "$not @options.refine",
      background_weights: "@background_weights"}
    change:  # Outputs the exclusion mask of suspected anatomical change.
      _target_: ctreg.registration.stages.anatomical_change.AnatomicalChangeStage
      _disabled_: "$not @options.refine"
      masked_stage: {_target_: ctreg.registration.stages.refinement.RefinementStage, similarity: "@correlation", solver: "@coarse_solver",
        levels: [[4, 3]]}
    refine:
      _target_: ctreg.registration.stages.refinement.RefinementStage
      _disabled_: "$not @options.refine"
      similarity: "@correlation"
      solver: "@fine_solver"
      levels: "$@fine_levels or [[3, 4], [2, 3]]"
      is_final: true  # The uncertainty depends on how far this stage moves the field.
    demons: {_target_: ctreg.registration.stages.demons.DemonsStage, _disabled_: "$not @options.demons"}
    # Extrapolation outside the common field of view, then the rigidity constraint on the bones.
    taper: {_target_: ctreg.registration.stages.extrapolation.ExtrapolationStage, fade_mm: 56}
    hold: {_target_: ctreg.registration.stages.rigidity.BoneRigidityStage, _disabled_: "$not @options.refine"}
    steer:
      _target_: ctreg.registration.stages.guidance.GuidanceStage
      _disabled_: "$not @options.refine"
      contour_stage: {_target_: ctreg.registration.stages.refinement.RefinementStage, similarity: "@similarity", solver: "@solver",
        levels: [[4, 3], [2, 3]]}
  unfold: {_target_: ctreg.geometry.fold_correction.FoldCorrection, _disabled_: "$not @options.unfold", min_jacobian: 0.03}
  uncertainty:
    _target_: ctreg.quality.uncertainty.UncertaintyEstimator
    path: "$@bundle_root + '/models/uncertainty.pt'"
    features: {_target_: ctreg.quality.uncertainty_features.UncertaintyFeatures,
      intensity_transform: "$@correlation.intensity_transform"}
# The quality check, which gives the verdict: `two` in the inter-patient mode, `one` in the intra-patient mode.
judge:
  _target_: ctreg_rcn.quality.AbdomenCheck
  weights: "@weights"
  inter_patient_check: {_target_: ctreg_rcn.quality.InterPatientCheck, weights: "@weights", min_overlap: 0.25, min_mean_dice: 0.5, min_organ_dice: 0.85}
  intra_patient_check: {_target_: ctreg.quality.intra_patient.IntraPatientCheck}
dataset:
  _target_: ctreg.api.cases.CaseSource
  options: "@options"
  create_phantom: {_target_: ctreg_rcn.example.phantom_case, _mode_: callable}
  default_mode: inter
registrar:
  _target_: ctreg.api.registrar.Registrar
  cases: "@dataset"
  pipeline: "@inferer"
  quality_check: "@judge"
  weights: "@weights"

# The run
evaluator: {_target_: ctreg.workflows.inference.InferenceRun, registrar: "@registrar"}
inference: {_target_: ctreg.cli.runner.run_config, job_id: evaluator}
