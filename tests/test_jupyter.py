"""The tour and the workbench in real JupyterLab, in headless Chromium."""

import json

import numpy as np
import pytest
from lab import running_lab, until
from nbconvert import HTMLExporter
from playwright.sync_api import expect

from imgtoolkit.widgets.shapes import KINDS

pytestmark = [pytest.mark.browser, pytest.mark.timeout(900)]
expect.set_options(timeout=120_000)

# From step `gate.at` on, a fit takes a step only when it is asked to stop or to change,
# so that a test can act in the middle of it on any machine.
SET_UP = """
import time, torch, imgtoolkit as itk
from torch import nn

class Gate(itk.Callback):
    at = None
    def after_step(self, learn):
        asked = learn._timeline.jobs
        while self.at and len(learn.history.step_rows) >= self.at:
            if asked.stop or asked.replans:
                break
            time.sleep(0.02)

def learner(*callbacks, **options):
    torch.manual_seed(0)
    body = nn.Sequential(nn.Conv2d(3, 8, 5, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(0.1))
    model = nn.Sequential(body, nn.Flatten(), nn.Linear(512, 10))
    return itk.Learner(model, data, optimizer="adamw", seed=0, callbacks=callbacks, **options)

def repeats(code, learn, **options):
    exec(code, again := {"learn": learner(gate, progress=False, **options)})
    return torch.equal(again["learn"].model[2].weight, learn.model[2].weight)

data, gate = itk.sample_data(), Gate()
"""
BENCH = "bench = itk.workbench(learn, epochs=2)\nbench"
STEPS = "len(learn.history.step_rows)"


def pictures(place):
    """How many pictures are really shown: decoded, and not hidden."""
    script = "images => images.filter(image => image.naturalWidth && image.offsetWidth).length"
    return place.locator("img").evaluate_all(script)


@pytest.fixture(scope="module")
def server(chromium, tmp_path_factory):
    options = {"permissions": ["clipboard-read", "clipboard-write"]}
    with running_lab(chromium, tmp_path_factory.mktemp("lab"), **options) as lab:
        lab.write("bench.ipynb", SET_UP, "")
        yield lab
        assert lab.outside_requests == []


@pytest.fixture
def lab(server):
    """bench.ipynb, with its set-up run. The tests share its kernel, which is slow to start."""
    if "bench.ipynb" not in server.page.url:
        server.open("bench.ipynb")
    if not server.value("'gate' in globals()"):
        server.run(0)
    server.page.set_viewport_size({"width": 1060, "height": 1400})
    server.script_errors.clear()
    yield server
    server.value("setattr(gate, 'at', None) if 'gate' in globals() else None")
    server.command("docmanager:save")
    assert [error for error in server.script_errors if "blob:" in error] == []


def test_the_tour_runs_and_shows_its_pictures(server):
    lab = server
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
    assert lab.value("bench.lr == sweep.suggestion")
    assert lab.outside_requests == []
    lab.command("docmanager:save")
    lab.kernel("shutdown")


def shown(lab, text):
    return lab.page.get_by_text(text).locator("visible=true").first


def assert_status(lab, word):
    expect(lab.page.locator("b:visible", has_text=word).first).to_be_visible()


def handle(lab, name):
    return lab.page.locator(f'[data-handle="{name}"]:visible')


def planned_line(lab):
    points = lab.page.locator('.itk-panel [data-role="plan"]').get_attribute("points")
    return np.array([point.split(",") for point in points.split()], float)


def hold(lab, name, right, down):
    """Drag a handle, and do not let go."""
    handle(lab, name).hover()
    lab.page.mouse.down()  # which stops the redrawing
    box = until(handle(lab, name).bounding_box)
    lab.page.mouse.move(box["x"] + 8 + right, box["y"] + 8 + down, steps=3)


def train_until(lab, step):
    lab.value(f"setattr(gate, 'at', {step})")
    lab.press("Train")
    until(lambda: lab.value(STEPS) >= step)


def stop(lab, label="Stop", then="Resume"):
    lab.press(label)
    expect(lab.button(then)).to_be_enabled()
    lab.value("setattr(gate, 'at', None)")


