# Register a cone-beam CT (moving) to its planning CT (fixed).

# The main settings. `--help` lists all options; set any of them here, or as --name value.
fixed: null
moving: null
dataset_dir: null
output_dir: output/cbct_ct_vxmpp
options: {_target_: ctreg.cli.runner.read_options, options_class: ctreg.api.options.RegistrationOptions}

# The pipeline. Every other run that registers loads it from here.
checkpoint: null
device: auto
network: true
refine: true
bundle_root: {_target_: ctreg.bundles.find_package_root, package: ctreg_vxmpp}
torch_device: {_target_: ctreg.devices.select_device, name: "$@options.device"}
weights:
  _target_: ctreg.io.checkpoint.Checkpoint
  path: "$@options.checkpoint or @bundle_root + '/models/model.pt'"
  bundle: cbct_ct_vxmpp
  network_class: {_target_: ctreg_vxmpp.network.VoxelMorph, _mode_: callable}
  device: "@torch_device"
network_def: "$@weights.network"

# Each pyramid level is [image spacing in mm, outer iterations]. These are the final refinement's.
# A stage with tolerance_voxels ends a level early once it has converged.
fine_levels: [[3, 4], [2, 3]]
similarity: {_target_: ctreg.registration.stages.refinement.LocalCorrelation}
detail_similarity: {_target_: ctreg.registration.detail_correlation.DetailCorrelation, window_hu: "$@weights.settings['window_hu']"}
solver:
  _target_: ctreg.registration.solver.Solver
  # The class documents these weights; docs/performance.md lists the cases on which they were tuned.
  bending: 22
  charbonnier_scale_per_mm: 0.005
  diffusion: 0.001
  damping: 0.03
  bandwidth: 0.37
  iterations: 7
# Coarse images constrain the field weakly, above all at the edge of the field of view.
stiff_solver: {_target_: ctreg.registration.solver.Solver, bending: 200, charbonnier_scale_per_mm: 0.005, diffusion: 0.05,
  damping: 0.03, bandwidth: 0.37, iterations: 7}
# In a deep breath, the lungs expand freely, and the tissue around them keeps its volume.
stiff_lung_solver: {_target_: ctreg.registration.solver.Solver, bending: 200, charbonnier_scale_per_mm: 0.005, diffusion: 0.001,
  damping: 0.03, bandwidth: 0.37, iterations: 7}
body_solver: {_target_: ctreg.registration.solver.Solver, bending: 22, charbonnier_scale_per_mm: 0.005, diffusion: 0.001,
  damping: 0.03, bandwidth: 0.37, iterations: 7, volume: 0.1, volume_range: [0.6, 2.5]}
# Landmark- and contour-guided correction, for --steer.
guidance:
  _target_: ctreg.registration.stages.guidance.GuidanceStage
  contour_stage:
    _target_: ctreg.registration.stages.refinement.RefinementStage
    similarity: {_target_: ctreg.registration.similarity.compute_normal_equations, _mode_: callable}
    solver: {_target_: ctreg.registration.solver.Solver, bending: 0.1, charbonnier_scale_per_mm: 1, diffusion: 0.002,
      damping: 0.01, bandwidth: 1, iterations: 8}
    levels: [[8, 4], [4, 6], [2, 4]]

