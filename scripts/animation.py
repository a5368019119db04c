"""Record the README's animation of the workbench in real JupyterLab. Needs Chromium.

The fit is real, but waits for each frame, so the animation is the same on a slow machine.
"""

import io
import sys
import tempfile
from pathlib import Path

from PIL import Image

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests"))
from lab import lab_in_chromium, until  # noqa: E402

SET_UP = """import time, torch, imgtoolkit as itk

class Gate(itk.Callback):
    at = 0
    def after_step(self, learn):
        while len(learn.history.step_rows) >= self.at:
            time.sleep(0.05)

torch.manual_seed(0)
model = itk.XResNet(1, [1, 1], c_out=10, act_cls=itk.Mish, widths=[16, 32], stem_stride=2)
learn = itk.Learner(model, itk.sample_data(), seed=0, callbacks=[gate := Gate()], progress=False)"""
HEIGHT, CAPTION = 890, 40
OVERLAY = """([clip, height]) => document.body.insertAdjacentHTML("beforeend", `
    <div id="caption" style="position:fixed;z-index:9998;left:${clip.x}px;width:${clip.width}px;
        top:${clip.y + clip.height - height}px;font:600 18px/${height}px sans-serif;
        text-align:center;color:#fff;background:#1b3a57"></div>
    <svg id="pointer" height="26" style="position:fixed;z-index:9999;pointer-events:none">
        <path d="M1 1v19l5-4 4 8 3-1-4-8h7z" stroke="#fff" stroke-width="1.5"/></svg>`)"""


class Film:
    """Frames of the notebook's last cell, with a caption and the mouse pointer drawn in."""

    def __init__(self, lab):
        self.lab, self.page, self.frames, self.durations = lab, lab.page, [], []
        cell = self.page.locator(".jp-CodeCell").last.locator(".jp-InputArea-editor").bounding_box()
        self.clip = {"x": cell["x"] - 6, "y": cell["y"] - 6, "width": cell["width"] + 12}
        self.clip["height"] = HEIGHT + CAPTION
        self.page.evaluate(OVERLAY, [self.clip, CAPTION])

    def frame(self, seconds):
        png = self.page.screenshot(clip=self.clip)
        self.frames.append(Image.open(io.BytesIO(png)).convert("RGB"))
        self.durations.append(1000 * seconds)

    def say(self, text):
        self.page.locator("#caption").evaluate("(strip, text) => strip.textContent = text", text)

    def move(self, x, y):
        self.page.mouse.move(x, y)
        self.page.locator("#pointer").evaluate(
            "(arrow, [left, top]) => Object.assign(arrow.style, {left, top})", [f"{x}px", f"{y}px"]
        )

    def point_at(self, target):
        box = until(target.bounding_box)
        self.move(x := box["x"] + box["width"] / 2, y := box["y"] + box["height"] / 2)
        return x, y

    def click(self, target):
        self.point_at(target)
        target.click()

    def open_tab(self, name, caption):
        self.click(self.page.get_by_role("tab", name=name, exact=True))
        self.say(caption)

    def settle(self, text=None):
        """Wait for `text`, and until the page shows what the kernel knows."""
        if text:
            self.page.get_by_text(text).locator("visible=true").first.wait_for()
        self.lab.value("bench.sync() or bench.training.sync()")
        self.page.wait_for_timeout(1500)

    def train_to(self, *steps):
        for step in steps:
            self.lab.value(f"setattr(gate, 'at', {step})")
            done = f"len(learn.history.step_rows) >= {step} or not learn.busy"
            until(lambda done=done: self.lab.value(done))
            self.settle()
            self.frame(0.35)

    def save(self, path):
        """One palette serves all frames, so that each stores only what has changed."""
        width, height = self.frames[0].size
        strip = Image.new("RGB", (width, height * len(self.frames)))
        for place, frame in enumerate(self.frames):
            strip.paste(frame, (0, place * height))
        # The commonest colours are kept, or else the pale greys of large areas get a tint.
        common = sorted(strip.getcolors(1 << 24), reverse=True)[:48]
        palette = strip.quantize(207, Image.Quantize.MAXCOVERAGE)
        palette.putpalette([x for _, rgb in common for x in rgb] + palette.getpalette()[: 3 * 207])
        strip = strip.quantize(palette=palette, dither=Image.Dither.NONE)
        first, *rest = (
            strip.crop((0, top, width, top + height)) for top in range(0, strip.height, height)
        )
        first.save(path, save_all=True, append_images=rest, duration=self.durations, loop=0)


def record(lab, film):
    film.open_tab("Network", "See the network")
    film.settle("parameters")
    film.frame(2.2)

    film.open_tab("Find LR", "Find a learning rate")
    film.click(lab.button("Run sweep"))
    film.settle("Suggested learning rate")
    film.frame(2.2)

    film.open_tab("Train", "Train")
    film.settle()
    film.point_at(lab.button("Train"))
    film.frame(0.8)
    lab.press("Train")
    until(lambda: lab.value("learn.busy"))
    film.train_to(15, 30, 45, 60, 75, 90)

    film.say("Drag the schedule while it runs")
    x, y = film.point_at(lab.page.locator('[data-handle="Peak"]:visible'))
    film.frame(0.7)
    lab.page.mouse.down()
    for move in range(1, 8):
        film.move(x - 22 * move, y + 6 * move)
        film.frame(0.12)
    lab.page.mouse.up()
    film.settle()
    film.train_to(*range(110, 251, 20))
    until(lambda: not lab.value("setattr(gate, 'at', 999) or learn.busy"))
    film.settle("finished")
    film.frame(1.6)

    film.open_tab("Mistakes", "Look at its mistakes")
    film.settle("Highest loss")
    film.frame(2.8)


with tempfile.TemporaryDirectory() as scratch, lab_in_chromium(Path(scratch)) as lab:
    lab.write("film.ipynb", SET_UP, "bench = itk.workbench(learn)\nbench")
    lab.open("film.ipynb")
    lab.run(0, 1)
    lab.page.get_by_role("tab", name="Train", exact=True).wait_for()
    film = Film(lab)
    record(lab, film)
    film.save(ROOT / "docs/images/workbench.gif")
