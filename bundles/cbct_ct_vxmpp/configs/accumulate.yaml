# Add up the doses of several fractions on the planning CT. Give any of these as --name value.
fixed: null  # the planning CT: a DICOM folder
fractions: null  # a CSV list with the columns moving, dose, weight and, if you have them, start
output_dir: output/cbct_ct_vxmpp/accumulation
fixed_dose: null  # the planned RTDOSE: compared with the sum, and used where no fraction has a dose
fixed_structures: null  # an RTSTRUCT, for dose-volume histograms and for the two options below
region: null  # as for inference
exclude: null
fixed_series: null
moving_series: null
start: null  # headers starts each match from the headers
allow_other_patient: false
checkpoint: null  # your own weights
device: auto  # cpu, cuda or cuda:N
linear: true  # false leaves this stage out
network: true
refine: true

# Parts
bundle_root: {_target_: ctreg.bundles.package_root, package: ctreg_vxmpp}
options:
  _target_: ctreg.workflows.options.clean
  paths: {fractions: "@fractions", output_dir: "@output_dir"}
  switches: {}
evaluator:
  _target_: ctreg.workflows.loading.load_evaluator
  bundle_root: "@bundle_root"
  options:
    fixed: "@fixed"
    fixed_dose: "@fixed_dose"
    fixed_structures: "@fixed_structures"
    region: "@region"
    exclude: "@exclude"
    fixed_series: "@fixed_series"
    moving_series: "@moving_series"
    start: "@start"
    allow_other_patient: "@allow_other_patient"
    checkpoint: "@checkpoint"
    device: "@device"
    linear: "@linear"
    network: "@network"
    refine: "@refine"
accumulator:
  _target_: ctreg.workflows.accumulation.Accumulation
  evaluator: "@evaluator"
  fractions: "$@options.fractions"
  output_dir: "$@options.output_dir"

accumulation:
  - _target_: ctreg.workflows.command.begin
  - "$@accumulator.run()"
