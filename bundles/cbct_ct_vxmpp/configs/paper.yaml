# The paper's recipe, as an overlay: --config_file "['configs/train.yaml', 'configs/paper.yaml']"
max_epochs: 60
pairs_per_epoch: null
validation_pairs: null
batch_size: 1
learning_rate: 1.0e-4
anneal: false
clip_norm: null
diffusion_weight: 1.5
known_field_weight: 0
augment: false
replay: false
train::objective::similarity: {_target_: ctreg.losses.similarity.MonaiLocalCorrelationLoss, kernel_size: 9}
architecture::channels: [16, 32, 32, 32, 32]
architecture::evidence: false
settings:
  passes_mm: [1]
  window_hu: [-1000, 2000]
  volume: [416, 320, 160]
  patching: {size: [160, 128, 160], step: [64, 64, 160], middle: [64, 48, 0]}
