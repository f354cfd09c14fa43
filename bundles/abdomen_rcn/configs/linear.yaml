# The linear stage alone, as an overlay on inference.yaml or evaluate.yaml.
name: linear only
network: false
refine: false
