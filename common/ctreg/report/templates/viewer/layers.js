// The layers of a pane. Each takes a context in mm, the decoded `data`, the controls' `state`, a `plane` from
// PLANES, and the slice position `mm` along that plane's normal axis.

const DIVERGING_COLORS = [
  [0, 85, 255],
  [255, 255, 255],
  [255, 34, 0],
];
const CHECKER_SIZE_MM = 30;
const GRID_STEP_VOXELS = 3;
/** Each isodose's level, relative to the maximum of the dose table, and its color. */
const ISODOSES = [
  [0.95, "#ff2020"],
  [0.8, "#ff9d00"],
  [0.5, "#20e020"],
  [0.2, "#30a0ff"],
];
const REGION_COLORS = { uncertain: "#ff7f00", unmatched: "#ff0000", changed: "#00e5ff" };

/** Return each map's `colors`, the function that normalizes a value to [0, 1], and the legend's end `labels`. */
function getMapScales({ maps }) {
  const [minJacobian, maxJacobian] = [0, 255].map((level) => maps.jacobian.values[level]),
    maxErrorMm = maps.inconsistency.values[255];
  const computeLogRatio = (value, end) => Math.log(value) / Math.max(Math.abs(Math.log(end)), 0.01);
  return {
    uncertainty: {
      colors: [
        [0, 150, 60],
        [255, 230, 0],
        [230, 0, 0],
      ],
      normalize: (mm) => Math.log10(mm),
      labels: ["uncertainty: 1 mm or less", "10 mm or more"],
    },
    jacobian: {
      colors: DIVERGING_COLORS,
      normalize: (ratio) => 0.5 + computeLogRatio(ratio, ratio < 1 ? minJacobian : maxJacobian) / 2,
      labels: [
        `smaller in the moving scan: ${minJacobian.toFixed(2)} times`,
        `${maxJacobian.toFixed(2)} times: larger (white is 1)`,
      ],
    },
    inconsistency: {
      colors: [
        [0, 0, 0],
        [255, 136, 0],
      ],
      normalize: (mm) => mm / maxErrorMm,
      labels: ["inverse consistency error: 0 mm", `${maxErrorMm} mm or more`],
    },
  };
}

/** Return whether the pane displays the fixed scan or the deformed CT without the moving scan. */
const isFixedOnly = ({ mode }) => mode === "fixed" || mode === "deformed";

/** The deformed CT is never compared with the moving scan, because it contains that scan's values in changed tissue. */
const isDeformedCtVisible = ({ mode, when }) => mode === "deformed" && when === "after";

/** Return the contour that `state` selects for a structure of the fixed scan. A PTV's `room` is independent of the DVF. */
const getContour = (structure, state) => (state.room && structure.room) || structure[state.when];

/** Paint the windowed scans in the display mode `state.mode`. */
function paintScans(context, data, state, plane, mm) {
  const [windowFixed, windowMoving] = ["fixed", "moving"].map((side) => {
    const level = +state[`${side}Level`],
      width = Math.max(+state[`${side}Width`], 1);
    return (hu) => Math.min(Math.max((hu - level) / width + 0.5, 0), 1) * 255;
  });
  const fixedOnly = isFixedOnly(state);
  const backdrop = state.mode !== "moving" && data.backdrops[state.when].extractSlice(plane, mm);
  if (backdrop) {
    paintSlice(context, backdrop, (i) => {
      const gray = windowFixed(backdrop.values[i]);
      return [gray, state.mode === "blend" ? 0 : gray, gray, fixedOnly ? 255 : 130];
    });
  }
  const fixed = data.scans[isDeformedCtVisible(state) ? "deformed" : state.when].extractSlice(plane, mm),
    moving = data.scans.moving.extractSlice(plane, mm);
  if (!fixed) return;
  const getCheckerParity = (i) =>
    (Math.floor(((i % fixed.columns) * fixed.dx) / CHECKER_SIZE_MM) +
      Math.floor((Math.floor(i / fixed.columns) * fixed.dy) / CHECKER_SIZE_MM)) %
    2;
  paintSlice(context, fixed, (i) => {
    const f = windowFixed(fixed.values[i]),
      m = windowMoving(moving.values[i]);
    if (state.mode === "blend") return [f, m, f];
    if (state.mode === "difference") return interpolateColor(DIVERGING_COLORS, 0.5 + (m - f) / 256);
    const gray = fixedOnly || (state.mode === "checkerboard" && getCheckerParity(i)) ? f : m;
    return [gray, gray, gray];
  });
}

