// The figures of the flagged regions, which appear only in print.

const PRINT_SIZE_PIXELS = 200;
const PRINT_SPAN_MM = 200;
/** Overrides of the controls' state: the moving scan without overlays. */
const PRINT_STATE = {
  when: "after",
  mode: "moving",
  map: "none",
  shown: new Set(),
  crosshair: "",
  isodoses: "",
  changed: "",
  uncertain: "",
  unmatched: "",
};

/** Draw each region's three planes, with the windows of `state`. `getSelectionPosition` maps a region to LPS mm. */
function drawPrintFigures(data, state, getSelectionPosition) {
  for (const caption of document.querySelectorAll("[data-region-caption]"))
    caption.textContent = describeView({ ...state, ...PRINT_STATE });
  for (const figure of document.querySelectorAll("[data-picture]")) {
    const chosen = figure.dataset.picture,
      position = getSelectionPosition(chosen);
    const view = { position, middle: position, span: PRINT_SPAN_MM };
    figure.querySelectorAll("canvas").forEach((canvas, index) => {
      const pane = new Pane(canvas, PLANES[index], view);
      pane.resizeCanvas(PRINT_SIZE_PIXELS, PRINT_SIZE_PIXELS, 1.5);
      pane.drawLayers(data, { ...state, ...PRINT_STATE, chosen });
    });
  }
}