def test_typed_values_and_overlays(lab, tmp_path):
    lab.value(f"learner(run_dir={str(tmp_path / 'past')!r}, progress=False).fit(1) and None")
    lab.run(f"%env HOME={tmp_path}\nplotter = itk.schedule_plotter()\nplotter")
    for label, text in {
        "Peak LR": "3e-4",
        "Final LR": "1.25e-6",
        "Warm-up": "5%",
        "pct_start": "0.725",
        "Momentum": "0.875",
        "Steps per epoch": "7",
        "Epochs": "3",
    }.items():
        lab.type(label, text)
    code = "(0.0003, pct_start=0.725, final_lr=1.25e-06, momentum=0.875), share=0.05)"
    expect(shown(lab, code)).to_be_visible()
    until(lambda: lab.value("len(plotter.curve)") == 21)
    lab.type("Peak LR", "0,3")
    expect(shown(lab, "'0,3' must be a number")).to_be_visible()
    expect(lab.field("Peak LR")).to_have_value("3e-4")

    lab.field("Overlay torch").select_option("OneCycleLR")
    lab.type("Overlay run", "~/past")
    lab.type("Epochs", "9")
    legend = lab.page.locator(".itk-content", has_text="Learning rate")
    expect(legend).to_contain_text("OneCycleLR past")
    until(lambda: lab.value("float(plotter.pinned['OneCycleLR'].epoch.max())") > 8.5)
    lab.field("Overlay torch").select_option("none")
    expect(legend).not_to_contain_text("OneCycleLR")

    lab.field("Kind").focus()
    lab.page.keyboard.type("tr")
    lab.page.keyboard.press("ArrowDown")
    until(lambda: lab.value("plotter.kind.value") == "one cycle")
    assert lab.page.locator(".jp-RawCell").count() == 0


def test_a_drag_is_drawn_without_the_kernel_as_the_kernel_then_draws_it(lab):
    lab.run("plotter = itk.schedule_plotter(lr=0.00097)\nplotter.warm.value = 0.1\nplotter")
    expect(handle(lab, "Peak")).to_be_visible()
    hold(lab, "Peak", -250, 0)
    lab.page.mouse.up()
    until(lambda: lab.value("plotter.pct_start.value") < 0.6)
    dragged = lab.value("plotter.pct_start.value")
    assert lab.value("plotter.schedule(0.2)") == 0.00097
    expect(lab.page.locator(".itk-readout")).to_have_count(0)
    handle(lab, "Peak").press("ArrowRight")
    until(lambda: lab.value("plotter.pct_start.value") == pytest.approx(dragged + 0.01))
    expect(lab.page.locator("pre:visible", has_text=lab.value("plotter.code"))).to_be_visible()

    for kind in reversed(KINDS):
        expect(lab.page.locator(".itk-readout")).to_have_count(0)
        before = planned_line(lab)
        lab.field("Kind").select_option(kind)
        until(lambda before=before: not np.array_equal(planned_line(lab), before))
        code, name = lab.value("plotter.code"), "Point 1" if kind == "points" else "Peak"
        hold(lab, name, 40, -10)
        top = json.loads(lab.page.locator("[data-pane]").first.get_attribute("data-pane"))["y"][
            "high"
        ]
        preview = (1 - planned_line(lab)[:, 1] / 1000) * top
        assert lab.value("plotter.code") == code
        lab.page.mouse.up()
        until(lambda code=code: lab.value("plotter.code") != code)
        real = lab.value("[plotter.schedule(i / 200) for i in range(201)]")
        assert preview == pytest.approx(real, abs=top / 500), kind


