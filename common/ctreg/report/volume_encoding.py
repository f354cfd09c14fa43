"""Encoding of volumes for the report's viewer: a mosaic image of the axial slices, and the grid's geometry."""

import base64
import io
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from PIL import Image
from torch import Tensor

from ctreg.geometry.grid import Grid
from ctreg.geometry.volume import Volume

SLP_AXES = np.eye(3)[:, ::-1]
EncodedVolume = dict[str, Any]


def create_display_grid(corners_lps: np.ndarray, min_spacing_mm: ArrayLike, max_voxels: float) -> Grid:
    """Create a grid of inferior-to-superior slices, anterior-to-posterior rows and right-to-left columns.

    Args:
        corners_lps: the points that the grid covers, (N, 3) in LPS mm.
        min_spacing_mm: the finest spacing, as a scalar or for L, P and S.
        max_voxels: the voxel budget. The finest spacings grow first until the grid is within it.
    """
    low, high = corners_lps.min(0), corners_lps.max(0)
    spacing_mm = np.broadcast_to(min_spacing_mm, 3).astype(float)
    while ((high - low) / spacing_mm).prod() > max_voxels:
        spacing_mm = spacing_mm.clip(min=1.03 * spacing_mm.min())
    shape = np.ceil((high - low) / spacing_mm - 1e-3).clip(min=2)
    return Grid.from_center(shape[::-1], spacing_mm[::-1], (low + high) / 2, SLP_AXES)


def _encode_mosaic(channels: Tensor, image_format: str) -> str:
    """Encode uint8 `channels`, (C, Z, Y, X), as the data URI of a mosaic with ⌈√Z⌉ slices per row."""
    channel_count, slice_count, height, width = channels.shape
    tiles_per_row = int(np.ceil(slice_count**0.5))
    tiles = torch.cat([channels, channels.new_zeros(channel_count, -slice_count % tiles_per_row, height, width)], dim=1)
    pixels = (
        tiles.view(channel_count, -1, tiles_per_row, height, width)
        .permute(1, 3, 2, 4, 0)
        .reshape(-1, tiles_per_row * width, channel_count)
    )
    buffer = io.BytesIO()
    Image.fromarray(pixels.squeeze(2).numpy()).save(buffer, image_format, quality=88, compress_level=1)
    return f"data:image/{image_format};base64," + base64.b64encode(buffer.getvalue()).decode()


def _encode_grid(grid: Grid) -> EncodedVolume:
    """Return the shape, origin and spacing of a display grid, each in the order L, P, S."""
    return {
        "shape": grid.shape[::-1],
        "origin": grid.index_to_lps[:3, 3].tolist(),
        "spacing": grid.spacing_mm[::-1].tolist(),
    }


def encode_volume(volume: Volume, values: ArrayLike, image_format: str = "png") -> EncodedVolume:
    """Quantize a volume to 8 bits and encode it.

    Args:
        volume: one or three channels on a display grid.
        values: the 256 ascending values that the levels represent.
        image_format: the Pillow format, such as "png" or "jpeg".
    """
    table = np.asarray(values, np.float32)
    steps = np.diff(table)
    if np.allclose(steps, steps[0], rtol=1e-3):
        levels = (volume.data[0] - float(table[0])).div_(float(steps[0])).round_().clamp_(0, 255)
    else:  # A lookup table at half the smallest step is many times faster than a binary search.
        fine_table = np.arange(table[0], table[-1], steps.min() / 2)
        lookup = torch.from_numpy(np.interp(fine_table, table, np.arange(256)).round()).byte()
        index = (volume.data[0] - float(table[0])).mul_(2 / float(steps.min())).clamp_(0, len(fine_table) - 1).int()
        levels = lookup.index_select(0, index.flatten()).view(index.shape)
    return _encode_grid(volume.grid) | {
        "uri": _encode_mosaic(levels.byte(), image_format),
        "values": table.astype(float).round(4).tolist(),
    }


def encode_integers(volume: Volume) -> EncodedVolume:
    """Encode a `volume` of 24-bit integers on a display grid, losslessly."""
    channels = torch.cat([volume.data[0].int() >> shift & 255 for shift in (0, 8, 16)])
    return _encode_grid(volume.grid) | {"uri": _encode_mosaic(channels.byte(), "png")}
