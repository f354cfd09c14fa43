// Interaction with the dose-volume histograms (DVHs): isolation of one structure, and a readout at the pointer.

for (const section of document.querySelectorAll(".histograms")) {
  const svg = section.querySelector("svg"),
    ruler = svg.querySelector(".ruler"),
    { top: maxDose, unit } = section.dataset;
  const curves = [...svg.querySelectorAll("polyline")],
    buttons = [...section.querySelectorAll("[data-alone]")];
  const { width, height } = svg.querySelector(".plot").getBBox();
  let isolatedId;
  for (const button of buttons) {
    button.onclick = () => {
      isolatedId = isolatedId === button.dataset.alone ? undefined : button.dataset.alone;
      svg
        .querySelectorAll("[data-id]")
        .forEach((element) =>
          element.classList.toggle("faint", isolatedId !== undefined && element.dataset.id !== isolatedId),
        );
      buttons.forEach((otherButton) =>
        otherButton.setAttribute("aria-pressed", otherButton.dataset.alone === isolatedId),
      );
    };
  }
  svg.onpointermove = (event) => {
    const pointer = new DOMPoint(event.clientX, event.clientY).matrixTransform(svg.getScreenCTM().inverse());
    const getCurvePoint = ({ points }) =>
      points[Math.round(Math.min(Math.max(pointer.x / width, 0), 1) * (points.length - 1))];
    const getVerticalDistance = (curve) => Math.abs(getCurvePoint(curve).y - pointer.y);
    if (!curves.some((curve) => isolatedId === undefined || curve.dataset.id === isolatedId)) return;
    const id =
      isolatedId ??
      curves.reduce((nearest, curve) => (getVerticalDistance(curve) < getVerticalDistance(nearest) ? curve : nearest))
        .dataset.id;
    const structureCurves = curves.filter((curve) => curve.dataset.id === id),
      { x } = getCurvePoint(structureCurves[0]);
    const volumeLabels = structureCurves.map(
      (curve) => `${(100 * (1 - getCurvePoint(curve).y / height)).toFixed(1)} % ${curve.dataset.when}`,
    );
    ruler.setAttribute("d", `M${x} 0v${height}`);
    const name = buttons.find((button) => button.dataset.alone === id).textContent;
    section.querySelector("output").textContent =
      `${name}, at ${((x / width) * maxDose).toFixed(1)} ${unit} or more: ${volumeLabels.join(", ")}`;
  };
}
