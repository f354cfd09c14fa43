# Segment a scan (moving) by fusing the labels of several atlases.
base_config: inference.yaml  # The pipeline.

# The main settings. `--help` lists all options; set any of them here, or as --name value.
moving: null
atlases: null
output_dir: output/abdomen_rcn/segmentation
options: {_target_: ctreg.cli.runner.read_options, options_class: ctreg_rcn.options.SegmentationOptions}

job:
  _target_: ctreg_rcn.segmentation.SegmentationRun
  registrar: "@registrar"
  options: "@options"
segmentation: {_target_: ctreg.cli.runner.run_config, job_id: job}

# Placeholders for the base config's entries, which an override with :: needs. `make configs` writes them.
weights: {_base_: weights, network_class: {_base_: 'weights::network_class'}}
similarity: {_base_: similarity}
solver: {_base_: solver}
soft_tissue_correlation: {_base_: soft_tissue_correlation, intensity_transform: {_base_: 'soft_tissue_correlation::intensity_transform'}}
wide_window_hu: {_base_: wide_window_hu}
correlation: {_base_: correlation, intensity_transform: {_base_: 'correlation::intensity_transform'}}
coarse_solver: {_base_: coarse_solver}
fine_solver: {_base_: fine_solver}
background_weights: {_base_: background_weights}
inferer: {_base_: inferer, preprocess: {_base_: 'inferer::preprocess', classifier: {_base_: 'inferer::preprocess::classifier', stages: {_base_: 'inferer::preprocess::classifier::stages', '0': {_base_: 'inferer::preprocess::classifier::stages::0', levels: {_base_: 'inferer::preprocess::classifier::stages::0::levels', '0': {_base_: 'inferer::preprocess::classifier::stages::0::levels::0'}}}, '1': {_base_: 'inferer::preprocess::classifier::stages::1', levels: {_base_: 'inferer::preprocess::classifier::stages::1::levels', '0': {_base_: 'inferer::preprocess::classifier::stages::1::levels::0'}, '1': {_base_: 'inferer::preprocess::classifier::stages::1::levels::1'}}}}}}, stages: {_base_: 'inferer::stages', linear: {_base_: 'inferer::stages::linear'}, network: {_base_: 'inferer::stages::network', stage: {_base_: 'inferer::stages::network::stage'}}, coarse: {_base_: 'inferer::stages::coarse', trial: {_base_: 'inferer::stages::coarse::trial', levels: {_base_: 'inferer::stages::coarse::trial::levels', '0': {_base_: 'inferer::stages::coarse::trial::levels::0'}, '1': {_base_: 'inferer::stages::coarse::trial::levels::1'}}}, stage: {_base_: 'inferer::stages::coarse::stage', levels: {_base_: 'inferer::stages::coarse::stage::levels', '0': {_base_: 'inferer::stages::coarse::stage::levels::0'}, '1': {_base_: 'inferer::stages::coarse::stage::levels::1'}, '2': {_base_: 'inferer::stages::coarse::stage::levels::2'}}}, cost: {_base_: 'inferer::stages::coarse::cost'}}, refine: {_base_: 'inferer::stages::refine', masked_scan_stage: {_base_: 'inferer::stages::refine::masked_scan_stage'}, solver: {_base_: 'inferer::stages::refine::solver', volume_range: {_base_: 'inferer::stages::refine::solver::volume_range'}}, axial_prior_weights: {_base_: 'inferer::stages::refine::axial_prior_weights'}}, demons: {_base_: 'inferer::stages::demons'}}, same_patient_stages: {_base_: 'inferer::same_patient_stages', linear: {_base_: 'inferer::same_patient_stages::linear'}, bones: {_base_: 'inferer::same_patient_stages::bones'}, contrast: {_base_: 'inferer::same_patient_stages::contrast'}, network: {_base_: 'inferer::same_patient_stages::network', stage: {_base_: 'inferer::same_patient_stages::network::stage'}}, coarse: {_base_: 'inferer::same_patient_stages::coarse', levels: {_base_: 'inferer::same_patient_stages::coarse::levels', '0': {_base_: 'inferer::same_patient_stages::coarse::levels::0'}, '1': {_base_: 'inferer::same_patient_stages::coarse::levels::1'}, '2': {_base_: 'inferer::same_patient_stages::coarse::levels::2'}}}, skeleton: {_base_: 'inferer::same_patient_stages::skeleton'}, change: {_base_: 'inferer::same_patient_stages::change', masked_stage: {_base_: 'inferer::same_patient_stages::change::masked_stage', levels: {_base_: 'inferer::same_patient_stages::change::masked_stage::levels', '0': {_base_: 'inferer::same_patient_stages::change::masked_stage::levels::0'}}}}, refine: {_base_: 'inferer::same_patient_stages::refine'}, demons: {_base_: 'inferer::same_patient_stages::demons'}, taper: {_base_: 'inferer::same_patient_stages::taper'}, hold: {_base_: 'inferer::same_patient_stages::hold'}, steer: {_base_: 'inferer::same_patient_stages::steer', contour_stage: {_base_: 'inferer::same_patient_stages::steer::contour_stage', levels: {_base_: 'inferer::same_patient_stages::steer::contour_stage::levels', '0': {_base_: 'inferer::same_patient_stages::steer::contour_stage::levels::0'}, '1': {_base_: 'inferer::same_patient_stages::steer::contour_stage::levels::1'}}}}}, unfold: {_base_: 'inferer::unfold'}, uncertainty: {_base_: 'inferer::uncertainty', features: {_base_: 'inferer::uncertainty::features'}}}
judge: {_base_: judge, inter_patient_check: {_base_: 'judge::inter_patient_check'}, intra_patient_check: {_base_: 'judge::intra_patient_check'}}
dataset: {_base_: dataset, create_phantom: {_base_: 'dataset::create_phantom'}}
registrar: {_base_: registrar}
