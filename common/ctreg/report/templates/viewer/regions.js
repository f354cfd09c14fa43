// Keyboard access to the buttons of the flagged regions.

/**
 * Make each kind of region one tab stop, and move between regions with the arrow keys.
 * @param {HTMLInputElement} selectionField The form field that stores the selection.
 * @returns {(step: number) => void} A function that selects the next (1) or the previous (-1) region.
 */
function bindRegionButtons(selectionField) {
  const buttons = [...document.querySelectorAll("#regions button")];
  function selectNeighbor(index, step) {
    const button = buttons.at((index < 0 ? Math.min(step, 0) : index + step) % buttons.length);
    button?.focus({ preventScroll: true });
    button?.click();
  }
  buttons.forEach((button, index) => {
    button.tabIndex = button.value.endsWith(" 0") ? 0 : -1;
    button.onkeydown = ({ key }) => {
      const step = { ArrowRight: 1, ArrowLeft: -1 }[key];
      if (step) selectNeighbor(index, step);
      return !step;
    };
  });
  return (step) =>
    selectNeighbor(
      buttons.findIndex(({ value }) => value === selectionField.value),
      step,
    );
}
