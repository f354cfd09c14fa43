# The paper's recipe at a size that two cores allow, as an overlay on train.yaml and paper.yaml.
max_epochs: 10
pairs_per_epoch: 160
validation_pairs: 8
reuse: 3
learning_rate: 5.0e-4
anneal: true
clip_norm: 2.0
augment: true
architecture::affine_channels: [16, 32, 64, 128]
architecture::cascade_channels: [16, 32, 64, 128]
architecture::finder: null
settings::box: [48, 48, 48]
