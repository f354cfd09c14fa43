// Drawing of slices on a canvas context whose units are mm.

/** Paint a slice. `getColor` maps a pixel's flat index to [red, green, blue] or [red, green, blue, opacity]. */
function paintSlice(context, { columns, rows, x, y, dx, dy }, getColor) {
  const pixels = new ImageData(columns, rows),
    { data } = pixels;
  for (let i = 0; i < columns * rows; i++) {
    const [red, green, blue, opacity = 255] = getColor(i);
    data[4 * i] = red;
    data[4 * i + 1] = green;
    data[4 * i + 2] = blue;
    data[4 * i + 3] = opacity;
  }
  const buffer = new OffscreenCanvas(columns, rows);
  buffer.getContext("2d").putImageData(pixels, 0, 0);
  context.drawImage(buffer, x - dx / 2, y - dy / 2, columns * dx, rows * dy);
}

/** Trace the isolines of a slice at `level` by marching squares, and return them as a Path2D. */
function traceIsolines({ values, columns, rows, x, y, dx, dy }, level) {
  const path = new Path2D();
  for (let row = 0; row < rows - 1; row++) {
    for (let column = 0; column < columns - 1; column++) {
      const i = row * columns + column;
      const a = values[i] - level,
        b = values[i + 1] - level,
        c = values[i + columns + 1] - level,
        d = values[i + columns] - level;
      if (a > 0 === b > 0 && b > 0 === c > 0 && c > 0 === d > 0) continue;
      const crossings = [
        a > 0 !== b > 0 && [a / (a - b), 0],
        b > 0 !== c > 0 && [1, b / (b - c)],
        d > 0 !== c > 0 && [d / (d - c), 1],
        a > 0 !== d > 0 && [0, a / (a - d)],
      ].filter(Boolean);
      crossings.forEach(([u, v], n) => path[n % 2 ? "lineTo" : "moveTo"](x + (column + u) * dx, y + (row + v) * dy));
    }
  }
  return path;
}

/** Stroke `path` in the CSS `color`. `width` is in CSS pixels, independent of the zoom. */
function strokePath(context, path, color, width) {
  const lineWidth = (width * context.canvas.pixelRatio) / Math.abs(context.getTransform().a);
  Object.assign(context, { strokeStyle: color, lineWidth, lineCap: "round" }).stroke(path);
}

/** Stroke the isolines of `slice`, which may be undefined, at `level`. */
function paintOutline(context, slice, level, color, width) {
  if (slice) strokePath(context, traceIsolines(slice, level), color, width);
}

/** Interpolate evenly spaced RGB `colors` at `ratio`, which is clamped to [0, 1]. */
function interpolateColor(colors, ratio) {
  const position = Math.min(Math.max(ratio, 0), 1) * (colors.length - 1),
    lowerIndex = Math.min(Math.floor(position), colors.length - 2);
  return colors[lowerIndex].map((value, i) => value + (colors[lowerIndex + 1][i] - value) * (position - lowerIndex));
}
