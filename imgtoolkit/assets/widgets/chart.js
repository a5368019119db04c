// Draws a chart from the curves that Python's `Chart` describes, so that hovering, zooming,
// smoothing and the log scale need no kernel.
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

function numberText(value, digits = 4) {
  const size = Math.abs(value);
  if (!Number.isFinite(value)) return String(value);
  const isLong = size > 0 && (size < 1e-3 || size >= 1e7);
  return isLong ? rounded(value, digits).toExponential() : String(rounded(value, digits));
}

function ticksOf({ low, high, log }, most) {
  if (log && high / low > 30) {
    const [first, last] = [Math.ceil(Math.log10(low)), Math.floor(Math.log10(high))];
    const step = Math.floor((last - first) / most) + 1;
    return Array.from({ length: Math.floor((last - first) / step) + 1 }, (_, i) => 10 ** (first + i * step));
  }
  const decade = 10 ** Math.floor(Math.log10((high - low) / most));
  const step = [1, 2, 5, 10].map((n) => n * decade).find((s) => (high - low) / s <= most);
  const [first, last] = [Math.ceil(low / step - 1e-9), Math.floor(high / step + 1e-9)];
  return Array.from({ length: Math.max(0, last - first + 1) || 0 }, (_, i) => (first + i) * step);
}

function floatsOf(text) {
  const bytes = atob(text);
  const buffer = new Uint8Array(bytes.length);
  for (let i = 0; i < bytes.length; i++) buffer[i] = bytes.charCodeAt(i);
  return new Float32Array(buffer.buffer);
}

// The index of the first value that is not below `x`.
function indexAt(values, x) {
  let [low, high] = [0, values.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (values[middle] < x) low = middle + 1;
    else high = middle;
  }
  return low;
}

// A moving average without the bias towards zero. A weight means the same on a curve of any length.
function smoothed(curve, weight) {
  if (!curve.smooths || !weight) return curve.y;
  if (curve.weight !== weight) {
    const keep = weight ** Math.min(1, 200 / curve.y.length) * Math.min(1, curve.y.length / 40);
    let [sum, count] = [0, 0];
    curve.weight = weight;
    curve.smooth = curve.y.map((y) => {
      [sum, count] = [keep * sum + y, keep * count + 1];
      return sum / count;
    });
  }
  return curve.smooth;
}

// Of the points that share a pixel, only the lowest and the highest are drawn.
function pointsOf(xs, ys, x, y) {
  const [first, end] = [Math.max(0, indexAt(xs, x.low) - 1), Math.min(xs.length, indexAt(xs, x.high) + 1)];
  const stride = Math.ceil((end - first) / 700) || 1;
  const points = [];
  const add = (i) => points.push(
    `${(1000 * shareOf(x, xs[i])).toFixed(1)},${(1000 * clamp(1 - shareOf(y, ys[i]), -5, 6)).toFixed(0)}`,
  );
  for (let start = first; start < end; start += stride) {
    let [low, high] = [start, start];
    for (let i = start + 1; i < Math.min(end, start + stride); i++) {
      if (ys[i] < ys[low]) low = i;
      if (ys[i] > ys[high]) high = i;
    }
    add(Math.min(low, high));
    if (low !== high) add(Math.max(low, high));
  }
  return points.join(" ");
}

// Python fits the whole chart. A zoom or a log scale fits what is in view.
function fitted(spec, x, look) {
  const log = spec.y.log || (look.log && spec.loss);
  if (!look.zoom && log === spec.y.log) return spec.y;
  if (spec.shape || !spec.curves.length) return spec.y;
  const extent = (curves) => {
    let [low, high] = [Infinity, -Infinity];
    for (const curve of curves) {
      const ys = smoothed(curve, look.smoothing);
      for (let i = indexAt(curve.x, x.low); i < ys.length && curve.x[i] <= x.high; i++) {
        if (!log || ys[i] > 0) [low, high] = [Math.min(low, ys[i]), Math.max(high, ys[i])];
      }
    }
    return low <= high && Number.isFinite(high) && [low, high];
  };
  const range = (!log && extent(spec.curves.filter((curve) => curve.sound))) || extent(spec.curves);
  if (!range) return spec.y;
  const [low, high] = range;
  if (log) return { low: low / 1.15, high: high * 1.15, log };
  const room = 0.08 * (high - low) || 0.05 * Math.abs(high) || 0.5;
  return { low: low - room, high: high + room, log };
}

