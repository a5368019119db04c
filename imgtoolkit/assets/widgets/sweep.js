// A click on a sweep chooses the rate under it. If the layers were watched, so that a diagram
// follows the pointer, its place is reported a few times a second.
parts.push(({ model, el }) => {
  el.classList.add("itk-sweep");
  el.addEventListener("click", (event) => {
    const pane = event.target.closest("[data-pane]");
    if (pane) model.send({ lr: rounded(pointedAt(pane, event).x, 2) });
  });
  let pointed = null;
  let sent = null;
  const timer = setInterval(() => {
    if (pointed !== sent) model.send({ pointed: (sent = pointed) });
  }, 120);
  el.addEventListener("pointermove", (event) => {
    const pane = event.target.closest("[data-watched] [data-pane]");
    pointed = pane ? rounded(pointedAt(pane, event).x, 2) : null;
  });
  el.addEventListener("pointerleave", () => (pointed = null));
  return () => clearInterval(timer);
});