/** Paint the deformed grid of the fixed scan: the isolines at which the inverse map reaches a multiple of the step. */
function paintGrid(context, { motion }, plane, mm) {
  for (const [axis, byColumn] of [
    [plane.horizontalAxis, true],
    [plane.verticalAxis, false],
  ]) {
    const slice = motion.extractSlice(plane, mm, axis);
    if (!slice) return;
    const step = byColumn ? slice.dx : slice.dy;
    const getPixelIndex = (i) => (byColumn ? i % slice.columns : Math.floor(i / slice.columns));
    slice.values = slice.values.map((displacementMm, i) =>
      Math.sin((Math.PI * (getPixelIndex(i) + 0.5 + displacementMm / step)) / GRID_STEP_VOXELS),
    );
    paintOutline(context, slice, 0, "#ffd84d", 0.7);
  }
}

/** Overlay the map `state.map`, with a lower opacity outside the common field of view. */
function paintMap(context, data, state, plane, mm) {
  if (state.map === "grid") return paintGrid(context, data.maps, plane, mm);
  const slice = data.maps[state.map]?.extractSlice(plane, mm);
  if (!slice) return;
  const { colors, normalize } = getMapScales(data)[state.map],
    commonFov = data.maps.seen.extractSlice(plane, mm).values;
  paintSlice(context, slice, (i) => [...interpolateColor(colors, normalize(slice.values[i])), 45 + 75 * commonFov[i]]);
}

/** Paint the delineated and the propagated contours of the visible structures. */
function paintStructures(context, data, state, plane, mm) {
  for (const structure of data.structures.filter(({ id }) => state.shown.has(id))) {
    const color = `rgb(${structure.colour})`,
      isSelected = state.chosen === `structure ${structure.id}`,
      propagated = getContour(structure, state);
    const delineated = structure.drawn?.extractSlice(plane, mm);
    if (delineated && state.map === "none")
      paintSlice(context, delineated, (i) => [...structure.colour, 45 * delineated.values[i]]);
    paintOutline(context, delineated, 0.5, color, isSelected && !propagated ? 3 : 0.7);
    if (propagated?.uri) paintOutline(context, propagated.extractSlice(plane, mm), 0.5, color, isSelected ? 3 : 1.4);
    else if (propagated && Math.abs(propagated.at[plane.normalAxis] - mm) < 3)
      paintMarker(context, propagated.at, plane, 3, color);
  }
}

/** Stroke a circle of `radius` mm around the LPS `position`. */
function paintMarker(context, position, plane, radius, color) {
  const circle = new Path2D();
  circle.arc(position[plane.horizontalAxis], position[plane.verticalAxis], radius, 0, 2 * Math.PI);
  strokePath(context, circle, color, 2);
}

/** Outline the flagged regions, and highlight the selected region or Jacobian extreme. */
function paintRegions(context, data, state, plane, mm) {
  const [selectedKind, index] = state.chosen.split(" ");
  for (const [kind, regionLabels] of Object.entries(data.regions)) {
    const slice = regionLabels.extractSlice(plane, mm);
    if (!slice) continue;
    const paintMask = (predicate, color, width) =>
      paintOutline(context, { ...slice, values: slice.values.map(predicate) }, 0.5, color, width);
    if (state[kind]) paintMask((value) => value > 0, REGION_COLORS[kind], 1);
    if (kind === selectedKind) paintMask((value) => value === +index + 1, "#ffff00", 3);
  }
  if (selectedKind === "extreme") paintMarker(context, data.extremes[index], plane, 10, "#ffff00");
}

/** Paint the isodose lines. */
function paintDose(context, { dose }, state, plane, mm) {
  const slice = state.isodoses && dose.extractSlice(plane, mm);
  if (!slice) return;
  context.setLineDash([0.05, 1000]); // One dot per segment distinguishes an isodose from a contour.
  for (const [ratio, color] of ISODOSES) paintOutline(context, slice, ratio * dose.values[255], color, 2.2);
  context.setLineDash([]);
}

const LAYERS = [paintScans, paintMap, paintDose, paintStructures, paintRegions];