const percent = (share) => `${(100 * share).toFixed(2)}%`;
const GRID = 'stroke="#888" stroke-opacity=".22"';
const rule = (share, look) => `<line x1="${percent(share)}" x2="${percent(share)}" y2="100%" ${look}/>`;
const isInside = (share) => share >= -1e-6 && share <= 1 + 1e-6;

function marksOf(curve, ys, x, y) {
  const [first, end] = [indexAt(curve.x, x.low), indexAt(curve.x, x.high * (1 + 1e-6) + 1e-12)];
  const isDotted = curve.style === "dots" || end - first <= (curve.style === "marked" ? 60 : 0) || ys.length === 1;
  const [top, bottom] = [valueAt(y, 1), valueAt(y, 0)];
  const marks = [];
  for (let i = first, was = 0; i < end && marks.length < (isDotted ? 1500 : 30); i++) {
    const side = ys[i] > top ? 1 : ys[i] < bottom ? -1 : 0;
    if (side && side !== was) {
      const place = `x="${percent(shareOf(x, curve.x[i]))}" y="${side > 0 ? 8 : "100%"}"`;
      marks.push(`<text ${place} text-anchor="middle" font-size="9" fill="${curve.color}">${side > 0 ? "▲" : "▼"}</text>`);
    } else if (!side && isDotted) {
      const place = `cx="${percent(shareOf(x, curve.x[i]))}" cy="${percent(1 - shareOf(y, ys[i]))}"`;
      const size = curve.style === "dots" ? 'r="1.8" opacity=".6"' : 'r="3.2"';
      const paint = curve.smooths ? 'fill="none" stroke' : "fill"; // a ring is a training loss
      marks.push(`<circle ${place} ${size} ${paint}="${curve.color}"/>`);
    }
    was = side;
  }
  return marks.join("");
}

function plot(pane, look) {
  const { spec } = pane;
  const x = look.zoom ? { ...spec.x, ...look.zoom } : spec.x;
  const y = fitted(spec, x, look);
  const { curves, ...plain } = spec;
  pane.dataset.pane = JSON.stringify({ ...plain, x, y });
  const parts = [];
  if (spec.shaded) {
    const [left, right] = spec.shaded.map((at) => clamp(shareOf(x, at), 0, 1));
    parts.push(`<rect x="${percent(left)}" width="${percent(right - left)}" height="100%" fill="#888" fill-opacity=".1"/>`);
  }
  for (const tick of ticksOf(y, Math.max(spec.height < 90 ? 3 : 5, Math.floor(spec.height / 30)))) {
    const down = percent(1 - shareOf(y, tick));
    parts.push(`<line x2="100%" y1="${down}" y2="${down}" ${GRID}/>`);
    parts.push(`<text x="-6" y="${down}" dy="4" text-anchor="end">${numberText(tick)}</text>`);
  }
  const isWhole = !look.zoom && !x.log && x.high > 2;
  for (const tick of ticksOf(x, 8).filter((at) => !isWhole || Math.abs(at - Math.round(at)) < 1e-9)) {
    parts.push(rule(shareOf(x, tick), GRID));
    const place = `x="${percent(shareOf(x, tick))}" y="100%" dy="18" text-anchor="middle"`;
    if (spec.last) parts.push(`<text ${place}>${numberText(tick, 7)}</text>`);
  }
  if (spec.last) parts.push('<text class="itk-xlabel" x="50%" y="100%" dy="32" text-anchor="middle"></text>');
  parts.push('<line x2="100%" y1="100%" y2="100%" stroke="#888"/>');
  const dotted = 'stroke="#888" stroke-dasharray="2 3"';
  parts.push(...spec.borders.map((at) => shareOf(x, at)).filter(isInside).map((at) => rule(at, dotted)));
  if (spec.cursor !== null && isInside(shareOf(x, spec.cursor))) {
    parts.push(rule(shareOf(x, spec.cursor), 'stroke="#888"'));
  }
  const [lines, marks] = [[], []];
  for (const curve of [...curves].reverse()) {
    const line = (ys, stroke, role) => lines.push(
      `<polyline points="${pointsOf(curve.x, ys, x, y)}" fill="none" stroke="${curve.color}" ${stroke} ` +
      `vector-effect="non-scaling-stroke" stroke-linejoin="round" data-role="${role}"/>`,
    );
    const ys = smoothed(curve, look.smoothing);
    if (ys !== curve.y && curve.style !== "faint") line(curve.y, 'stroke-width="1" opacity=".22"', "raw");
    line(ys, curve.stroke, curve.role);
    marks.push(marksOf(curve, ys, x, y));
  }
  const box = 'viewBox="0 0 1000 1000" preserveAspectRatio="none" style="overflow:hidden"';
  pane.innerHTML = `${parts.join("")}<svg ${box}>${lines.join("")}</svg>${marks.join("")}`;
  pane.querySelector(".itk-xlabel")?.append(spec.xlabel);
}

