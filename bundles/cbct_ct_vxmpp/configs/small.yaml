# The paper's recipe at a size that two cores allow, as an overlay on train.yaml and paper.yaml.
max_epochs: 10
pairs_per_epoch: 160
validation_pairs: 8
batch_size: 2
reuse: 6
learning_rate: 1.0e-3
anneal: true
clip_norm: 2.0
max_motion_mm: 30
settings:
  passes_mm: [6]
  window_hu: [-1000, 2000]
  volume: [56, 44, 32]
  patching: null