def test_sweep_steer_and_copy_the_code(lab):
    lab.run(f"learn = learner(gate)\n{BENCH}")
    lab.tab("Find LR")
    lab.field("Check with trial fits").uncheck()
    lab.press("Run sweep")
    expect(lab.page.locator("p:visible", has_text="Suggested learning rate")).to_be_visible()
    expect(lab.page.locator(".itk-panel").get_by_text("ImageData:")).to_be_hidden()
    assert lab.value("bench.lr == bench.finder.sweep.suggestion")
    tick = lab.page.locator(".itk-sweep text", has_text="0.001").first.bounding_box()
    lab.page.mouse.click(tick["x"] + tick["width"] / 2, tick["y"] - 100)
    until(lambda: lab.value("bench.finder.lr") == pytest.approx(1e-3, rel=0.11))

    lab.tab("Train")
    lab.value("setattr(gate, 'at', 10)")
    lab.button("Train").dblclick()
    until(lambda: lab.value(STEPS) >= 10)
    assert lab.value("len(learn.run.records)") == 1
    lab.run(BENCH)
    assert_status(lab, "training")
    expect(lab.page.locator("[role=alert]:visible")).to_have_count(0)
    hold(lab, "Peak", 0, 50)
    lab.page.mouse.up()
    until(lambda: lab.value("len(learn.run.fits[0].plans)") == 2)
    lowered = lab.value("bench.lr")
    assert lowered < 7e-4
    lab.press("Extend by 1")
    until(
        lambda: (
            lab.value("learn.run.fits[0].epochs") == 3
            and lab.value("learn.history.step_rows[-1][1]") == lowered
        )
    )
    stop(lab)
    stopped_at = lab.value(STEPS)
    assert 3 <= stopped_at < 100 and not lab.value("learn.busy")

    lab.press("Train")
    expect(shown(lab, "Fit 1 is unfinished")).to_be_visible()
    lab.press("Cancel")
    lab.tab("Schedule")
    lab.field("Kind").select_option("cosine")
    lab.type("Peak LR", "4e-3")
    expect(shown(lab, "schedule = itk.cosine(0.004")).to_be_visible()
    lab.value("globals().update(schedule=bench.schedule)")
    lab.tab("Train")
    lab.press("Resume")
    assert_status(lab, "finished")
    rest = f"learn.history.steps.lr[{stopped_at}:].tolist()"
    assert lab.value(f"{rest} == schedule.table({150 - stopped_at}).lr.tolist()")

    lab.type("Peak LR", "100")
    lab.press("Train")
    expect(lab.page.locator("[role=alert]:visible")).to_contain_text("far worse than it began")
    expect(lab.page.locator("b:visible", has_text="finished")).to_have_count(0)
    lab.press("Back to before this fit")
    expect(shown(lab, "fit 2 (undone)")).to_be_visible()
    expect(lab.field("Peak LR")).not_to_have_value("100")

    lab.type("Peak LR", "0.002")
    train_until(lab, 160)
    lab.press("Cool down now")
    expect(lab.field("Epochs")).to_have_value("1")
    lab.value("setattr(gate, 'at', None)")
    expect(shown(lab, "Fit 3 · finished")).to_be_visible()
    assert lab.value(f"{STEPS} == 200 and learn.history.step_rows[-1][1] < 1e-5")
    lab.type("Peak LR", "1e30")
    lab.press("Train")
    expect(shown(lab, "Fit 4 · diverged")).to_be_visible()
    expect(lab.page.locator("pre:visible", has_text="last good state")).to_be_visible()
    lab.press("Copy")
    copied = until(lambda: lab.page.evaluate("navigator.clipboard.readText()"))
    assert copied == lab.value("learn.code") and lab.value(f"repeats({copied!r}, learn)")


