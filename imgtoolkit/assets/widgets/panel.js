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

// Keys typed into a control must not reach the notebook's one-letter shortcuts. JupyterLab's match
// the focused element itself, so that needs a mark. Other front ends take what bubbles up to them.
const isForNotebook = ({ key, ctrlKey, metaKey, shiftKey }) => ctrlKey || metaKey || (shiftKey && key === "Enter");
const stopKey = (event) => isForNotebook(event) || event.stopPropagation();

function keepKeys(event) {
  const panel = event.target.closest?.(".itk-panel");
  if (!panel) return;
  event.target.toggleAttribute("data-lm-suppress-shortcuts", !isForNotebook(event));
  panel.onkeydown = panel.onkeyup = panel.onkeypress = stopKey;
}

// The page asks for updates, since some front ends drop those that a thread sends. The answer says
// when to ask again. A kernel that is busy with a cell has only one question waiting.
function askForUpdates(model, el) {
  let timer;
  const ask = () => {
    const isInner = el.closest(".itk-panel")?.parentElement?.closest(".itk-panel");
    try {
      if (el.isConnected && !isInner && !document.hidden) return model.send({ poll: true });
    } catch {
      // The kernel is gone, or is reconnecting.
    }
    timer = setTimeout(ask, 2000);
  };
  const answered = ({ wait }) => {
    if (!wait) return;
    clearTimeout(timer);
    timer = setTimeout(ask, 1000 * wait);
  };
  model.on("msg:custom", answered);
  timer = setTimeout(ask, 300);
  return () => (clearTimeout(timer), model.off("msg:custom", answered));
}

function ignoreSecondClick(event) {
  if (event.detail > 1 && event.target.closest?.(".itk-once")) event.stopPropagation();
}

parts.push(({ model, el }) => {
  const stopAsking = askForUpdates(model, el);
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
    stopAsking();
    model.send({ shown: -1 });
  };
});