// Each curve's point that is nearest the pointer, the nearest first.
function readingsAt(pane, event, look) {
  const [at, { x, y }] = [pointedAt(pane, event), JSON.parse(pane.dataset.pane)];
  const { width, height } = pane.getBoundingClientRect();
  const readings = pane.spec.curves.flatMap((curve) => {
    const next = Math.min(curve.x.length - 1, indexAt(curve.x, at.x));
    const i = next > 0 && at.x - curve.x[next - 1] < curve.x[next] - at.x ? next - 1 : next;
    const across = width * (shareOf(x, curve.x[i]) - shareOf(x, at.x));
    const isOver = (at.x >= curve.x[0] && at.x <= curve.x.at(-1)) || Math.abs(across) < 12;
    if (i < 0 || !isOver) return [];
    const smooth = smoothed(curve, look.smoothing)[i];
    const down = height * (clamp(shareOf(y, smooth), 0, 1) - shareOf(y, at.y));
    return [{ curve, x: curve.x[i], y: curve.y[i], smooth, distance: Math.hypot(across, down) }];
  });
  return readings.sort((a, b) => a.distance - b.distance);
}

parts.push((view) => {
  const { model, el } = view;
  const look = { smoothing: 0.8, log: false, zoom: null };
  const make = (html) => Object.assign(document.createElement("div"), { innerHTML: html }).firstChild;
  const tip = make('<div class="itk-tip" role="tooltip" hidden></div>');
  const hair = make('<div class="itk-hair" hidden></div>');
  const tools = make(
    '<div class="itk-tools"><span>Drag across a chart to zoom.</span>' +
    '<button class="itk-plain" data-look="zoom">Reset zoom</button>' +
    '<label>Smoothing <input data-look="smoothing" type="range" min="0" max="0.99" step="0.01" value="0.8"></label>' +
    '<label><input data-look="log" type="checkbox"> Log loss</label></div>',
  );
  const control = (name) => tools.querySelector(`[data-look=${name}]`);
  let panes = [];
  let pressed, hovered, picking;

  function plotAll() {
    panes.forEach((pane) => plot(pane, look));
    control("zoom").hidden = !look.zoom;
    tools.firstChild.hidden = Boolean(look.zoom);
    view.afterPlotting.forEach((step) => step());
  }

  view.afterDrawing.push(() => {
    const before = panes[0]?.spec.xlabel;
    panes = [...el.querySelectorAll("[data-curves]")];
    for (const pane of panes) {
      const decoded = (curve) => ({ ...curve, x: floatsOf(curve.x), y: floatsOf(curve.y) });
      pane.spec = { ...JSON.parse(pane.dataset.pane), curves: JSON.parse(pane.dataset.curves).map(decoded) };
      pane.removeAttribute("data-curves");
    }
    if (!panes.length) return;
    const { x, xlabel } = panes[0].spec;
    if (xlabel !== before || look.zoom?.low >= x.high) look.zoom = null;
    const losses = panes.filter((pane) => pane.spec.loss);
    for (const name of ["smoothing", "log"]) control(name).parentNode.hidden = !losses.length;
    if (losses.length || el.querySelectorAll(".itk-chart").length === 1) el.querySelector(".itk-chart").prepend(tools);
    el.append(hair, tip);
    plotAll();
    if (hovered) hover(hovered);
  });
  tools.addEventListener("input", () => {
    Object.assign(look, { smoothing: Number(control("smoothing").value), log: control("log").checked });
    plotAll();
  });
  const resetZoom = () => look.zoom && ((look.zoom = null), plotAll(), true);
  control("zoom").addEventListener("click", resetZoom);
  el.addEventListener("dblclick", (event) => {
    clearTimeout(picking);
    if (resetZoom()) event.stopImmediatePropagation();
  });

  // Everything in a pane is redrawn under the pointer, so panes are found by their place.
  const paneAt = ({ clientX, clientY }) => panes.find((pane) => {
    const box = pane.getBoundingClientRect();
    return clientX >= box.left && clientX <= box.right + 8 && clientY >= box.top && clientY <= box.bottom;
  });

  function hover(event) {
    const pane = pressed?.pane ?? paneAt(event);
    hovered = pane && !view.busy && event;
    tip.hidden = hair.hidden = !hovered;
    if (!hovered) return;
    const frame = el.getBoundingClientRect();
    const all = [...pane.closest(".itk-chart").querySelectorAll("[data-pane]")];
    const [top, bottom] = [all[0].getBoundingClientRect().top, all.at(-1).getBoundingClientRect().bottom];
    const from = pressed?.clientX ?? event.clientX;
    hair.style.cssText = `left:${Math.min(from, event.clientX) - frame.left}px;top:${top - frame.top}px;` +
      `height:${bottom - top}px;width:${Math.abs(event.clientX - from)}px`;
    const readings = readingsAt(pane, event, look).slice(0, 8);
    tip.hidden = !readings.length || Boolean(pressed);
    tip.replaceChildren(...readings.map(({ curve, x, y, smooth }) => {
      const line = make(`<div><span style="color:${curve.color}">●</span> </div>`);
      const value = Object.assign(document.createElement("b"), { textContent: numberText(y) });
      const also = smooth === y ? "" : `, smoothed ${numberText(smooth)}`;
      line.append(`${curve.name} `, value, ` at ${pane.spec.xlabel} ${numberText(x, look.zoom || curve.x.length > 2000 ? 6 : 4)}${also}`);
      return line;
    }));
    const isLeft = event.clientX - frame.left > frame.width / 2;
    const left = event.clientX - frame.left + (isLeft ? -14 - tip.offsetWidth : 14);
    const down = clamp(event.clientY - frame.top + 10, 0, frame.height - tip.offsetHeight);
    tip.style.cssText = `left:${Math.max(0, left)}px;top:${down}px`;
  }
  el.addEventListener("pointermove", hover);
  el.addEventListener("pointerleave", () => (pressed = hovered = undefined, tip.hidden = hair.hidden = true));
  el.addEventListener("pointerdown", (event) => {
    const pane = !event.button && !event.target.dataset.handle && paneAt(event);
    pressed = pane ? { pane, clientX: event.clientX, ...pointedAt(pane, event) } : undefined;
  });
  el.addEventListener("pointerup", (event) => {
    if (!pressed) return;
    const { pane, clientX, x } = pressed;
    pressed = undefined;
    const whole = pane.spec.x;
    const [low, high] = [x, pointedAt(pane, event).x].map((at) => clamp(at, whole.low, whole.high)).sort((a, b) => a - b);
    if (Math.abs(event.clientX - clientX) <= 6) {
      const key = readingsAt(pane, event, look).find(({ curve }) => curve.key)?.curve.key;
      // In a zoomed chart, it may be the first click of the two that zoom out.
      const pick = () => model.send({ picked: x, curve: key ?? "" });
      clearTimeout(picking);
      if (pane.spec.picks && look.zoom) picking = setTimeout(pick, 400);
      else if (pane.spec.picks) pick();
    } else if (high - low > 1e-6 * high) {
      look.zoom = { low, high };
      plotAll();
    }
    hover(event);
  });
});
