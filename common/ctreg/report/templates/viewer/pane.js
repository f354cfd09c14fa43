// A canvas that displays one plane: its coordinate mapping and its annotations.

const CROSSHAIR_GAP_PIXELS = 10;
const SCALE_BAR_LENGTHS_MM = [5, 10, 20, 50, 100];

class Pane {
  /**
   * @param {HTMLCanvasElement} canvas
   * @param {object} plane An entry of PLANES.
   * @param {object} view The crosshair's LPS `position`, the LPS point in the `middle` of each pane, and the `span`
   *   in mm of a pane's shorter side.
   */
  constructor(canvas, plane, view) {
    Object.assign(this, { canvas, plane, view });
  }

  /** The canvas pixels per mm. */
  get scale() {
    return Math.min(this.canvas.width, this.canvas.height) / this.view.span;
  }

  /** Convert an LPS `position` to canvas pixels. */
  toPixels(position) {
    const { horizontalAxis, verticalAxis, verticalSign } = this.plane,
      { middle } = this.view;
    return [
      this.canvas.width / 2 + (position[horizontalAxis] - middle[horizontalAxis]) * this.scale,
      this.canvas.height / 2 + (position[verticalAxis] - middle[verticalAxis]) * this.scale * verticalSign,
    ];
  }

  /** Return the LPS position of a pointer event. */
  getEventPosition({ clientX, clientY }) {
    const { horizontalAxis, verticalAxis, verticalSign } = this.plane,
      box = this.canvas.getBoundingClientRect(),
      mm = this.canvas.pixelRatio / this.scale;
    return Object.assign(this.view.position.slice(), {
      [horizontalAxis]: this.view.middle[horizontalAxis] + (clientX - box.left - box.width / 2) * mm,
      [verticalAxis]: this.view.middle[verticalAxis] + (clientY - box.top - box.height / 2) * mm * verticalSign,
    });
  }

  /** Resize the canvas to `width` × `height` CSS pixels, with `pixelRatio` canvas pixels for each. */
  resizeCanvas(width, height, pixelRatio) {
    Object.assign(this.canvas, {
      width: Math.round(width * pixelRatio),
      height: Math.round(height * pixelRatio),
      pixelRatio,
    });
  }

  /** Draw all layers and the annotations at the crosshair's slice. */
  drawLayers(data, state) {
    const context = this.canvas.getContext("2d"),
      { plane, scale } = this,
      mm = this.view.position[plane.normalAxis];
    context.resetTransform();
    Object.assign(context, { fillStyle: "#000" }).fillRect(0, 0, this.canvas.width, this.canvas.height);
    context.setTransform(scale, 0, 0, scale * plane.verticalSign, ...this.toPixels([0, 0, 0]));
    for (const layer of LAYERS) layer(context, data, state, plane, mm);
    context.setTransform(this.canvas.pixelRatio, 0, 0, this.canvas.pixelRatio, 0, 0);
    this.drawAnnotations(context, state, `${"LPS"[plane.normalAxis]} ${mm.toFixed(1)}`);
  }

  /** Draw the crosshair, the scale bar, the orientation labels and `caption`. */
  drawAnnotations(context, state, caption) {
    const ratio = this.canvas.pixelRatio,
      width = this.canvas.width / ratio,
      height = this.canvas.height / ratio;
    const [x, y] = this.toPixels(this.view.position).map((pixels) => pixels / ratio);
    const lines = `M${x} 0V${y - CROSSHAIR_GAP_PIXELS}M${x} ${y + CROSSHAIR_GAP_PIXELS}V${height}M0 ${y}H${x - CROSSHAIR_GAP_PIXELS}M${x + CROSSHAIR_GAP_PIXELS} ${y}H${width}`;
    if (state.crosshair) strokePath(context, new Path2D(lines), "#7fd4ff90", 1);
    const scaleBarMm = SCALE_BAR_LENGTHS_MM.findLast((mm) => (mm * this.scale) / ratio < width / 4) ?? 1;
    strokePath(context, new Path2D(`M${width - 8} ${height - 6}h${(-scaleBarMm * this.scale) / ratio}`), "#fff", 2);
    Object.assign(context, {
      font: "13px system-ui, sans-serif",
      textBaseline: "middle",
      fillStyle: "#fff",
      strokeStyle: "#000",
      lineWidth: 3,
    });
    const [left, right, top, bottom] = this.plane.orientationLabels;
    for (const [text, textAlign, ...anchor] of [
      [left, "left", 4, height / 2],
      [right, "right", width - 4, height / 2],
      [top, "center", width / 2, 11],
      [bottom, "center", width / 2, height - 10],
      [caption, "left", 4, 11],
      [isDeformedCtVisible(state) ? "deformed CT" : state.when, "right", width - 4, 11],
      [`${scaleBarMm} mm`, "right", width - 8, height - 17],
    ]) {
      Object.assign(context, { textAlign }).strokeText(text, ...anchor);
      context.fillText(text, ...anchor);
    }
  }
}
