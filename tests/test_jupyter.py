"""The tour and the workbench in real JupyterLab, in headless Chromium."""

import nbformat
import pytest
from lab import running_lab, until
from nbconvert import HTMLExporter
from playwright.sync_api import expect

pytestmark = pytest.mark.browser
expect.set_options(timeout=60_000)

SET_UP = """
import time, torch, imgtoolkit as itk
from torch import nn

class Slowly(itk.Callback):
    pause = 0.0
    def after_step(self, learn):
        time.sleep(self.pause)
    def after_epoch(self, learn):
        if not self.pause:
            print("my own print")

def learner(*callbacks):
    torch.manual_seed(0)
    body = nn.Sequential(nn.Conv2d(3, 8, 5, 3), nn.BatchNorm2d(8), nn.ReLU())
    model = nn.Sequential(body, nn.Flatten(), nn.Linear(512, 10))
    return itk.Learner(model, itk.sample_data(), optimizer="adamw", seed=0, callbacks=callbacks)

learner(slowly := Slowly()).fit(2, 0.003)
slowly.pause = 0.1
learn = learner(slowly)
"""


def pictures(place):
    """How many pictures are really shown: decoded, and not hidden."""
    script = "images => images.filter(image => image.naturalWidth && image.offsetWidth).length"
    return place.locator("img").evaluate_all(script)


@pytest.mark.timeout(900)
def test_the_tour_runs_and_shows_its_pictures(chromium, tmp_path):
    with running_lab(chromium, tmp_path) as lab:
        lab.open("imgtoolkit-tour.ipynb")
        lab.command("notebook:run-all-cells")
        errors = lab.page.locator('[data-mime-type="application/vnd.jupyter.error"]')
        assert errors.all_inner_texts() == [] and lab.value("scores['accuracy']") > 0.6
        expect(lab.page.get_by_role("tab", name="Find LR")).to_be_visible()
        for code, least in [
            ("data.show_batch()", 16),
            ("learn.lr_find", 1),
            ("itk.flat_then_cosine", 1),
            ("learn.fit(", 1),
        ]:
            assert pictures(lab.page.locator(".jp-CodeCell", has_text=code).first) >= least, code
        diagram = lab.page.locator(".jp-CodeCell", has_text="itk.draw(").locator(".jp-OutputArea")
        expect(diagram.locator("svg text", has_text="Mish").first).to_be_visible()
        assert lab.outside_requests == []


def drag(page, label, pixels):
    handle = page.locator(".widget-slider:visible", has_text=label).locator(".noUi-handle")
    handle.hover()
    box = handle.bounding_box()
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] / 2 + pixels, box["y"], steps=3)
    page.mouse.up()
    return handle


def choose_a_rate_and_a_schedule(lab):
    page = lab.page
    page.get_by_role("tab", name="Find LR").click()
    page.get_by_role("button", name="Run sweep").click()
    expect(page.locator("p:visible", has_text="Suggested learning rate")).to_be_visible()
    expect(page.get_by_text("ImageData:")).to_be_hidden()
    until(lambda: lab.value("bench.lr == bench.finder.sweep.suggestion"))
    place = lab.value(
        "(lambda axes: float(axes.figure.transFigure.inverted().transform("
        "axes.transData.transform((1e-3, 1)))[0]))(bench.finder.sweep.plot().axes[0])"
    )
    plot = page.locator('img[alt="Loss by learning rate"]:visible')
    plot.click(position={"x": place * plot.bounding_box()["width"], "y": 100})
    until(lambda: lab.value("bench.finder.lr") == pytest.approx(1e-3, rel=0.11))

    page.get_by_role("tab", name="Schedule").click()
    lab.value("setattr(bench.finder, 'lr', 0.00097)")  # between two of the slider's notches
    handle = drag(page, "pct_start", -70)
    until(lambda: lab.value("bench.plotter.pct_start.value") < 0.6)
    page.wait_for_timeout(500)
    dragged = lab.value("bench.plotter.pct_start.value")
    assert lab.value("bench.schedule(0)") == 0.00097
    handle.press("ArrowRight")
    until(lambda: lab.value("bench.plotter.pct_start.value") == pytest.approx(dragged + 0.01))
    expect(
        page.locator("pre:visible", has_text=lab.value("repr(bench.schedule)")).first
    ).to_be_visible()


def train_stop_and_resume(lab):
    page, steps = lab.page, "len(learn.history.step_rows)"
    page.get_by_role("tab", name="Train").click()
    page.get_by_role("button", name="Train", exact=True).click()
    until(lambda: lab.value(steps) >= 3)
    page.get_by_role("button", name="Stop", exact=True).click()
    expect(page.get_by_role("button", name="Resume")).to_be_enabled()
    assert 3 <= lab.value(steps) < 100 and not lab.value("learn.busy")
    lab.value("setattr(slowly, 'pause', 1e-9)")
    page.get_by_role("button", name="Resume").click()
    expect(page.get_by_text("finished", exact=True)).to_be_visible()
    assert lab.value("learn.history.steps.lr.equals(bench.schedule.table(100).lr)")
    lab.value("exec(bench.code, again := {'learn': learner()})")
    assert lab.value("torch.equal(again['learn'].model[2].weight, learn.model[2].weight)")


def explore(lab):
    page = lab.page
    page.get_by_role("tab", name="Network").click()
    page.locator(".itk-explorer-picture g[data-path^='0']").first.click()
    until(lambda: (lab.value("bench.network.selected") or "").startswith("0"))
    page.locator(".itk-explorer-picture g[data-path='0.1']").first.press("Enter")
    until(lambda: lab.value("bench.network.selected") == "0.1")
    expect(page.locator("[role=status]:visible", has_text="activations: mean")).to_be_visible()

    page.get_by_role("tab", name="Mistakes").click()
    page.get_by_role("button", name="Look at mistakes").click()
    page.locator('[data-key="1,1"]').click()
    until(lambda: lab.value("bench.mistakes.cell") == ("bag", "bag"))
    expect(page.locator("p:visible", has_text="Labelled bag, predicted bag")).to_be_visible()


def test_the_workbench_by_mouse_and_keyboard_then_without_a_kernel(chromium, tmp_path):
    cells = map(
        nbformat.v4.new_code_cell, [SET_UP, "bench = itk.workbench(learn, epochs=2)\nbench"]
    )
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    file = tmp_path / "bench.ipynb"
    nbformat.write(nbformat.v4.new_notebook(cells=list(cells), metadata=kernel), file)
    with running_lab(chromium, tmp_path) as lab:
        lab.open(file.name)
        lab.command("notebook:run-all-cells")
        first = lab.page.locator(".jp-OutputArea").first
        assert first.inner_text().count("my own print") == 2 and pictures(first) == 1
        choose_a_rate_and_a_schedule(lab)
        train_stop_and_resume(lab)
        explore(lab)
        expect(lab.page.locator(".itk-saved-copy")).to_be_hidden()
        lab.command("docmanager:save")

        lab.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
        lab.open(file.name)
        until(lambda: pictures(lab.page.locator(".itk-saved-copy")) >= 3 + 16)
        assert lab.outside_requests == []

    page = chromium.new_context(java_script_enabled=False, offline=True).new_page()
    page.set_content(HTMLExporter().from_filename(str(file))[0])
    expect(page.locator('img[alt="Loss by learning rate"]')).to_be_visible()
