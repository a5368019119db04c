// Handles on the planned learning rate. A drag is drawn here, so it is smooth however busy the
// kernel is. The kernel hears of it once, at the end, and its answer replaces this preview.

// The curve of Python's `Shape.schedule`.
function rateAt(shape, at) {
  const { kind, lr, warm, pct_start: turn, final_lr: last, knots, lrs } = shape;
  const ease = (from, to, share) => to + ((from - to) * (1 + Math.cos(Math.PI * share))) / 2;
  const riseAndFall = (first, turn) =>
    at < turn || turn === 1 ? ease(first, lr, at / turn) : ease(lr, last, (at - turn) / (1 - turn));
  const curves = {
    "flat, then cosine": () => riseAndFall(lr, turn),
    "one cycle": () => riseAndFall(lr / 25, turn),
    cosine: () => riseAndFall(lr, 0),
    linear: () => lr + (last - lr) * at,
    constant: () => lr,
    points: () => {
      const i = Math.max(1, knots.findIndex((knot) => knot >= at));
      return lrs[i - 1] + ((lrs[i] - lrs[i - 1]) * (at - knots[i - 1])) / (knots[i] - knots[i - 1]);
    },
  };
  return curves[kind]() * (warm ? Math.min(1, 0.01 + (0.99 * at) / warm) : 1);
}

// Each handle has a place, and a `move` that gives the settings for another place.
function handlesOf(shape) {
  const { kind, knots, lrs } = shape;
  const peak = (lr) => Math.max(lr, 1e-10);
  if (kind === "points") {
    return knots.map((knot, i) => {
      const inner = i > 0 && i < knots.length - 1;
      const move = (at, lr) => ({
        knots: knots.with(i, inner && at > knots[i - 1] && at < knots[i + 1] ? at : knot),
        lrs: lrs.with(i, lr),
      });
      return { name: `Point ${i + 1}`, at: knot, lr: lrs[i], move };
    });
  }
  const turns = kind === "flat, then cosine" || kind === "one cycle";
  const handles = [
    turns
      ? { at: shape.pct_start, move: (at, lr) => ({ pct_start: at, lr: peak(lr) }) }
      : { at: kind === "constant" ? 0.5 : 0, move: (_, lr) => ({ lr: peak(lr) }) },
  ];
  Object.assign(handles[0], { name: "Peak", lr: shape.lr });
  if (kind !== "constant") {
    handles.unshift({ name: "End", at: 1, lr: shape.final_lr, move: (_, lr) => ({ final_lr: lr }) });
  }
  if (shape.warm) {
    const move = (at) => ({ warm: at });
    handles.unshift({ name: "Warm-up", at: shape.warm, lr: rateAt(shape, shape.warm), move });
  }
  return handles;
}

