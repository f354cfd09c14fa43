# Fit the uncertainty's error model to simulated pairs, for your own weights or settings.
base_config: inference.yaml  # The pipeline.

# The main settings. `--help` lists all options; set any of them here, or as --name value.
dataset_dir: null
pairs: 80
output_dir: output/abdomen_rcn/calibration
options: {_target_: ctreg.cli.runner.read_options, options_class: ctreg_rcn.options.AbdomenCalibrationOptions}

job:
  _target_: ctreg.workflows.calibration.CalibrationRun
  options: "@options"
  build_registrar: {_target_: ctreg.configs.create_component_factory, component_id: registrar}
  simulate_pair: {_target_: ctreg_rcn.ground_truth.simulate_random_follow_up, _mode_: callable}
  create_phantom: {_target_: ctreg_rcn.ground_truth.create_phantom_scan, _mode_: callable}
calibration: {_target_: ctreg.cli.runner.run_config, job_id: job}

# Empty keys of the base config, which an override with :: needs. `make configs` writes them.
weights: {network_class: {}}
similarity: {}
solver: {}
soft_tissue_correlation: {intensity_transform: {}}
correlation: {intensity_transform: {}}
coarse_solver: {}
fine_solver: {}
inferer: {preprocess: {classifier: {}}, stages: {linear: {}, network: {stage: {}}, coarse: {trial: {}, stage: {}, cost:
  {}}, refine: {masked_scan_stage: {}, solver: {}}, demons: {}}, same_patient_stages: {linear: {}, bones: {}, contrast:
  {}, network: {stage: {}}, coarse: {}, skeleton: {}, change: {masked_stage: {}}, refine: {}, demons: {}, taper: {},
  hold: {}, steer: {contour_stage: {}}}, unfold: {}, uncertainty: {features: {}}}
judge: {inter_patient_check: {}, intra_patient_check: {}}
dataset: {create_phantom: {}}
registrar: {}
