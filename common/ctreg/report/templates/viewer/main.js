// The viewer's entry point, which connects the controls, the panes and the page's buttons.

/** The minimum and maximum extent of a pane. */
const SPAN_RANGE_MM = [20, 1500];

/** Decode the page's volumes, bind all events, and draw the first frame. */
async function startViewer() {
  const data = await loadVolumes(JSON.parse(document.getElementById("volumes").textContent));
  const form = document.getElementById("viewer"),
    controls = new Controls(form, data),
    { fields } = controls;
  const scan = data.scans.moving,
    view = {};
  const panes = [...form.querySelectorAll("canvas")].map((canvas, index) => new Pane(canvas, PLANES[index], view));
  const extents = [scan, data.maps.seen];
  const bounds = [0, 1, 2].map((axis) => {
    const positions = extents.flatMap((volume) => [volume.origin[axis], volume.getEndPosition(axis)]);
    return [Math.min(...positions), Math.max(...positions)];
  });

  // While the pointer is over a pane, `getPointerPosition` returns the position under it in the current view.
  let getPointerPosition;
  function updateReadout() {
    const [source, position] = getPointerPosition ? ["Pointer", getPointerPosition()] : ["Crosshair", view.position];
    form.querySelector("#values").textContent = `${source} at ${describeValues(data, controls.state, position)}`;
  }

  let isFramePending = false;
  function drawFrame() {
    isFramePending = false;
    const { state } = controls;
    panes.forEach((pane) => pane.drawLayers(data, state));
    controls.updateLegend();
    updateReadout();
    form.querySelector("#caption").textContent = describeView(state);
    form.dataset.view = JSON.stringify(view);
    form.dataset.drawn = +(form.dataset.drawn ?? 0) + 1;
  }
  function scheduleRedraw() {
    if (!isFramePending) requestAnimationFrame(drawFrame);
    isFramePending = true;
  }
  /** Wrap the state update `change` so that it schedules a redraw. */
  const withRedraw =
    (change) =>
    (...values) => {
      change(...values);
      scheduleRedraw();
    };

  /** Return the LPS position of a selection such as "structure 3" or "extreme 0". */
  function getSelectionPosition(selection) {
    const [kind, index] = selection.split(" "),
      structure = data.structures.find(({ id }) => id === +index);
    if (kind === "structure") return (getContour(structure, controls.state) ?? structure.drawn)?.at ?? view.position;
    return kind === "extreme" ? data.extremes[index] : data.regions[kind].anchors[index];
  }
  // The buttons' `data-act` attributes name these actions.
  const actions = {
    moveCrosshair: withRedraw(
      (position) =>
        (view.position = position.map((mm, axis) => Math.min(Math.max(mm, bounds[axis][0]), bounds[axis][1]))),
    ),
    panView: withRedraw((offset) => (view.middle = view.middle.map((mm, axis) => mm + offset[axis]))),
    stepSlice: (axis, count) =>
      actions.moveCrosshair(view.position.with(axis, view.position[axis] + count * scan.spacing[axis])),
    zoom: withRedraw((factor, center = view.position) => {
      const span = Math.min(Math.max(view.span / factor, SPAN_RANGE_MM[0]), SPAN_RANGE_MM[1]);
      view.middle = view.middle.map((mm, axis) => center[axis] + ((mm - center[axis]) * span) / view.span);
      view.span = span;
    }),
    adjustWindow: withRedraw((level, width) => controls.adjustWindow(level, width)),
    setPointerSource(getPosition) {
      getPointerPosition = getPosition;
      updateReadout();
    },
    reset: withRedraw(() => {
      view.middle = scan.origin.map((mm, axis) => (mm + scan.getEndPosition(axis)) / 2);
      view.position = form.dataset.start ? getSelectionPosition(form.dataset.start) : view.middle;
      view.span = Math.max(...scan.shape.map((count, axis) => count * scan.spacing[axis]));
      fields.chosen.value = "";
    }),
    flip: withRedraw(() => controls.toggleBeforeAfter()),
    isolate: withRedraw((id) => controls.toggleIsolation(id) && actions.go(`structure ${id}`)),
    go: withRedraw((selection) => {
      const [kind, index] = (fields.chosen.value = selection).split(" ");
      if (kind === "structure")
        controls.structureCheckboxes.find((checkbox) => checkbox.value === index).checked = true;
      if (kind === "extreme") fields.map.value = "jacobian";
      view.middle = view.position = getSelectionPosition(selection);
      actions.setPointerSource(undefined);
      form.scrollIntoView({ block: "nearest" });
    }),
  };

  panes.forEach((pane) => bindPaneEvents(pane, actions));
  form.onsubmit = () => false;
  form.oninput = withRedraw(({ target }) => {
    if (target === fields.preset) controls.applyPreset();
    if (target.type === "number") fields.preset.value = "free";
  });
  for (const button of document.querySelectorAll("[data-act]"))
    button.onclick = () => actions[button.dataset.act](button.value);
  const stepRegion = bindRegionButtons(fields.chosen);
  addEventListener("keydown", (event) => {
    const shortcut = { b: actions.flip, r: () => stepRegion(event.shiftKey ? -1 : 1) }[event.key.toLowerCase()];
    if (!shortcut || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault(); // A focused select would otherwise jump to "blend" or "bone".
    shortcut();
  });
  addEventListener("pageshow", scheduleRedraw);
  addEventListener("beforeprint", () => drawPrintFigures(data, controls.state, getSelectionPosition));
  controls.applyPreset();
  actions.reset();
  new ResizeObserver(() => {
    for (const pane of panes) pane.resizeCanvas(pane.canvas.clientWidth, pane.canvas.clientHeight, devicePixelRatio);
    drawFrame();
  }).observe(form.querySelector(".planes"));
}

startViewer();
