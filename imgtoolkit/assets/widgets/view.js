// Shows the model's HTML, and reports a click on anything that has a `data-key`.
parts.push((view) => {
  const { model, el } = view;
  const focusable = "[data-key], [data-path], [data-handle], [data-look]";
  const nameOf = ({ dataset }) => dataset.key ?? dataset.path ?? dataset.handle ?? dataset.look;
  let latest = 0;

  view.draw = async () => {
    const turn = ++latest;
    const next = document.createElement("div");
    next.innerHTML = model.get("html");
    // Decoded first, images do not flicker.
    await Promise.allSettled([...next.querySelectorAll("img")].map((image) => image.decode()));
    if (turn !== latest || view.paused) return;
    const summaries = (root) => [...root.querySelectorAll("summary")];
    const open = new Map(summaries(el).map((s) => [s.textContent, s.parentNode.open]));
    for (const { textContent, parentNode } of summaries(next)) {
      parentNode.open = open.get(textContent) ?? parentNode.open;
    }
    const focused = el.contains(document.activeElement) && document.activeElement;
    el.replaceChildren(next);
    view.afterDrawing.forEach((step) => step());
    if (focused) {
      const all = [...el.querySelectorAll(focusable)];
      (all.find((one) => nameOf(one) === nameOf(focused)) ?? all[0])?.focus({ preventScroll: true });
    }
  };

  async function copy(button) {
    const code = el.querySelector("pre");
    try {
      await navigator.clipboard.writeText(code.textContent);
      button.textContent = "Copied";
    } catch {
      // A page that is neither local nor on HTTPS has no clipboard.
      getSelection().selectAllChildren(code);
      button.textContent = "Press Ctrl+C";
    }
    setTimeout(() => (button.textContent = "Copy"), 2500);
  }

  // A click needs the same element under the press and the release.
  const goOn = () => setTimeout(() => {
    view.paused = view.busy;
    if (model.get("html") !== pressedOn) view.draw();
  });
  let pressedOn;
  el.addEventListener("pointerdown", () => {
    [view.paused, pressedOn] = [true, model.get("html")];
    const released = new AbortController();
    for (const type of ["pointerup", "pointercancel"]) {
      addEventListener(type, () => (released.abort(), goOn()), { signal: released.signal });
    }
  });
  el.addEventListener("click", ({ target }) => {
    const keyed = target.closest("[data-key]");
    if (keyed) model.send({ key: keyed.dataset.key });
    else if (target.matches(".itk-copy")) copy(target);
  });
  el.classList.add("jp-RenderedHTMLCommon", "itk-content");
  model.on("change:html", view.draw);
  view.draw();
});
