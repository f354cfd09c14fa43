// The viewer's state and values as text.

const WHEN_TEXTS = { before: "before (linear match)", after: "after (warped by the whole field)" };
const MAP_TEXTS = {
  uncertainty: "uncertainty",
  jacobian: "Jacobian",
  inconsistency: "inverse consistency",
  grid: "deformed grid",
};

/** Describe the image, mode, windows and map of `state`, for print, where the controls are hidden. */
function describeView(state) {
  const fixed = isDeformedCtVisible(state) ? "deformed CT" : `fixed scan ${WHEN_TEXTS[state.when]}`;
  const [image, sides] =
    state.mode === "moving"
      ? ["moving scan", ["moving"]]
      : isFixedOnly(state)
        ? [fixed, ["fixed"]]
        : [`${state.mode} of the moving scan and the ${fixed}`, ["moving", "fixed"]];
  const windows = sides.map(
    (side) => `${side} scan level ${+state[`${side}Level`]}, width ${Math.max(state[`${side}Width`], 1)} HU`,
  );
  return [
    `Image: ${image}.`,
    `Window: ${windows.join("; ")}.`,
    state.shown.size && `Contours: ${WHEN_TEXTS[state.when]}.`,
    state.map !== "none" && `Map: ${MAP_TEXTS[state.map]}.`,
  ]
    .filter(Boolean)
    .join(" ");
}

/** Describe the LPS `position` and the values of the volumes there. */
function describeValues({ scans, backdrops, maps, dose, coarseDose, doseLegend }, state, position) {
  // A value at the top of a volume's table was clipped, and is only a lower bound.
  const describeClipped = (name, volume, digits, unit) => {
    const value = volume?.sampleNearest(position);
    return (
      value !== undefined && `${name} ${value.toFixed(digits)} ${unit}${value === volume.values[255] ? " or more" : ""}`
    );
  };
  const doseValue = dose?.sampleNearest(position) ?? coarseDose?.sampleNearest(position),
    jacobian = maps.jacobian.sampleNearest(position);
  return [
    `${position.map((mm, axis) => `${"LPS"[axis]} ${mm.toFixed(1)}`).join(", ")} mm`,
    describeClipped("moving scan", scans.moving, 0, "HU"),
    describeClipped("fixed scan", scans[state.when], 0, "HU") ||
      describeClipped("fixed scan", backdrops[state.when], 0, "HU"),
    isDeformedCtVisible(state) && describeClipped("deformed CT", scans.deformed, 0, "HU"),
    doseValue !== undefined && `dose ${doseValue.toFixed(1)} ${doseLegend.unit}`,
    describeClipped("uncertainty", maps.uncertainty, 1, "mm"),
    jacobian !== undefined && `Jacobian ${jacobian.toFixed(2)}`,
    !maps.seen.sampleNearest(position) && "not imaged by both scans",
  ]
    .filter(Boolean)
    .join(" · ");
}
