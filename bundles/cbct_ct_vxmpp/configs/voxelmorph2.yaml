# VoxelMorph-2, as an overlay on train.yaml and, for the same losses as the paper, paper.yaml.
nested: false