def test_a_fit_outlives_its_variable_its_cell_and_its_kernel(lab):
    lab.run(f"learn = learner(gate)\n{BENCH}")
    lab.tab("Train")
    train_until(lab, 3)
    lab.run(f"learn = learner(gate)\n{BENCH}")
    expect(shown(lab, "Another Learner in this kernel is training")).to_be_visible()
    stop(lab, "Stop it", "Resume it")
    lab.press("Resume it")
    expect(shown(lab, "Another Learner")).to_be_hidden()

    in_folder = f"learn = learner(gate, run_dir='runs/a', progress=False)\n{BENCH}"
    lab.run(
        f"gate.at = 60\n{in_folder}\ndisplay(bench)\nlearn.fit(2, itk.cosine(0.002))", wait=False
    )
    lab.tab("Train")
    expect(shown(lab, "epoch 2/2")).to_be_visible()
    expect(shown(lab, "interrupt the kernel to stop it")).to_be_visible()
    lab.kernel("interrupt")
    assert_status(lab, "stopped")
    lab.press("Resume")
    assert_status(lab, "training")
    lab.run(in_folder)
    assert_status(lab, "training")
    lab.press("Stop")
    expect(lab.button("Resume")).to_be_enabled()
    lab.press("Resume")
    assert_status(lab, "training")

    lab.kernel("restart")
    notice = "panel => getComputedStyle(panel, '::before').content"
    until(lambda: "lost its kernel" in lab.page.locator(".itk-panel").first.evaluate(notice))
    lab.run(0, in_folder)
    assert_status(lab, "stopped")
    expect(lab.field("Peak LR")).to_have_value("0.002")
    expect(shown(lab, "following cosine(0.002)")).to_be_visible()
    assert lab.page.locator('[aria-label="accuracy"] circle').count() == 1
    lab.press("Resume")
    assert_status(lab, "finished")
    assert lab.value("learn.history.steps.lr.equals(itk.cosine(0.002).table(100).lr)")

    lab.press("Branch")
    expect(shown(lab, "This is the run a-branch-1")).to_be_visible()
    lab.type("Epochs", "1")
    lab.press("Train")
    expect(shown(lab, "Fit 2 · finished")).to_be_visible()
    assert lab.value("(len(bench.learn.history.frame), len(learn.history.frame))") == (3, 2)
    assert lab.value("repeats(bench.code, bench.learn, run_dir='again')")
    lab.tab("Runs")
    names = lab.page.locator(".itk-content:visible td:nth-child(2)")
    for order in (["a", "a-branch-1"], ["a-branch-1", "a"]):
        lab.page.locator('[data-key="sort:epochs"]').click()
        expect(
            lab.page.locator("th:visible", has_text="▲" if order[0] == "a" else "▼")
        ).to_be_visible()
        expect(names).to_have_text(order)
    for name in ("a", "a-branch-1"):
        lab.page.get_by_role("checkbox", name=f"Choose {name}", exact=True).check()
    expect(shown(lab, "Settings that differ")).to_be_visible()
    lab.press("Open a")
    expect(shown(lab, "Fit 1 · finished")).to_be_visible()
    expect(shown(lab, "branch 1")).to_be_visible()


LONG_RUN = """
batches = [(torch.randn(8, 4), torch.arange(8) % 2)] * 2
learn = itk.Learner(nn.Linear(4, 2), (batches, batches), progress=False)
learn.fit(4)
losses = (torch.rand(100_000) / 5 + torch.logspace(0.3, -2, 100_000)).tolist()
losses[50_000] = 1.75
learn.history.step_rows[:] = [((i + 1) / 25_000, 0.1, 0.9, x) for i, x in enumerate(losses)]
itk.training_view(learn)
"""
# The median time that the page takes to draw the chart again for the smoothing slider.
SLIDE = """slider => [0.9, 0.5, 0.7, 0.99, 0].map((value) => {
    const start = performance.now();
    slider.value = value;
    slider.dispatchEvent(new Event("input", { bubbles: true }));
    return performance.now() - start;
}).sort((a, b) => a - b)[2]"""


def test_a_chart_of_100_000_steps_is_read_zoomed_and_clicked_in_the_page(lab):
    def scales():
        return json.loads(loss.get_attribute("data-pane"))

    lab.run(LONG_RUN)
    page, loss = lab.page, lab.page.locator('svg[aria-label="Loss"]')
    assert page.get_by_label("Smoothing").evaluate(SLIDE) < 200
    for _ in range(3):
        box, x = loss.bounding_box(), scales()["x"]
        middle = box["x"] + box["width"] * (2.00004 - x["low"]) / (x["high"] - x["low"])
        page.mouse.move(middle - 15, box["y"] + 50)
        page.mouse.down()
        page.mouse.move(middle + 15, box["y"] + 50, steps=2)
        page.mouse.up()
    x = scales()["x"]
    assert 0 < x["high"] - x["low"] < 0.001 and scales()["y"]["high"] > 1.75
    page.mouse.move(
        box["x"] + box["width"] * (2.00004 - x["low"]) / (x["high"] - x["low"]), box["y"] + 9
    )
    expect(page.get_by_role("tooltip")).to_contain_text("fit 1, training 1.75 at epoch 2.00004")
    page.get_by_label("Log loss").check()
    lab.press("Reset zoom")
    assert scales()["y"]["log"] and scales()["x"]["high"] == 4

    # VS Code takes any key that reaches the window.
    page.evaluate("addEventListener('keydown', () => (window.heard = true)); window.heard = false")
    lab.field("Epochs").press("ArrowLeft")
    page.get_by_label("Smoothing").press("d")
    assert not page.evaluate("window.heard")
    page.mouse.click(box["x"] + box["width"] / 4, box["y"] + 50)
    lab.press("Back to epoch 1")
    assert_status(lab, "stopped")
    lab.press("Redo")
    assert_status(lab, "finished")


