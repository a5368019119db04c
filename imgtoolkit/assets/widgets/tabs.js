// A tab opens at once, in the page, so that it works while the kernel is busy. The style sheet
// shows the page of the one that is selected.
parts.push(({ model, el }) => {
  el.addEventListener("click", ({ target }) => {
    if (!target.matches("[role=tab]")) return;
    for (const tab of el.querySelectorAll("[role=tab]")) tab.ariaSelected = tab === target;
  });
  el.addEventListener("keydown", ({ target, key }) => {
    const next = { ArrowLeft: target.previousElementSibling, ArrowRight: target.nextElementSibling }[key];
    next?.focus();
    next?.click();
  });
});
