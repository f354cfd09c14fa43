# Follow a course from a planning system's export, and report the fractions that need attention.
base_config: inference.yaml  # The pipeline.

# The main settings. `--help` lists all options; set any of them here, or as --name value.
export_dir: null
goals: null
output_dir: output/cbct_ct_vxmpp/course
options: {_target_: ctreg.cli.runner.read_options, options_class: ctreg.workflows.course.CourseOptions}

job:
  _target_: ctreg.workflows.course.CourseRun
  registrar: "@registrar"
  options: "@options"
  write_phantom: {_target_: ctreg_vxmpp.simulated_course.write_phantom_course, _mode_: callable}
course: {_target_: ctreg.cli.runner.run_config, job_id: job, long_run: true}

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