def explore(lab):
    page = lab.page
    lab.tab("Network")
    expect(shown(lab, "The model after 2 epochs.")).to_be_visible()
    page.locator(".itk-explorer-picture g[data-path^='0']").first.click()
    until(lambda: (lab.value("bench.network.selected") or "").startswith("0"))
    page.locator(".itk-explorer-picture g[data-path='0.1']").first.press("Enter")
    until(lambda: lab.value("bench.network.selected") == "0.1")
    expect(page.locator("[role=status]:visible", has_text="activations: mean")).to_be_visible()

    lab.tab("Mistakes")
    expect(shown(lab, "The model after 2 epochs, on 800")).to_be_visible()
    page.locator('[data-key="1,1"]').click()
    until(lambda: lab.value("bench.mistakes.cell") == ("bag", "bag"))
    expect(
        page.locator("p:visible", has_text="Labelled bag, predicted bag: 1–16 of")
    ).to_be_visible()
    lab.press("Next")
    expect(shown(lab, "17–32 of")).to_be_visible()
    expect(shown(lab, "/bag/")).to_be_visible()


def test_reload_train_save_and_open_without_a_kernel(lab, chromium):
    lab.run(f"learn = learner(gate)\nlearn.lr_find(trials=False, on_update=id)\n{BENCH}")
    lab.command("docmanager:save")
    lab.open("bench.ipynb")
    lab.tab("Train")
    lab.press("Train")
    assert_status(lab, "finished")
    explore(lab)
    copy = lab.page.locator(".itk-saved-copy")
    expect(copy).to_contain_text("17–32 of")
    expect(copy).to_be_hidden()
    lab.command("docmanager:save")

    # A twin of the file has no kernel that knows its widgets, and the live one is in the same page.
    twin = lab.folder / "twin.ipynb"
    twin.write_bytes((lab.folder / "bench.ipynb").read_bytes())
    lab.command("docmanager:open", path=twin.name)
    saved = lab.page.locator(".jp-Notebook:visible .itk-saved-copy")
    expect(saved).to_be_visible()
    expect(lab.page.get_by_text("model not found")).to_be_attached()
    expect(lab.page.get_by_text("model not found")).to_be_hidden()
    titles = ["Data", "Network", "Find LR", "Schedule", "Train", "Mistakes"]
    assert saved.locator("> details > summary").all_inner_texts()[:6] == titles
    expect(saved).to_contain_text("Fit 1 · finished")
    until(lambda: pictures(saved) >= 3 + 16)
    lab.kernel("shutdown")
    lab.command("application:close")
    lab.open("bench.ipynb")

    page = chromium.new_context(java_script_enabled=False, offline=True).new_page()
    page.set_content(HTMLExporter().from_filename(str(twin))[0])
    expect(page.locator('img[alt="Loss by learning rate"]')).to_be_visible()


def test_a_fit_in_a_cell_draws_once_beside_the_users_prints(lab):
    talker = "class Talk(itk.Callback):\n    def after_epoch(self, learn): print('my own print')"
    lab.run(f"{talker}\nlearner(Talk()).fit(2, 0.003)")
    output = lab.page.locator(".jp-OutputArea").last
    until(lambda: pictures(output))
    assert output.inner_text().count("my own print") == 2 and pictures(output) == 1


