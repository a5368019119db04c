// A run opens below the table and the curves, which may be out of sight. So the page goes there.
parts.push(({ model, el }) => {
  const reveal = ({ opened }) => {
    const panel = opened && el.closest(".itk-panel");
    if (!panel) return;
    // The workbench is drawn piece by piece, and the page can scroll only as far as it has grown.
    const growth = new ResizeObserver(() => panel.querySelector(".itk-opened").scrollIntoView({ block: "start" }));
    growth.observe(panel);
    setTimeout(() => growth.disconnect(), 4000);
    for (const type of ["wheel", "pointerdown", "keydown"]) addEventListener(type, () => growth.disconnect(), { once: true });
  };
  model.on("msg:custom", reveal);
  return () => model.off("msg:custom", reveal);
});
