"""The CT numbers, in HU, that tell tissues apart. A tolerance on a difference of HU stays with its algorithm."""

# Air and padding
MAX_PADDING_HU = -1500
"""Scanners pad with -2048 or -3024, and measure nothing this low."""
MIN_NOISY_AIR_HU = -1300
"""Noise takes the air of a calibrated scan no lower."""
MIN_AIR_HU = -1100
AIR_HU = -1000.0

# Lung
MIN_LUNG_HU = -930
"""Darker voxels are air."""
LUNG_RANGE_HU = (-900, -500)
MAX_AERATED_LUNG_HU = -700
"""The brightest background against which a lung tumor is measured."""
LUNG_VOLUME_RATIO_RANGE = (0.45, 2.2)
"""The local volume change of the lung between full expiration and full inspiration."""
MAX_LUNG_STRUCTURE_HU = -100
"""Vessels, blurred by the voxels, stay below this. The chest wall and its ribs lie above."""

# From air or lung to tissue
MIN_SHADED_TISSUE_HU = -650
"""Fat on the dark side of a CBCT is still above this."""
EXTERNAL_CONTOUR_HU = -500
"""Halfway from air to water, which locates the skin between two voxels."""
TISSUE_THRESHOLD_HU = -400.0
BLURRED_BODY_HU = -300
"""Separates the body from air in a blurred scan."""
LUNG_TO_CHEST_WALL_HU = (-460, -160)
"""From lung, which slides along the ribs, to the tissue that is attached to them."""

# Soft tissue
SHADING_REFERENCE_RANGE_HU = (-200, 150)
"""The soft tissue on which a CBCT is calibrated against the CT."""
SOFT_TISSUE_RANGE_HU = (-120, 100)
MIN_FAT_HU = -150
MIN_CLIPPED_FAT_HU = -122
"""Lies within the narrowest window that abdominal CTs are shared in, so that clipped scans give the same body mask."""
TYPICAL_FAT_HU = -100
"""A scan with nothing below this is not a CT of a body."""
MIN_ENHANCING_TISSUE_HU = -60
WATER_HU = 0
SOLID_TUMOR_HU = 25.0
UNENHANCED_ORGAN_HU = 45
MAX_FLUID_HU = 80
"""What replaces air is fluid or soft tissue. Anything brighter is residual shading."""
MAX_SOFT_TISSUE_HU = 100
MAX_CALIBRATED_TISSUE_OFFSET_HU = 300
"""A scan whose median tissue lies further from water is not calibrated in HU."""
MAX_ENHANCED_TISSUE_HU = 400

# Bone
MIN_TRABECULAR_BONE_HU = 150
MIN_CLIPPED_BONE_HU = 170
"""Lies within the same window as `MIN_CLIPPED_FAT_HU`."""
MIN_SAMPLED_BONE_HU = 200
"""Ground-truth points in bone lie above this."""
MIN_CORTICAL_BONE_HU = 350
"""Part of each bone reaches this, and a kidney with contrast agent does not."""
MIN_METAL_HU = 1800
"""At 2 mm, only markers, implants and teeth reach this."""
