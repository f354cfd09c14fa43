// Pointer, wheel and keyboard input on a pane.

const ZOOM_PER_NOTCH = 1.2;
const HU_PER_PIXEL = 3;

/** Bind the input events of `pane` to the viewer's `actions`. */
function bindPaneEvents(pane, actions) {
  const { canvas, plane } = pane;
  let dragState;
  const handleHover = (event) => actions.setPointerSource(() => pane.getEventPosition(event));
  const handleDrag = (event) => {
    const position = pane.getEventPosition(event);
    if (dragState.mode === "pan") actions.panView(position.map((mm, axis) => dragState.position[axis] - mm));
    else if (dragState.mode === "point") actions.moveCrosshair(position);
    else
      actions.adjustWindow((event.clientY - dragState.y) * HU_PER_PIXEL, (event.clientX - dragState.x) * HU_PER_PIXEL);
    Object.assign(dragState, { x: event.clientX, y: event.clientY });
  };
  canvas.onpointerdown = (event) => {
    canvas.setPointerCapture(event.pointerId);
    const mode = event.button === 2 ? "window" : event.button === 1 || event.shiftKey ? "pan" : "point";
    dragState = { mode, position: pane.getEventPosition(event), x: event.clientX, y: event.clientY };
    handleDrag(event);
  };
  canvas.onpointermove = (event) => {
    if (dragState) handleDrag(event);
    handleHover(event);
  };
  canvas.onpointerleave = () => actions.setPointerSource(undefined);
  canvas.onpointerup = canvas.onpointercancel = () => (dragState = undefined);
  canvas.onmousedown = (event) => event.button !== 1;
  canvas.oncontextmenu = () => false;
  const handleWheel = (event) => {
    event.preventDefault();
    const notch = -Math.sign(event.deltaY);
    if (event.ctrlKey || event.metaKey) actions.zoom(ZOOM_PER_NOTCH ** notch, pane.getEventPosition(event));
    else actions.stepSlice(plane.normalAxis, notch);
    handleHover(event);
  };
  canvas.addEventListener("wheel", handleWheel, { passive: false });
  canvas.onkeydown = (event) => {
    const notch = { ArrowUp: 1, PageUp: 1, ArrowDown: -1, PageDown: -1 }[event.key];
    if (!notch) return true;
    actions.stepSlice(plane.normalAxis, notch);
    actions.setPointerSource(undefined);
    return false;
  };
}
