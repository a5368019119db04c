"""The widgets' state, driven through their controls. `test_jupyter` does so in a browser."""

import gc
import threading

import numpy as np
import pytest
import torch
from helpers import After, point_learner, same_weights, tiny_cnn
from matplotlib.figure import Figure
from sklearn.metrics import confusion_matrix
from torch import nn

import imgtoolkit as itk
from imgtoolkit.widgets.schedule import KINDS


@pytest.mark.parametrize("kind", KINDS)
def test_what_is_plotted_is_what_the_optimiser_gets(kind):
    plotter, learn, given = itk.schedule_plotter(epochs=3, steps_per_epoch=6), point_learner(), []
    plotter.kind.value, plotter.peak.value, plotter.final.value = kind, 0.02, 1e-3
    plotter.warm.value, plotter.pct_start.value, plotter.momentum.value = 0.2, 0.4, 0.9
    learn.optimizer.register_step_pre_hook(
        lambda opt, *_: given.append([opt.param_groups[0]["lr"], opt.param_groups[0]["betas"][0]])
    )
    exec(plotter.code, names := {"itk": itk})
    learn.fit(plotter.epochs, names["schedule"])
    assert plotter.curve[["lr", "momentum"]].to_numpy().tolist() == given


def test_pins_and_overlays(tmp_path):
    history = point_learner(run_dir=tmp_path).fit_one_cycle(2, 0.1)
    plotter = itk.schedule_plotter(lr=0.1, epochs=3, steps_per_epoch=2)
    plotter.pin_button.click()
    plotter.run_box.value, plotter.torch_box.value = str(tmp_path), "StepLR"
    plotter.log_axis.value, plotter.x_axis.value = True, "step"
    pinned, past, stepped = (curve["lr"] for curve in plotter.pinned.values())
    assert pinned.equals(plotter.curve["lr"]) and np.allclose(past, history.steps["lr"])
    assert np.allclose(stepped, np.repeat([0.1, 0.01, 0.001], 2))
    plotter.run_box.value = str(tmp_path / "<b>")
    assert "&lt;b&gt; has no steps.csv" in plotter.message.value


def test_a_hundred_updates_leak_no_figure_or_thread():
    def census():
        gc.collect()
        return sum(type(item) is Figure for item in gc.get_objects()), threading.active_count()

    bench = itk.workbench(point_learner(), epochs=1)
    bench.finder.steps.value = 20
    for job in (bench.finder.job, bench.training.job):
        job.start()
        job.wait()
    before = census()
    for i in range(100):
        (bench.plotter if i % 5 else bench.finder).lr = 1e-3 * (i + 1)
    bench.training.start()
    bench.training.job.wait()
    assert census() == before


def test_stop_resume_refusal_and_the_script():
    paused, go_on = threading.Event(), threading.Event()
    learn = point_learner(callbacks=[After(4, lambda _: (paused.set(), go_on.wait(60)))])
    bench = itk.workbench(learn, epochs=2)
    bench.finder.slider.value = 0.02
    bench.training.job.start_button.click()
    assert paused.wait(60)
    bench.finder.job.start_button.click()
    assert "busy" in bench.finder.job.message.value
    with pytest.raises(RuntimeError, match="busy"):
        learn.fit(1)
    bench.training.job.stop_button.click()
    go_on.set()
    bench.training.job.wait()
    for steps in (4, 12):
        assert len(learn.history.steps) == steps and learn.history.steps["lr"].max() == 0.02
        exec(bench.code, names := {"learn": point_learner()})
        assert same_weights(names["learn"].model, learn.model)
        bench.plotter.lr = 0.5
        bench.training.resume_button.click()
        bench.training.job.wait()


def test_an_error_shows_in_the_widget():
    view = itk.training_view(point_learner(optimizer="sgd"), 5, 1e30)
    view.start()
    view.job.wait()
    assert "DivergenceError" in view.job.message.value and not view.job.start_button.disabled


def test_mistakes_show_the_right_files(photos):
    data = itk.ImageData.from_folder(photos, size=8, batch_size=4)
    learn = itk.Learner(tiny_cnn(), data, precision="fp32")
    view = itk.mistakes(learn)
    said = torch.cat([learn.model.eval()(x).argmax(1) for x, _ in data.valid]).cpu()
    true = torch.cat([y for _, y in data.valid]).cpu()
    assert np.array_equal(view.result.confusion(), confusion_matrix(true, said))
    view.matrix._handle_custom_msg({"key": f"{true[0]},{said[0]}"}, [])
    paths = data.frame.query("split == 'valid'")["path"][
        ((true == true[0]) & (said == said[0])).numpy()
    ]
    assert set(view.rows["path"]) == set(paths) and view.rows["loss"].is_monotonic_decreasing
    assert all(path.rpartition("/")[2] in view.pictures.html for path in paths)


def test_mistakes_with_a_thousand_classes_or_several_labels():
    true = torch.cat([torch.arange(1000), torch.full((3,), 777)])
    logits = torch.eye(1000)[torch.cat([torch.arange(1000), torch.full((3,), 42)])]
    view = itk.mistakes(itk.Learner(nn.Identity(), ([], [(logits, true)])))
    assert view.pairs.options[1][0] == "777 → 42 (3)" and len(view.saved_html) < 200_000

    hot, logits = torch.tensor([[1.0, 1, 0], [0, 0, 1]]), torch.tensor([[1.0, -1, 1], [-1, -1, -1]])
    view = itk.mistakes(itk.Learner(nn.Identity(), ([], [(logits, hot)])))
    assert set(view.result.cells) == {("0", "0"), ("1", "2"), ("2", "(nothing)")}
