# Test the bundle on known motions of your own CT, or of a phantom, in the manner of AAPM TG-132.
base_config: inference.yaml  # The pipeline.

# The main settings. `--help` lists all options; set any of them here, or as --name value.
fixed: null
output_dir: output/cbct_ct_vxmpp/commissioning
options: {_target_: ctreg.cli.runner.read_options, options_class: ctreg_vxmpp.options.CommissioningOptions}

job:
  _target_: ctreg_vxmpp.commission.CommissioningRun
  registrar: "@registrar"
  options: "@options"
commission: {_target_: ctreg.cli.runner.run_config, job_id: job}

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