def test_an_interrupted_sweep_ends_quietly_with_what_it_has(lab):
    lab.run(
        "def wait(so_far):\n    if len(so_far().frame) == 12:\n        print('at 12', flush=True)\n"
        "        while not learn._timeline.jobs.stop: time.sleep(0.02)\n"
        "learn = learner()\nlearn.lr_find(on_update=wait)",
        wait=False,
    )
    output = lab.page.locator(".jp-OutputArea").last
    expect(output).to_contain_text("at 12")
    lab.kernel("interrupt")
    until(lambda: pictures(output))
    assert lab.value("len(learn.sweep.frame)") == 12 and "Interrupt" not in output.inner_text()


def test_twenty_long_labels_from_a_plain_loader_in_a_narrow_pane(lab):
    lab.page.set_viewport_size({"width": 700, "height": 1400})
    lab.run(
        "from torch.utils.data import DataLoader, TensorDataset\n"
        "loader = DataLoader(TensorDataset(torch.rand(20, 3, 4, 4), torch.eye(20)), 8)\n"
        "loader.classes = [f'Tomato leaf with blight {n}, seen from above' for n in range(20)]\n"
        "model = nn.Sequential(nn.Flatten(), nn.Linear(48, 20))\n"
        "nn.init.constant_(model[1].bias, -9)\nitk.mistakes(itk.Learner(model, (loader, loader)))"
    )
    view = lab.page.locator(".itk-panel")
    expect(view.locator("td button")).to_have_count(20)
    names = view.locator('th[scope="row"]').all_inner_texts()
    assert len(set(names)) == 21 and "13" in names[13] and max(map(len, names)) < 30
    until(lambda: pictures(view.locator("summary")) == 16)
    small = view.locator("summary img")
    assert small.evaluate_all("all => all.every(img => img.naturalHeight === 96)")
    assert view.evaluate("view => view.getBoundingClientRect().right") < 700


def test_a_narrow_pane_and_a_search_result(lab):
    lab.page.set_viewport_size({"width": 700, "height": 1400})
    lab.run(
        "model = itk.XResNet(1, [2, 2, 2], c_out=10)\ndisplay(itk.draw(model, (3, 64, 64)))\n"
        "explorer = itk.network_explorer(model, (3, 64, 64))\nexplorer"
    )
    expect(lab.page.locator(".itk-explorer-picture .itk-connector").first).to_be_visible()
    # Every picture is whole, and wrapped, not shrunk.
    fits = """all => all.filter(svg => svg.checkVisibility()).every(svg => {
        const box = svg.getBoundingClientRect();
        return box.right < 700 && box.width >= svg.viewBox.baseVal.width - 1;
    })"""
    until(lambda: lab.page.locator(".itk-diagram svg").evaluate_all(fits))
    lab.type("Search", "proj.bn")
    expect(lab.field("Layer")).to_contain_text("found")  # a choice is sent as its place in the list
    lab.field("Layer").select_option("stage3.0.shortcut.proj.bn (BatchNorm2d)")
    expect(lab.page.locator("g[aria-pressed=true]")).to_have_attribute(
        "data-path", "stage3.0.shortcut.proj.bn"
    )


REVIEW = """
import shutil, numpy as np
from pathlib import Path
from PIL import Image
shutil.rmtree("tinted", ignore_errors=True)
for i in range(60):
    pixels = np.random.default_rng(i).integers(0, 150, (24, 24, 3), np.uint8)
    pixels[..., i % 3] += 100
    folder = Path("tinted", ["<b>red", "green", "blue"][1 if i in (0, 3, 6) else i % 3])
    folder.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(folder / f"{i}.png")
shutil.copy("tinted/blue/2.png", "tinted/blue/2 copy.png")
model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3))
learn = itk.Learner(model, itk.ImageData.from_folder("tinted", size=8), progress=False)
learn.fit_head()
"""


