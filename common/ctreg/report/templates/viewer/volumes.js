// Decoding and sampling of the report's volumes. Axes are L, P and S, and positions are in mm.

/** The orthogonal planes. `orientationLabels` lists the letters of the left, right, top and bottom edges. */
const PLANES = [
  { name: "axial", normalAxis: 2, horizontalAxis: 0, verticalAxis: 1, verticalSign: 1, orientationLabels: "RLAP" },
  { name: "coronal", normalAxis: 1, horizontalAxis: 0, verticalAxis: 2, verticalSign: -1, orientationLabels: "RLSI" },
  { name: "sagittal", normalAxis: 0, horizontalAxis: 1, verticalAxis: 2, verticalSign: -1, orientationLabels: "APSI" },
];

/** An axis-aligned volume, stored as a mosaic image of its axial slices. */
class Volume {
  /**
   * Decode a volume from `volume_encoding.py`. An argument without `uri` is returned unchanged.
   * `encoded.values` maps each byte to a value. Without it, a pixel is one 24-bit integer, which is never interpolated.
   */
  static async load(encoded) {
    if (!encoded?.uri) return encoded;
    const image = new Image();
    await new Promise((onload, onerror) => Object.assign(image, { onload, onerror, src: encoded.uri }));
    const context = new OffscreenCanvas(image.width, image.height).getContext("2d", { willReadFrequently: true });
    context.drawImage(image, 0, 0);
    const pixels = new Uint32Array(context.getImageData(0, 0, image.width, image.height).data.buffer);
    return Object.assign(new Volume(), encoded, {
      pixels,
      stride: image.width,
      tiles: Math.ceil(Math.sqrt(encoded.shape[2])),
    });
  }

  /** Return the value of `channel` at an integer index. */
  getVoxel([x, y, z], channel = 0) {
    const [width, height] = this.shape;
    const pixel = this.pixels[(Math.floor(z / this.tiles) * height + y) * this.stride + (z % this.tiles) * width + x];
    return this.values ? this.values[(pixel >> (8 * channel)) & 255] : pixel & 0xffffff;
  }

  /** Return a copy with the nonzero voxels of `patch`, which has the same grid and `values`. */
  applyPatch(patch) {
    return Object.assign(new Volume(), this, {
      pixels: patch.pixels.map((pixel, i) => (pixel & 255 ? pixel : this.pixels[i])),
    });
  }

  /** Convert the position `mm` along `axis` to a continuous index. */
  toIndex(axis, mm) {
    return (mm - this.origin[axis]) / this.spacing[axis];
  }

  /** Return the position in mm of the last voxel's center along `axis`. */
  getEndPosition(axis) {
    return this.origin[axis] + (this.shape[axis] - 1) * this.spacing[axis];
  }

  /** Return the value of `channel` in the voxel nearest to `position`, or undefined outside the volume. */
  sampleNearest(position, channel = 0) {
    const index = position.map((mm, axis) => Math.round(this.toIndex(axis, mm)));
    return index.every((i, axis) => i >= 0 && i < this.shape[axis]) ? this.getVoxel(index, channel) : undefined;
  }

  /**
   * Interpolate `channel` in the plane at position `mm` along its normal axis.
   * @returns {object | undefined} The row-major `values` of `columns` × `rows` pixels, the first pixel's center
   *   (`x`, `y`) and the spacing (`dx`, `dy`) in mm; undefined if the plane does not intersect the volume.
   */
  extractSlice({ normalAxis, horizontalAxis, verticalAxis }, mm, channel = 0) {
    const lastIndex = this.shape[normalAxis] - 1,
      continuousIndex = this.toIndex(normalAxis, mm);
    if (continuousIndex < -0.5 || continuousIndex > lastIndex + 0.5) return undefined;
    const clampedIndex = Math.min(Math.max(this.values ? continuousIndex : Math.round(continuousIndex), 0), lastIndex),
      lowerIndex = Math.floor(clampedIndex),
      weight = clampedIndex - lowerIndex;
    const columns = this.shape[horizontalAxis],
      rows = this.shape[verticalAxis],
      values = new Float32Array(columns * rows);
    const lower = [0, 0, 0],
      upper = [0, 0, 0];
    lower[normalAxis] = lowerIndex;
    upper[normalAxis] = Math.min(lowerIndex + 1, lastIndex);
    for (let row = 0; row < rows; row++) {
      for (let column = 0; column < columns; column++) {
        lower[horizontalAxis] = upper[horizontalAxis] = column;
        lower[verticalAxis] = upper[verticalAxis] = row;
        const value = this.getVoxel(lower, channel);
        values[row * columns + column] = weight ? value + weight * (this.getVoxel(upper, channel) - value) : value;
      }
    }
    return {
      values,
      columns,
      rows,
      x: this.origin[horizontalAxis],
      y: this.origin[verticalAxis],
      dx: this.spacing[horizontalAxis],
      dy: this.spacing[verticalAxis],
    };
  }
}

/** Decode each volume among the values of the object `encoded`. */
const loadVolumeEntries = async (encoded) =>
  Object.fromEntries(
    await Promise.all(Object.entries(encoded).map(async ([name, entry]) => [name, await Volume.load(entry)])),
  );

/** Return a copy of the page's JSON `data` with every volume decoded. */
async function loadVolumes(data) {
  const [scans, backdrops, maps, regions] = await Promise.all(
    [data.scans, data.backdrops, data.maps, data.regions].map(loadVolumeEntries),
  );
  const [dose, coarseDose, patch] = await Promise.all(
    [data.dose, data.coarseDose, data.deformedCtPatch].map(Volume.load),
  );
  scans.deformed = patch ? scans.after.applyPatch(patch) : scans.after;
  return {
    ...data,
    scans,
    backdrops,
    maps,
    regions,
    dose,
    coarseDose,
    structures: await Promise.all(data.structures.map(loadVolumeEntries)),
  };
}
