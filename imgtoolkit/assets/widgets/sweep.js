// If a sweep's layers were watched, a diagram follows the pointer, whose place is reported a few
// times a second.
parts.push(({ model, el }) => {
  el.classList.add("itk-sweep");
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
