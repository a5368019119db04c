"""The schedule plotter's kernel time for one move of a slider, and the live view's cost."""

import statistics
import time

from common import hardware

import imgtoolkit as itk
from imgtoolkit.train.callbacks.progress import LiveProgress


class TimedView(LiveProgress):
    seconds = 0.0

    def after_step(self, learn):
        start = time.perf_counter()
        super().after_step(learn)
        self.seconds += time.perf_counter() - start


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

learn = itk.Learner(itk.xresnet18(c_out=10, act_cls=itk.Mish), itk.sample_data(), progress=False)
shown = itk.training_view(learn)
view = TimedView(lambda html: setattr(shown.bar, "value", html), shown._show_plot)
seconds = learn.fit(3, callbacks=[view]).frame["seconds"].sum()
print(f"Live view: {view.seconds / seconds:.1%} of a fit of {seconds:.0f} s")