def test_a_review_by_keys_and_by_mouse_in_a_narrow_pane(lab):
    def decided():
        return sorted(lab.value("bench.review.result.decisions.values[:, 1:].tolist()"))

    lab.page.set_viewport_size({"width": 700, "height": 1400})
    lab.run(REVIEW + BENCH)
    lab.tab("Review")
    expect(shown(lab, "this Learner's features")).to_be_visible()
    lab.press("Audit")
    card, cells = lab.page.locator(".itk-card"), lab.page.locator(".jp-Cell").count()
    expect(card).to_contain_text("Looks like <b>red")
    card.locator("figure img").click()
    # In the notebook, R would make the cell raw text, and 2 a heading.
    for key, place in [("d", 2), ("r", 3), ("u", 2), ("2", 3), ("K", 4)]:
        lab.page.keyboard.press(key)
        expect(card).to_contain_text(f"{place} of 4")
    assert decided() == [["drop", "green"], ["keep", "green"], ["relabel", "blue"]]
    expect(card).to_contain_text("blue/2 copy.png")
    assert pictures(card.locator("figure")) == 2
    assert card.evaluate("card => card.scrollWidth <= card.clientWidth")
    lab.press("Drop")
    expect(shown(lab, "1 relabelled, 2 dropped, 1 kept")).to_be_visible()
    expect(shown(lab, "Not in the model yet")).to_be_visible()
    assert lab.page.locator(".jp-CodeCell").count() == cells

    lab.run("itk.review('tinted')")
    expect(card).to_contain_text("Decided earlier")
    lab.press("Undo")
    expect(shown(lab, "1 relabelled, 1 dropped, 1 kept")).to_be_visible()


def test_a_class_among_many_is_typed(lab):
    lab.run(
        f"{REVIEW}names = [*learn.data.classes, *(f'spare {{n}}' for n in range(12))]\n"
        "many = itk.ImageData.from_folder('tinted', size=8, classes=names)\n"
        "model[2] = nn.Linear(3, 15)\nview = itk.review(itk.audit(many, model=model))\nview"
    )
    card = lab.page.locator(".itk-card")
    card.press("l")
    lab.page.keyboard.type("spare\n")
    expect(shown(lab, "Type more")).to_be_visible()
    lab.page.keyboard.type(" 7\n")
    expect(card).to_contain_text("2 of")
    lab.page.keyboard.press("ArrowLeft")
    expect(card).to_contain_text("Relabelled as spare 7")


def test_nan_weights_and_close(lab):
    lab.run(
        "import gc, weakref\nlearn = learner()\nmodel = weakref.ref(learn.model)\n"
        f"nn.init.constant_(learn.model[2].weight, torch.nan)\n{BENCH}"
    )
    lab.tab("Network")
    expect(shown(lab, "2.weight hold NaN")).to_be_visible()
    lab.tab("Mistakes")
    lab.press("Look at mistakes")
    expect(lab.page.locator("[role=alert]:visible")).to_contain_text("NaN")
    lab.value("bench.close(), globals().pop('learn') and None")
    expect(lab.page.locator(".itk-panel")).to_have_count(0)
    until(lambda: lab.value("gc.collect() >= 0 and model() is None"))


BREAK_SCRIPTS = """(before) => {
    const real = (window.realURL ??= URL.createObjectURL);
    URL.createObjectURL = (blob) => real(new Blob([before, blob], { type: blob.type }));
}"""


def test_a_view_that_starts_late_or_never(lab):
    lab.page.evaluate(BREAK_SCRIPTS, "await new Promise((go) => setTimeout(go, 2500));")
    lab.run("plotter = itk.schedule_plotter()\nplotter")
    expect(handle(lab, "Peak")).to_be_visible()
    lab.page.evaluate(BREAK_SCRIPTS, "")
    lab.type("Peak LR", "0.25")
    expect(handle(lab, "Peak")).to_have_attribute("aria-valuenow", "0.25")

    lab.page.evaluate(BREAK_SCRIPTS, "throw new Error('no');")
    lab.run("itk.network_explorer(nn.Linear(2, 2))")
    retry = lab.page.get_by_role("button", name="This view has not started").first
    expect(retry).to_be_visible()
    lab.page.evaluate(BREAK_SCRIPTS, "")
    retry.click()
    expect(lab.page.locator(".itk-explorer-picture svg").first).to_be_visible()
    lab.script_errors.clear()
