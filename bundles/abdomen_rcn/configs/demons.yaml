# ITK's Demons after the linear stage, unrepaired, as an overlay on inference.yaml or evaluate.yaml. Needs SimpleITK.
name: Demons
network: false
refine: false
demons: true
unfold: false
