"""Take the manual's screenshots in real JupyterLab. Needs Chromium on PATH.

Writes those that the manual uses to docs/images, and with a folder as its argument, every tab
in both themes and in a narrow window to there.
"""

import shutil
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests"))
from lab import lab_in_chromium, until  # noqa: E402

CELLS = [
    "import time, torch, torchvision, imgtoolkit as itk\n"
    "itk.draw(torchvision.models.resnet50(), (3, 224, 224))",
    """class Pause(itk.Callback):
    at = None
    def after_step(self, learn):
        if self.at and len(learn.history.step_rows) >= self.at:
            time.sleep(2)

def learner(name, **options):
    torch.manual_seed(0)
    model = itk.XResNet(1, [1, 1], c_out=10, act_cls=itk.Mish, widths=[32, 64])
    return itk.Learner(model, data, seed=0, run_dir=f"runs/{name}", progress=False, **options)

data, pause = itk.sample_data(), Pause()
learner("sgd", optimizer="sgd").fit_one_cycle(4, 0.1)
learner("adamw", optimizer="adamw").fit_one_cycle(4, 0.01)
learn = learner("ranger", callbacks=[pause])""",
    "bench = itk.workbench(learn, epochs=4)\nbench",
    """frame = itk.sample_data(classes=["sneaker", "trouser"]).frame.copy()
frame.loc[frame.index[frame["label"] == "sneaker"][::40], "label"] = "trouser"
pixels = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(432, 2))
misfiled = itk.ImageData.from_dataframe(frame, root=data.root, size=12)
itk.review(itk.audit(misfiled, model=pixels, corrections="corrections.csv"))""",
]
WATCHED = """import torch, imgtoolkit as itk
from torch import nn

torch.manual_seed(0)
convs = [nn.Conv2d(c_in, 16, 3, 2) for c_in in (3, 16, 16)]
blocks = [nn.Sequential(conv, nn.GroupNorm(4, 16), nn.ReLU()) for conv in convs]
nn.init.constant_(blocks[1][1].bias[:12], -5)  # three quarters of its units are dead
model = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(64, 10))
learn = itk.Learner(model, itk.sample_data(), seed=0, watch=True, progress=False)
learn.fit(3)
bench = itk.workbench(learn)
bench"""
TABS = {
    "data": "Data",
    "network": "Network",
    "lr": "Find LR",
    "schedule": "Schedule",
    "train": "Train",
    "mistakes": "Mistakes",
    "runs": "Runs",
}
IN_THE_MANUAL = {
    "diagram-resnet50": "Light",
    "workbench-health": "Light",
    "workbench-lr": "Light",
    "workbench-schedule": "Light",
    "workbench-mistakes": "Light",
    "workbench-review": "Light",
    "workbench-runs": "Light",
    "workbench-steering": "Light",
}


def train(lab, **fields):
    lab.tab("Train")
    for label, text in fields.items():
        lab.type(label, text)
    fits = lab.value("len(learn.run.records)")
    lab.press("Train")
    until(lambda: lab.value("len(learn.run.records)") > fits)


def wait(lab):
    until(lambda: not lab.value("learn.busy"), 300)


def work_through(lab, folder):
    """Press each tab's buttons, as a user would."""
    lab.tab("Find LR")
    lab.press("Run sweep")
    until(lambda: lab.value("bench.finder.lr is not None"), 300)
    suggestion = str(lab.value("bench.finder.lr"))
    train(lab, Epochs="2")
    wait(lab)
    train(lab, **{"Peak LR": "1.5", "Epochs": "1"})
    wait(lab)
    lab.press("Undo")
    until(lambda: lab.value("len(learn.run.fits)") == 1)
    lab.value("setattr(pause, 'at', 170)")
    train(lab, **{"Peak LR": suggestion, "Epochs": "4"})
    until(lambda: lab.value("len(learn.history.step_rows)") >= 170)
    lab.page.locator(".itk-panel").first.screenshot(path=folder / "workbench-steering-Light.png")
    lab.value("setattr(pause, 'at', None)")
    wait(lab)
    lab.value("bench.plotter.overlay(itk.one_cycle(0.06), 'one cycle') or True")
    lab.tab("Mistakes")
    lab.field("Show what counted").check()
    lab.tab("Runs")
    for name in ("adamw", "ranger", "sgd"):
        lab.page.get_by_role("checkbox", name=f"Choose {name}").click()
    lab.run(3)
    for place in (2, 3):
        lab.page.locator(".itk-card").press("r")
        lab.page.get_by_text(f"{place} of ").and_(lab.page.locator(".itk-card b")).wait_for()


def photograph(lab, theme, folder, width=1060):
    lab.page.set_viewport_size({"width": width, "height": 1600})
    lab.command("apputils:change-theme", theme=f"JupyterLab {theme}")
    theme += "-narrow" * (width < 1000)
    lab.page.wait_for_timeout(2000)
    diagram, bench = (
        lab.page.locator(".jp-CodeCell").nth(cell).locator(".jp-OutputArea-output").first
        for cell in (0, 2)
    )
    diagram.screenshot(path=folder / f"diagram-resnet50-{theme}.png")
    lab.page.locator(".itk-card").screenshot(path=folder / f"workbench-review-{theme}.png")
    for name, tab in TABS.items():
        lab.tab(tab)
        lab.page.wait_for_timeout(1500)
        bench.locator(".itk-tabs").screenshot(path=folder / f"workbench-{name}-{theme}.png")


def photograph_health(lab, folder):
    lab.write("health.ipynb", WATCHED)
    lab.open("health.ipynb")
    lab.page.set_viewport_size({"width": 1060, "height": 1600})
    lab.run(0)
    lab.tab("Network")
    lab.field("Colour by").select_option(label="dead units")
    lab.value("setattr(bench.network, 'selected', '1.2')")
    lab.page.wait_for_timeout(2000)
    lab.page.locator(".itk-tabs").screenshot(path=folder / "workbench-health-Light.png")


with tempfile.TemporaryDirectory() as scratch:
    shots = Path(sys.argv[1] if sys.argv[1:] else scratch)
    shots.mkdir(exist_ok=True)
    with lab_in_chromium(Path(scratch)) as lab:
        lab.write("shots.ipynb", *CELLS)
        lab.open("shots.ipynb")
        lab.run(0, 1, 2)
        work_through(lab, shots)
        for theme in ("Light", "Dark"):
            photograph(lab, theme, shots)
        if sys.argv[1:]:
            photograph(lab, "Light", shots, 700)
    (second := Path(scratch, "second")).mkdir()
    with lab_in_chromium(second) as lab:
        photograph_health(lab, shots)
    for name, theme in IN_THE_MANUAL.items():
        shutil.copy(shots / f"{name}-{theme}.png", ROOT / f"docs/images/{name}.png")
