"""The schedule plotter's kernel time for one typed value, and what a live workbench costs a fit."""

import statistics
import time

from common import hardware

import imgtoolkit as itk
from imgtoolkit.widgets.base import POLLER

print(hardware())
plotter = itk.schedule_plotter(epochs=90, steps_per_epoch=5000)
for case in ("flat, then cosine", "one cycle", "one cycle, 3 pinned, log axis"):
    plotter.kind.value = case.partition(", 3")[0]
    if "pinned" in case:
        plotter.log_axis.value = True
        for _ in range(3):
            plotter.pin()
    timer = itk.Timer()
    for move in range(50):
        plotter.pct_start.value = 0.1 + move / 100
        timer()
    median, worst = 1000 * statistics.median(timer.times), 1000 * max(timer.times)
    print(f"Plotter, {case}: median {median:.0f} ms, worst {worst:.0f} ms")
plotter.close()

learn = itk.Learner(itk.xresnet18(c_out=10, act_cls=itk.Mish), itk.sample_data(), progress=False)
bench, drawn = itk.workbench(learn), []
bench.tabs.selected_index = bench.tabs.children.index(bench.training)
bench.training.view.observe(drawn.append, "html")
clock = time.pthread_getcpuclockid(POLLER.thread.ident)
start = time.clock_gettime(clock)
seconds = learn.fit(3).frame["seconds"].sum()
share = (time.clock_gettime(clock) - start) / seconds
print(f"Live workbench: {share:.1%} of a fit of {seconds:.0f} s, for {len(drawn)} drawings")
