// The viewer's form. It is the only store of the display state, so the panes cannot disagree with it.

/** The level and width in HU of each window preset. */
const WINDOW_PRESETS = { wide: [-150, 1700], lung: [-550, 1200], bone: [450, 1500] };

class Controls {
  constructor(form, data) {
    Object.assign(this, { form, data, fields: form.elements });
    this.structureCheckboxes = [...form.querySelectorAll("[name=shown]")];
  }

  /** The form's values by name. `shown` is the set of the visible structures' IDs. */
  get state() {
    const values = new FormData(this.form);
    return { ...Object.fromEntries(values), shown: new Set(values.getAll("shown").map(Number)) };
  }

  /** Set both scans' level and width from the selected preset. */
  applyPreset() {
    const preset = this.fields.preset.value;
    for (const side of preset === "free" ? [] : ["fixed", "moving"]) {
      [this.fields[`${side}Level`].value, this.fields[`${side}Width`].value] =
        WINDOW_PRESETS[preset] ?? this.data.softWindows[side];
    }
  }

  /** Add `level` and `width`, in HU, to the fixed window if only the fixed scan is displayed, else to the moving one. */
  adjustWindow(level, width) {
    const side = isFixedOnly(this.state) ? "fixed" : "moving";
    this.fields[`${side}Level`].value = Math.round(+this.fields[`${side}Level`].value + level);
    this.fields[`${side}Width`].value = Math.max(Math.round(+this.fields[`${side}Width`].value + width), 10);
    this.fields.preset.value = "free";
  }

  /** Switch between the linear registration and the deformable one. */
  toggleBeforeAfter() {
    this.fields.when.value = this.fields.when.value === "after" ? "before" : "after";
  }

  /** Display only the structure `id`, or all structures if it is already isolated. Return whether to navigate to it. */
  toggleIsolation(id) {
    const wasIsolated = this.structureCheckboxes.every((checkbox) => checkbox.checked === (checkbox.value === id));
    this.structureCheckboxes.forEach((checkbox) => (checkbox.checked = wasIsolated || checkbox.value === id));
    return !wasIsolated || this.structureCheckboxes.length === 1;
  }

  /** Update the color legend for the selected map. */
  updateLegend() {
    const scale = getMapScales(this.data)[this.fields.map.value],
      legend = this.form.querySelector("#scale");
    legend.hidden = !scale;
    if (!scale) return;
    const [low, bar, high] = legend.children;
    [low.textContent, high.textContent] = scale.labels;
    bar.style.background = `linear-gradient(to right, ${scale.colors.map((color) => `rgb(${color})`)})`;
  }
}
