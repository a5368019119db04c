// From a chart's pane to its values and back. Python's `Scale` writes the numbers.
const clamp = (value, low, high) => Math.min(high, Math.max(low, value));
const rounded = (value, digits) => Number(value.toPrecision(digits));

function shareOf({ low, high, log }, value) {
  const at = log ? (v) => Math.log(Math.max(v, 1e-300)) : (v) => v;
  return (at(value) - at(low)) / (at(high) - at(low));
}

function valueAt({ low, high, log }, share) {
  return log ? low * (high / low) ** share : low + share * (high - low);
}

function pointedAt(pane, event) {
  const { x, y } = JSON.parse(pane.dataset.pane);
  const box = pane.getBoundingClientRect();
  return {
    x: valueAt(x, (event.clientX - box.left) / box.width),
    y: valueAt(y, 1 - (event.clientY - box.top) / box.height),
  };
}
