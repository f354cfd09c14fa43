# VTN, as an overlay on train.yaml and paper.yaml: the affine subnetwork and one dense one, with no Jacobian term.
cascades: 1
variation_weight: 1
jacobian_weight: 0
