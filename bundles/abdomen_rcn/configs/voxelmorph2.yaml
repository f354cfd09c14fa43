# VoxelMorph-2 with its own losses, as an overlay on train.yaml and paper.yaml.
cascades: 1
replay: false
variation_weight: 0.5  # The thorax paper's lambda of 1.5, for a term three times as large.
jacobian_weight: 0
architecture::voxelmorph: true
architecture::cascade_channels: [16, 32, 32, 32, 32]
train::objective::affine_weight: 0
train::objective::local: {_target_: ctreg.losses.similarity.MonaiLocalCorrelationLoss}
