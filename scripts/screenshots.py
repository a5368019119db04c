"""Take the manual's screenshots in real JupyterLab. Needs Chromium on PATH.

Writes those that the manual uses to docs/images, and with a folder as its argument, all to there.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import nbformat
from playwright.sync_api import sync_playwright

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests"))
from lab import running_lab, until  # noqa: E402

CELLS = [
    "import torch, torchvision, imgtoolkit as itk\n"
    "itk.draw(torchvision.models.resnet50(), (3, 224, 224))",
    "torch.manual_seed(0)\n"
    "model = itk.XResNet(1, [1, 1], c_out=10, act_cls=itk.Mish)\n"
    "bench = itk.workbench(itk.Learner(model, itk.sample_data(), seed=0), epochs=4)\n"
    "bench",
]
TABS = {
    "data": "Data",
    "network": "Network",
    "lr": "Find LR",
    "schedule": "Schedule",
    "train": "Train",
    "mistakes": "Mistakes",
}
IN_THE_MANUAL = {
    "diagram-resnet50": "Light",
    "workbench-lr": "Light",
    "workbench-schedule": "Light",
    "workbench-train": "Dark",
    "workbench-mistakes": "Light",
}


def work_through(lab):
    """Press each tab's button, as a user would."""
    for tab, button, done in [
        ("Find LR", "Run sweep", "bench.finder.lr is not None"),
        ("Train", "Train", "len(bench.learn.history.frame) == 4 and not bench.learn.busy"),
        ("Mistakes", "Look at mistakes", "bench.mistakes.saved_html != ''"),
    ]:
        lab.page.get_by_role("tab", name=tab).click()
        lab.page.get_by_role("button", name=button).first.click()
        until(lambda done=done: lab.value(done), 300)
    lab.value("bench.plotter.overlay(itk.one_cycle(0.06), 'one cycle') or True")


def photograph(lab, theme, folder):
    lab.command("apputils:change-theme", theme=f"JupyterLab {theme}")
    lab.page.wait_for_timeout(2000)
    diagram, bench = (
        lab.page.locator(".jp-CodeCell").nth(cell).locator(".jp-OutputArea-output").first
        for cell in (0, 1)
    )
    diagram.screenshot(path=folder / f"diagram-resnet50-{theme}.png")
    for name, tab in TABS.items():
        lab.page.get_by_role("tab", name=tab).click()
        lab.page.wait_for_timeout(500)
        bench.screenshot(path=folder / f"workbench-{name}-{theme}.png")


with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
    shots = Path(sys.argv[1] if sys.argv[1:] else scratch)
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    cells = [nbformat.v4.new_code_cell(source) for source in CELLS]
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), f"{scratch}/shots.ipynb")
    browser = playwright.chromium.launch(
        executable_path=shutil.which("chromium"), args=["--disable-background-networking"]
    )
    with running_lab(browser, Path(scratch)) as lab:
        lab.open("shots.ipynb")
        lab.command("notebook:run-all-cells")
        work_through(lab)
        for theme in ("Light", "Dark"):
            photograph(lab, theme, shots)
    for name, theme in IN_THE_MANUAL.items():
        shutil.copy(shots / f"{name}-{theme}.png", ROOT / f"docs/images/{name}.png")
