// Makes a diagram's boxes into buttons, and reports how wide its rows may be.
parts.push(({ model, el, afterDrawing }) => {
  afterDrawing.push(() => {
    const selected = el.querySelector("[data-selected]")?.dataset.selected;
    for (const box of el.querySelectorAll("g[data-path]")) {
      box.setAttribute("role", "button");
      box.setAttribute("tabindex", "0");
      box.setAttribute("aria-label", box.dataset.path);
      box.setAttribute("aria-pressed", box.dataset.path === selected);
    }
  });
  const choose = (event) => {
    const box = event.target.closest("g[data-path]");
    if (!box || (event.type === "keydown" && !["Enter", " "].includes(event.key))) return;
    event.preventDefault();
    event.stopPropagation();
    model.send({ path: box.dataset.path });
  };
  el.classList.add("itk-explorer-picture");
  el.addEventListener("click", choose);
  el.addEventListener("keydown", choose);

  const width = () => el.offsetWidth - 16; // the same with a scroll bar and without
  let timer;
  const observer = new ResizeObserver(() => {
    clearTimeout(timer);
    timer = setTimeout(() => el.offsetWidth && model.send({ width: width() }), 150);
  });
  observer.observe(el);
  return () => observer.disconnect();
});
