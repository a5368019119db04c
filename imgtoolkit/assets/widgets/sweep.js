// A click on a sweep chooses the rate under it.
parts.push(({ model, el }) => {
  el.classList.add("itk-sweep");
  el.addEventListener("click", (event) => {
    const pane = event.target.closest("[data-pane]");
    if (pane) model.send({ lr: rounded(pointedAt(pane, event).x, 2) });
  });
});
