# Fit the uncertainty's error model to simulated pairs, for your own weights or settings.
base_config: inference.yaml  # The pipeline.

# The main settings. `--help` lists all options; set any of them here, or as --name value.
dataset_dir: null
pairs: 200
output_dir: output/cbct_ct_vxmpp/calibration
options: {_target_: ctreg.cli.runner.read_options, options_class: ctreg.workflows.calibration.CalibrationOptions}

job:
  _target_: ctreg.workflows.calibration.CalibrationRun
  options: "@options"
  build_registrar: {_target_: ctreg.configs.create_component_factory, component_id: registrar}
  simulate_pair: {_target_: ctreg_vxmpp.ground_truth.simulate_random_fraction, _mode_: callable}
  create_phantom: {_target_: ctreg_vxmpp.ground_truth.create_phantom_scan, _mode_: callable}
calibration: {_target_: ctreg.cli.runner.run_config, job_id: job}

# Empty keys of the base config, which an override with :: needs. `make configs` writes them.
weights: {network_class: {}}
similarity: {}
solver: {}
stiff_solver: {}
guidance: {contour_stage: {similarity: {}, solver: {}}}
inferer: {preprocess: {}, stages: {linear: {}, scanner: {}, bones: {}, network: {stage: {}}, coarse: {trial: {}, stage:
  {}, cost: {}}, skeleton: {}, change: {masked_stage: {}}, refine: {}, demons: {}, taper: {}, hold: {}, keep_rigid: {}},
  unfold: {}, uncertainty: {}}
judge: {}
dataset: {create_phantom: {}}
registrar: {}