inferer:
  _target_: ctreg.registration.pipeline.Pipeline
  device: "@torch_device"
  preprocess: {_target_: ctreg_vxmpp.preprocessing.ScanPreprocessor, weights: "@weights"}
  # These run in order. Their keys name the steps and timings in metrics.json, and have no other effect.
  stages:
    linear: {_target_: ctreg.registration.stages.rigid.RigidStage, _disabled_: "$not @options.linear"}
    # An intensity correction: it needs the rigid alignment, and yields no step.
    scanner: {_target_: ctreg.registration.preprocessing.shading.ShadingCorrection}
    bones: {_target_: ctreg.registration.stages.skeleton.BoneRigidStage, _disabled_: "$not @options.linear"}
    network:
      _target_: ctreg.registration.stages.conditional.FallbackStage
      _disabled_: "$not @options.network"
      stage: {_target_: ctreg_vxmpp.passes.NetworkStage, weights: "@weights"}
      texture_check_ratio: 0.7
    coarse:  # Runs only if the network left a large residual motion.
      _target_: ctreg.registration.stages.conditional.ConditionalStage
      _disabled_: "$not @options.refine"
      trial: {_target_: ctreg.registration.stages.refinement.RefinementStage, similarity: "@similarity", solver: "@stiff_solver",
        levels: [[16, 3], [8, 4]], prior_scale_mm: 8}
      stage: {_target_: ctreg.registration.stages.refinement.RefinementStage, similarity: "@similarity", solver: "@stiff_solver",
        levels: [[8, 2], [4, 5]], prior_scale_mm: 8}
      cost: {_target_: ctreg.registration.stages.conditional.compute_decorrelation, _mode_: callable}
      max_cost_ratio: 0.96
      checks_texture: true
    breath:  # Runs only on a deep breath whose lungs are not yet matched.
      _target_: ctreg.registration.stages.lungs.DeepBreathStage
      _disabled_: "$not @options.refine"
      min_motion_mm: 8
      lung_stages:
        - {_target_: ctreg.registration.stages.refinement.RefinementStage, similarity: "@similarity", solver: "@stiff_lung_solver",
          levels: [[8, 6], [6, 8], [4, 8]], tolerance_voxels: 0.06}
        - {_target_: ctreg.registration.stages.search.DisplacementSearchStage, spacing_mm: 3, radius_mm: 18}
        - {_target_: ctreg.registration.stages.refinement.RefinementStage, similarity: "@similarity", solver: "@stiff_lung_solver",
          levels: [[4, 3]]}
        - {_target_: ctreg.registration.stages.refinement.RefinementStage, similarity: "@similarity", solver: "@solver",
          levels: [[4, 6], [3, 8]], tolerance_voxels: 0.06}
      body_stages:
        - {_target_: ctreg.registration.stages.refinement.RefinementStage, similarity: "@similarity", solver: "@body_solver",
          levels: [[6, 8], [4, 6]], tolerance_voxels: 0.1}
    # Outputs the bone mask and the bone prior.
    skeleton: {_target_: ctreg.registration.stages.skeleton.SkeletonStage, _disabled_: "$not @options.refine"}
    change:  # Outputs the exclusion mask of suspected anatomical change.
      _target_: ctreg.registration.stages.anatomical_change.AnatomicalChangeStage
      _disabled_: "$not @options.refine"
      masked_stage:  # Only detail counts here, since the outline of a consolidation would attract the field.
        _target_: ctreg.registration.stages.refinement.RefinementStage
        similarity: {_target_: ctreg.registration.detail_correlation.DetailCorrelation, gain: 0.67}
        solver: "@solver"
        levels: [[4, 5], [3, 3]]
        prior_scale_mm: 8
      exclusion_margin_mm: 4
    steer: "@guidance"
    refine:
      _target_: ctreg.registration.stages.refinement.RefinementStage
      _disabled_: "$not @options.refine"
      similarity: "@similarity"
      detail_similarity: "@detail_similarity"
      solver: "@solver"
      levels: "@fine_levels"
      tolerance_voxels: 0.1
      prior_scale_mm: 8
      initial_field_weight: 0.5
      is_final: true  # The uncertainty depends on how far this stage moves the field.
    lungs:  # Runs only after `breath`.
      _target_: ctreg.registration.stages.lungs.LungDetailStage
      _disabled_: "$not @options.refine"
      stage: {_target_: ctreg.registration.stages.refinement.RefinementStage, similarity: "@similarity", solver: "@solver",
        levels: [[1.25, 4]], initial_field_weight: 0.3, tolerance_voxels: 0.1}
    demons: {_target_: ctreg.registration.stages.demons.DemonsStage, _disabled_: "$not @options.demons"}
    # Extrapolation outside the common field of view, then the rigidity constraint on the bones.
    taper: {_target_: ctreg.registration.stages.extrapolation.ExtrapolationStage, fade_mm: 56}
    hold: {_target_: ctreg.registration.stages.rigidity.BoneRigidityStage, _disabled_: "$not @options.refine"}
    steer_again: "@guidance"
    keep_rigid: {_target_: ctreg.registration.stages.rigidity.StructureRigidityStage}
  unfold: {_target_: ctreg.geometry.fold_correction.FoldCorrection, _disabled_: "$not @options.unfold", min_jacobian: 0.15}
  uncertainty:
    _target_: ctreg.quality.uncertainty.UncertaintyEstimator
    path: "$@bundle_root + '/models/uncertainty.pt'"
# The quality check, which gives the verdict.
judge: {_target_: ctreg.quality.intra_patient.IntraPatientCheck}
dataset:
  _target_: ctreg.api.cases.CaseSource
  options: "@options"
  create_phantom: {_target_: ctreg_vxmpp.example.phantom_case, _mode_: callable}
registrar:
  _target_: ctreg.api.registrar.Registrar
  cases: "@dataset"
  pipeline: "@inferer"
  quality_check: "@judge"
  weights: "@weights"

# The run
evaluator: {_target_: ctreg.workflows.inference.InferenceRun, registrar: "@registrar"}
inference: {_target_: ctreg.cli.runner.run_config, job_id: evaluator}
