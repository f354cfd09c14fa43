# Score this bundle on a data set, or on phantoms, by the papers' metrics.
base_config: inference.yaml  # The pipeline.

# The main settings. `--help` lists all options; set any of them here, or as --name value.
dataset_dir: null
output_dir: output/cbct_ct_vxmpp/evaluation
options: {_target_: ctreg.cli.runner.read_options, options_class: ctreg_vxmpp.options.ThoraxEvaluationOptions}

job:
  _target_: ctreg.workflows.evaluation.EvaluationRun
  options: "@options"
  cases: "@dataset"
  pipeline: "@inferer"
  weights: "@weights"
  automatic_mask_names: [lungs]
evaluation: {_target_: ctreg.cli.runner.run_config, job_id: job}

# Placeholders for the base config's entries, which an override with :: needs. `make configs` writes them.
weights: {_base_: weights, network_class: {_base_: 'weights::network_class'}}
fine_levels: {_base_: fine_levels, '0': {_base_: 'fine_levels::0'}, '1': {_base_: 'fine_levels::1'}}
similarity: {_base_: similarity}
detail_similarity: {_base_: detail_similarity}
solver: {_base_: solver}
stiff_solver: {_base_: stiff_solver}
stiff_lung_solver: {_base_: stiff_lung_solver}
body_solver: {_base_: body_solver, volume_range: {_base_: 'body_solver::volume_range'}}
guidance: {_base_: guidance, contour_stage: {_base_: 'guidance::contour_stage', similarity: {_base_: 'guidance::contour_stage::similarity'}, solver: {_base_: 'guidance::contour_stage::solver'}, levels: {_base_: 'guidance::contour_stage::levels', '0': {_base_: 'guidance::contour_stage::levels::0'}, '1': {_base_: 'guidance::contour_stage::levels::1'}, '2': {_base_: 'guidance::contour_stage::levels::2'}}}}
inferer: {_base_: inferer, preprocess: {_base_: 'inferer::preprocess'}, stages: {_base_: 'inferer::stages', linear: {_base_: 'inferer::stages::linear'}, scanner: {_base_: 'inferer::stages::scanner'}, bones: {_base_: 'inferer::stages::bones'}, network: {_base_: 'inferer::stages::network', stage: {_base_: 'inferer::stages::network::stage'}}, coarse: {_base_: 'inferer::stages::coarse', trial: {_base_: 'inferer::stages::coarse::trial', levels: {_base_: 'inferer::stages::coarse::trial::levels', '0': {_base_: 'inferer::stages::coarse::trial::levels::0'}, '1': {_base_: 'inferer::stages::coarse::trial::levels::1'}}}, stage: {_base_: 'inferer::stages::coarse::stage', levels: {_base_: 'inferer::stages::coarse::stage::levels', '0': {_base_: 'inferer::stages::coarse::stage::levels::0'}, '1': {_base_: 'inferer::stages::coarse::stage::levels::1'}}}, cost: {_base_: 'inferer::stages::coarse::cost'}}, breath: {_base_: 'inferer::stages::breath', lung_stages: {_base_: 'inferer::stages::breath::lung_stages', '0': {_base_: 'inferer::stages::breath::lung_stages::0', levels: {_base_: 'inferer::stages::breath::lung_stages::0::levels', '0': {_base_: 'inferer::stages::breath::lung_stages::0::levels::0'}, '1': {_base_: 'inferer::stages::breath::lung_stages::0::levels::1'}, '2': {_base_: 'inferer::stages::breath::lung_stages::0::levels::2'}}}, '1': {_base_: 'inferer::stages::breath::lung_stages::1'}, '2': {_base_: 'inferer::stages::breath::lung_stages::2', levels: {_base_: 'inferer::stages::breath::lung_stages::2::levels', '0': {_base_: 'inferer::stages::breath::lung_stages::2::levels::0'}}}, '3': {_base_: 'inferer::stages::breath::lung_stages::3', levels: {_base_: 'inferer::stages::breath::lung_stages::3::levels', '0': {_base_: 'inferer::stages::breath::lung_stages::3::levels::0'}, '1': {_base_: 'inferer::stages::breath::lung_stages::3::levels::1'}}}}, body_stages: {_base_: 'inferer::stages::breath::body_stages', '0': {_base_: 'inferer::stages::breath::body_stages::0', levels: {_base_: 'inferer::stages::breath::body_stages::0::levels', '0': {_base_: 'inferer::stages::breath::body_stages::0::levels::0'}, '1': {_base_: 'inferer::stages::breath::body_stages::0::levels::1'}}}}}, skeleton: {_base_: 'inferer::stages::skeleton'}, change: {_base_: 'inferer::stages::change', masked_stage: {_base_: 'inferer::stages::change::masked_stage', similarity: {_base_: 'inferer::stages::change::masked_stage::similarity'}, levels: {_base_: 'inferer::stages::change::masked_stage::levels', '0': {_base_: 'inferer::stages::change::masked_stage::levels::0'}, '1': {_base_: 'inferer::stages::change::masked_stage::levels::1'}}}}, refine: {_base_: 'inferer::stages::refine'}, lungs: {_base_: 'inferer::stages::lungs', stage: {_base_: 'inferer::stages::lungs::stage', levels: {_base_: 'inferer::stages::lungs::stage::levels', '0': {_base_: 'inferer::stages::lungs::stage::levels::0'}}}}, demons: {_base_: 'inferer::stages::demons'}, taper: {_base_: 'inferer::stages::taper'}, hold: {_base_: 'inferer::stages::hold'}, keep_rigid: {_base_: 'inferer::stages::keep_rigid'}}, unfold: {_base_: 'inferer::unfold'}, uncertainty: {_base_: 'inferer::uncertainty'}}
judge: {_base_: judge}
dataset: {_base_: dataset, create_phantom: {_base_: 'dataset::create_phantom'}}
registrar: {_base_: registrar}
