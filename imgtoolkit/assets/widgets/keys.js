// A key presses the button whose `aria-keyshortcuts` names it, and Enter sends a field's text.
parts.push(({ model, el }) => {
  const send = (field) => model.send({ key: field.dataset.field, text: field.value });
  el.addEventListener("keydown", (event) => {
    const { key, target } = event;
    if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
    if (target.matches("[data-field]")) {
      if (key === "Escape") el.querySelector("[data-path]").focus();
      else if (key === "Enter" && !event.shiftKey) send(target);
      return;
    }
    const name = CSS.escape(key ?? "");
    const control = el.querySelector(`[aria-keyshortcuts="${name}" i]`);
    if (!control) return;
    event.preventDefault();
    // A key that is held down may turn pages, but must not decide about images unseen.
    if (control.matches("[data-field]")) control.focus();
    else if (!event.repeat || key.startsWith("Arrow")) control.click();
  });
  el.addEventListener("click", ({ target }) => {
    if (target.matches("[data-send]")) send(el.querySelector("[data-field]"));
  });
});
