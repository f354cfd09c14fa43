# Rigid alignment alone, as an overlay on inference.yaml or evaluate.yaml.
name: rigid
network: false
refine: false
