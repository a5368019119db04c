// The head of every view's module. The files joined after it add their `parts`.
const parts = [];

// Under load, anywidget gives up on a model after two seconds. It still draws, but never hears
// from the kernel again. So each one greets the kernel, which replaces any that stay deaf.
function initialize({ model }) {
  let timer;
  const complain = (wait) => {
    timer = setTimeout(() => {
      complain(Math.min(2 * wait, 60000));
      model.send({ deaf: true });
    }, wait);
  };
  model.on("msg:custom", () => clearTimeout(timer));
  model.send({ hello: true });
  complain(2000);
  return () => clearTimeout(timer);
}

function render({ model, el }) {
  const view = { model, el, afterDrawing: [], afterPlotting: [], paused: false };
  const cleanUps = parts.map((part) => part(view));
  el.classList.add("itk-started");
  return () => cleanUps.forEach((cleanUp) => cleanUp?.());
}

export default { initialize, render };