parts.push((view) => {
  const { model, el } = view;
  let pane, data, dragged, timer, awaited;

  function add(tag, attributes) {
    const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
    return pane.appendChild(node);
  }
  const across = (at) => shareOf(data.x, data.from + at * (data.to - data.from));
  const down = (lr) => 1 - shareOf(data.y, lr);
  const named = (name) => handlesOf(data.shape).find((handle) => handle.name === name);

  function place() {
    for (const { name, at, lr } of handlesOf(data.shape)) {
      const circle =
        pane.querySelector(`[data-handle="${name}"]`) ??
        add("circle", { "data-handle": name, "aria-label": name, role: "slider", tabindex: 0, r: 7 });
      circle.style.display = isInside(across(at)) || dragged ? "" : "none";
      circle.setAttribute("cx", `${100 * across(at)}%`);
      circle.setAttribute("cy", `${100 * clamp(down(lr), -0.15, 1)}%`);
      circle.setAttribute("aria-valuenow", lr);
      circle.setAttribute("aria-valuetext", `${rounded(lr, 3)} at ${Math.round(100 * at)}%`);
    }
  }

  function preview(name, change) {
    view.paused = view.busy = true;
    clearTimeout(timer);
    data.shape = { ...data.shape, ...change };
    data.changed = Object.keys(change);
    const points = Array.from({ length: 201 }, (_, i) => {
      const y = clamp(down(rateAt(data.shape, i / 200)), -5, 6);
      return `${(1000 * across(i / 200)).toFixed(1)},${(1000 * y).toFixed(0)}`;
    });
    pane.querySelector('[data-role="plan"]').setAttribute("points", points.join(" "));
    place();
    const circle = pane.querySelector(`[data-handle="${name}"]`);
    const label = pane.querySelector(".itk-readout") ?? add("text", { class: "itk-readout" });
    const onLeft = across(named(name).at) > 0.7;
    label.textContent = circle.getAttribute("aria-valuetext");
    for (const [key, value] of Object.entries({
      x: circle.getAttribute("cx"),
      y: circle.getAttribute("cy"),
      dx: onLeft ? -12 : 12,
      dy: -8,
      "text-anchor": onLeft ? "end" : "start",
    })) label.setAttribute(key, value);
  }

  function goOn() {
    clearTimeout(timer);
    awaited = undefined;
    view.paused = view.busy = false;
    view.draw();
  }

  // Drawings that were already on their way would flick the curve back.
  function commit() {
    awaited = `turn-${Math.random()}`;
    model.send({ shape: data.shape, changed: data.changed, from: data.start, turn: awaited });
    timer = setTimeout(goOn, 8000);
  }
  model.on("change:html", () => awaited && !dragged && model.get("html").includes(awaited) && goOn());

  function pointed(event) {
    const { x, y } = pointedAt(pane, event);
    const at = clamp((x - data.from) / (data.to - data.from), 0, 1);
    return [Number(at.toFixed(2)), rounded(Math.max(y, 0), 2)];
  }

  view.afterPlotting.push(() => {
    pane = [...el.querySelectorAll("[data-pane]")].find((p) => JSON.parse(p.dataset.pane).shape);
    data = pane && JSON.parse(pane.dataset.pane);
    if (pane) place();
  });
  el.addEventListener("pointerdown", (event) => {
    const name = event.target.dataset.handle;
    if (!name || event.button) return;
    dragged = { name, x: event.clientX, y: event.clientY, ...named(name) };
    event.target.setPointerCapture(event.pointerId);
  });
  el.addEventListener("pointermove", (event) => {
    if (!dragged) return;
    // A value stays as it was typed until the pointer really moves its way.
    const [at, lr] = pointed(event);
    const sideways = Math.abs(event.clientX - dragged.x) > 3;
    const upright = Math.abs(event.clientY - dragged.y) > 3;
    if (!(dragged.moved ||= sideways || upright)) return;
    const { name } = dragged;
    preview(name, named(name).move(sideways ? at : dragged.at, upright ? lr : dragged.lr));
  });
  el.addEventListener("lostpointercapture", () => {
    if (dragged?.moved) commit();
    dragged = undefined;
  });
  el.addEventListener("keydown", (event) => {
    const name = event.target.dataset.handle;
    const [sideways, factor] =
      { ArrowLeft: [-0.01, 1], ArrowRight: [0.01, 1], ArrowUp: [0, 1.1], ArrowDown: [0, 1 / 1.1] }[
        event.key
      ] ?? [];
    if (!name || !factor) return;
    event.preventDefault();
    const { at, lr, move } = named(name);
    const higher = lr ? rounded(lr * factor, 2) : factor > 1 ? rounded(data.y.high / 100, 1) : 0;
    const further = clamp(Number((at + sideways).toFixed(2)), 0, 1);
    preview(name, sideways ? move(further, lr) : move(at, higher));
    timer = setTimeout(commit, 300);
  });
  el.addEventListener("dblclick", (event) => {
    if (data?.shape?.kind !== "points" || !pane.contains(event.target)) return;
    const [at, lr] = pointed(event);
    const { knots, lrs } = data.shape;
    const i = knots.findIndex((knot) => knot >= at);
    if (event.target.dataset.handle || knots[i] === at) return;
    preview(`Point ${i + 1}`, { knots: knots.toSpliced(i, 0, at), lrs: lrs.toSpliced(i, 0, lr) });
    commit();
  });
  return () => clearTimeout(timer);
});
