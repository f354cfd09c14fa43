# The paper's recipe, as an overlay: --config_file "['configs/train.yaml', 'configs/paper.yaml']"
max_epochs: 5
pairs_per_epoch: null
validation_pairs: null
batch_size: 2
learning_rate: 1.0e-4
anneal: false
clip_norm: null
cascades: 7
atlas: first
organs: {spleen: 1, right kidney: 2, left kidney: 3, liver: 5}
augment: false
replay: false
variation_weight: 1.0e-5
jacobian_weight: 1.0e-5
train::objective::jacobian_margin: 0
train::objective::affine_weight: 1
train::objective::between_weight: 0
architecture::affine_channels: [16, 32, 64, 128, 256]
architecture::cascade_channels: [16, 32, 64, 128, 256]
architecture::coarse: 0
architecture::evidence: false
settings::box: [128, 128, 128]
settings::match: masked_ct
