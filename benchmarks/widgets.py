"""How fast the plotter answers, how smooth a drag is during a fit, and what a live view costs.

Runs real JupyterLab, and needs Chromium on PATH.
"""

import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from common import hardware
from playwright.sync_api import sync_playwright

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from lab import running_lab, until

SET_UP = """
import time, imgtoolkit as itk
import threading
from imgtoolkit.widgets.base import POLLER

def views_seconds():
    # The page's questions are answered on the kernel's own threads.
    kernels = [t for t in threading.enumerate() if t.name.startswith(("Main", "subshell", "IOPub"))]
    clocks = [time.pthread_getcpuclockid(t.ident) for t in [POLLER.thread, *kernels]]
    return sum(map(time.clock_gettime, clocks))

learn = itk.Learner(itk.xresnet18(c_out=10, act_cls=itk.Mish), itk.sample_data(), progress=False)
"""
# From Enter, or the end of a drag, to the kernel's drawing in the page.
WATCH_ANSWERS = """() => {
    window.answers = [];
    let asked;
    addEventListener("lostpointercapture", () => (asked = performance.now()), true);
    addEventListener("keydown", ({ key }) => key === "Enter" && (asked = performance.now()), true);
    new MutationObserver((changes) => {
        const isChart = (node) => node.querySelector?.("[data-turn]");
        if (asked && changes.some(({ addedNodes }) => [...addedNodes].some(isChart))) {
            answers.push(performance.now() - asked);
            asked = undefined;
        }
    }).observe(document.body, { childList: true, subtree: true });
}"""
WATCH_FRAMES = """() => {
    window.frameTimes = [];
    let last;
    const next = (now) => {
        const dragging = document.querySelector("[data-handle]:active");
        if (dragging && last) frameTimes.push(now - last);
        last = dragging && now;
        requestAnimationFrame(next);
    };
    requestAnimationFrame(next);
}"""


def report(title, times):
    median, high = (
        statistics.median(times),
        statistics.quantiles(times, n=20, method="inclusive")[-1],
    )
    print(f"{title}: median {median:.0f} ms, 95% under {high:.0f} ms, of {len(times)}", flush=True)


def answered(lab, count):
    until(lambda: lab.page.evaluate("answers.length") >= count)


def type_values(lab):
    lab.run("itk.schedule_plotter(epochs=90, steps_per_epoch=5000)")
    lab.field("Kind").select_option("one cycle")
    lab.press("Pin curve")
    for count in range(1, 31):
        lab.type("pct_start", f"{count + 40}%")
        answered(lab, count)
    report("A typed value, until it is drawn", lab.page.evaluate("answers.splice(0)"))


def watch_a_fit(lab):
    lab.run("itk.workbench(learn, epochs=100)")
    lab.tab("Train")
    lab.press("Train")
    until(lambda: lab.value("len(learn.history.step_rows)") > 5)
    clocks = "views_seconds(), time.perf_counter()"
    before = lab.value(clocks)
    lab.page.wait_for_timeout(30_000)
    drawing, seconds = (end - start for start, end in zip(before, lab.value(clocks), strict=True))
    print(f"The live workbench: {drawing / seconds:.1%} of one core, over {seconds:.0f} s of a fit")


def drag(lab):
    handle, mouse = lab.page.locator('[data-handle="Peak"]:visible'), lab.page.mouse
    lab.page.evaluate(WATCH_FRAMES)
    for count in range(1, 11):
        handle.hover()
        mouse.down()
        box = until(handle.bounding_box)
        mouse.move(box["x"] + 100 * (-1) ** count, box["y"] + 12, steps=60)
        mouse.up()
        answered(lab, count)
    assert lab.value("learn.job == 'fit' and len(learn.run.fits[0].plans) > 1")
    report("A frame of a drag during the fit", lab.page.evaluate("frameTimes"))
    report("Letting go, until the kernel's answer is drawn", lab.page.evaluate("answers"))
    lab.press("Stop")


print(hardware())
with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
    browser = playwright.chromium.launch(
        executable_path=shutil.which("chromium"), args=["--disable-background-networking"]
    )
    with running_lab(browser, Path(scratch)) as lab:
        lab.write("widgets.ipynb", SET_UP, "")
        lab.open("widgets.ipynb")
        lab.run(0)
        lab.page.evaluate(WATCH_ANSWERS)
        for measure in (type_values, watch_a_fit, drag):
            measure(lab)
