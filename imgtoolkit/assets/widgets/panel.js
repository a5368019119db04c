// What a whole panel needs from the page. It draws nothing.

// After a reload, JupyterLab no longer knows which output a display id names. So the panel's saved
// copy is also written straight into the notebook, where the front end has one.
function updateSavedCopy(model) {
  const html = model.get("html");
  const mark = html.match(/itk-saved-\w{12}/)?.[0];
  const cells = model.widget_manager?.context?.model?.cells;
  for (const { outputs } of mark && cells ? cells : []) {
    for (let i = 0; i < (outputs?.length ?? 0); i++) {
      const old = [outputs.get(i).data["text/html"] ?? ""].flat().join("");
      if (old !== html && old.slice(0, 200).includes(mark)) {
        outputs.set(i, { output_type: "display_data", data: { "text/html": html }, metadata: {} });
      }
    }
  }
}

// Keys typed into a control must not reach the notebook's one-letter shortcuts. Those match the
// focused element itself, so that is what needs the mark.
function keepKeys({ target, key, ctrlKey, metaKey, shiftKey }) {
  const forNotebook = ctrlKey || metaKey || (shiftKey && key === "Enter");
  if (target.closest?.(".itk-panel")) {
    target.toggleAttribute("data-lm-suppress-shortcuts", !forNotebook);
  }
}

function ignoreSecondClick(event) {
  if (event.detail > 1 && event.target.closest?.(".itk-once")) event.stopPropagation();
}

parts.push(({ model }) => {
  const listening = new AbortController();
  const options = { capture: true, signal: listening.signal };
  addEventListener("keydown", keepKeys, options);
  addEventListener("click", ignoreSecondClick, options);
  let timer;
  const update = () => {
    clearTimeout(timer);
    timer = setTimeout(() => updateSavedCopy(model), 50);
  };
  model.on("change:html", update);
  update();
  model.send({ shown: 1 });
  return () => {
    listening.abort();
    model.send({ shown: -1 });
  };
});
