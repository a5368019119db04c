"""Layer health in the Network and Find LR tabs, in Python and in real JupyterLab."""

import pytest
from helpers import point_learner
from lab import running_lab, until
from playwright.sync_api import expect

import imgtoolkit as itk
from imgtoolkit.widgets.base import POLLER


def test_the_tabs_follow_the_watch_box_and_undo():
    learn = point_learner(optimizer="adamw")
    bench = itk.workbench(learn)
    with pytest.raises(ValueError, match="watch=True"):
        bench.network.color_by = "gradient"
    bench.finder.watch.value = True
    assert learn.watch and bench.network.color_by == "dead"
    bench.network.color_by, bench.network.selected = "gradient", "4"
    learn.fit(4)
    POLLER.sync()
    last = learn.history.layers.query("step == 23").set_index("layer")["gradient"].dropna()
    assert bench.network.diagram.frame.set_index("path")["value"].dropna().equals(last)
    learn.undo()
    POLLER.sync()
    assert bench.network.diagram.frame["value"].isna().all()
    bench.close()


SET_UP = """
import time, torch, imgtoolkit as itk
from torch import nn

class Gate(itk.Callback):
    "Holds the fit at a step, so that the test sees the middle of it on any machine."
    at = 3
    def after_step(self, learn):
        while learn.position.step == self.at:
            time.sleep(0.02)

def block(a, b):
    return nn.Sequential(nn.Conv2d(a, b, 3, 2), nn.GroupNorm(1, b), nn.ReLU())

torch.manual_seed(0)
body = nn.Sequential(block(3, 8), block(8, 16), block(16, 16))
body[1][1].bias.data.copy_(torch.tensor([-20] * 12 + [2] * 4))
model, gate = nn.Sequential(body, nn.Flatten(), nn.Linear(64, 10)), Gate()
learn = itk.Learner(model, itk.sample_data(), optimizer="adamw", watch=True, callbacks=[gate])
bench = itk.workbench(learn, epochs=3)
bench
"""


@pytest.mark.browser
def test_the_diagram_follows_a_fit_and_a_sweep(chromium, tmp_path):
    expect.set_options(timeout=120_000)
    with running_lab(chromium, tmp_path) as lab:

        def shown(text):
            return lab.page.get_by_text(text).locator("visible=true").first

        lab.write("health.ipynb", SET_UP, "")
        lab.open("health.ipynb")
        lab.run(0)
        lab.tab("Train")
        lab.press("Train")
        lab.tab("Network")
        expect(shown("dead units, at step 0")).to_be_visible()
        box = lab.page.locator("g[data-path]:visible", has_text="75%").first
        assert lab.value("learn.job") == "fit"
        box.click()
        expect(shown("0.1.2 in training")).to_be_visible()
        lab.value("setattr(gate, 'at', None)")
        until(lambda: lab.value("learn.run.status == 'finished' and not learn.busy"))
        expect(shown(f"at step {lab.value('max(learn.history.readings)')}")).to_be_visible()
        expect(lab.page.get_by_role("img", name="Histograms of the outputs")).to_be_visible()
        lab.page.locator(".itk-panel").first.screenshot(path=tmp_path / "network.png")

        lab.tab("Find LR")
        lab.field("Check with trial fits").uncheck()
        lab.type("Steps", "40")
        lab.press("Run sweep")
        expect(shown("The first layer to break is")).to_be_visible()
        pane = lab.page.locator("[data-watched] [data-pane]")
        pane.hover(position={"x": 1, "y": 50})
        expect(shown("at a rate of 1e-06")).to_be_visible()
        pane.hover(position={"x": pane.bounding_box()["width"] - 2, "y": 50})
        expect(
            shown(f"units, at a rate of {lab.value('max(learn.sweep.readings)'):.2g}")
        ).to_be_visible()
        lab.page.locator(".itk-panel").first.screenshot(path=tmp_path / "sweep.png")
        assert [error for error in lab.script_errors if "blob:" in error] == []
