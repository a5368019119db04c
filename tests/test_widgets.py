"""The widgets' state, driven through their controls. `test_jupyter` does so in a browser."""

import gc
import itertools
import re
import threading
import weakref
from contextlib import contextmanager
from pathlib import Path

import ipywidgets
import numpy as np
import pytest
import torch
from helpers import After, point_learner, same_weights, save, tiny_cnn
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure
from sklearn.metrics import confusion_matrix
from torch import nn

import imgtoolkit as itk
from imgtoolkit.analysis.saliency import explain
from imgtoolkit.widgets.base import POLLER
from imgtoolkit.widgets.shapes import KINDS, Shape, read_shape


@pytest.fixture(autouse=True)
def no_views_left():
    yield
    for panel in list(POLLER.panels):
        panel.close()


@contextmanager
def paused_fit(step, epochs=2, **options):
    """A workbench whose fit waits after `step` until the block ends, and is then waited for."""
    paused, go_on = threading.Event(), threading.Event()
    learn = point_learner(
        callbacks=[After(step, lambda _: (paused.set(), go_on.wait(60)))], **options
    )
    bench = itk.workbench(learn, epochs=epochs)
    bench.finder.rate.value = 0.02
    bench.training.job.start_button.click()
    assert paused.wait(60)
    POLLER.sync()
    try:
        yield bench
    finally:
        go_on.set()
        bench.training.job.wait()


def press(view, control):
    POLLER.sync()
    assert not control.disabled
    control.click()
    view.job.wait()
    assert view.job.error is None and not view.message.value


def repeats(bench, **options):
    exec(bench.code, names := {"learn": point_learner(**options)})
    return same_weights(names["learn"].model, bench.learn.model)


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
    assert "&lt;b&gt; is not a folder" in plotter.message.value
    plotter.epochs = 6
    assert [len(curve) for curve in plotter.pinned.values()] == [12, 12]
    plotter.clear_button.click()
    assert (plotter.pinned, plotter.torch_box.value, plotter.run_box.value) == ({}, "none", "")


@pytest.mark.parametrize("typed", ["-1", "", "nan", "1e999", "fast", "1,5"])
def test_a_bad_value_is_refused_and_changes_nothing(typed):
    plotter = itk.schedule_plotter()
    code = plotter.code
    for field in (plotter.peak, plotter.final, plotter.warm, plotter.epoch_box, plotter.step_box):
        before = field.value
        field.set_state({"value": typed})
        assert "must be" in plotter.message.value and (field.value, plotter.code) == (before, code)


shares = st.integers(0, 100).map(lambda n: n / 100)


@given(st.sampled_from(KINDS), shares, shares, shares.filter(lambda done: done < 1))
def test_a_shape_reads_back_and_its_rest_carries_on_without_a_jump(kind, warm, turn, done):
    shape = Shape(lr=0.1, warm=warm, pct_start=turn).changed(kind=kind, momentum=0.9)
    schedule, rest = shape.schedule(), shape.rest(done)
    assert read_shape(repr(schedule)).schedule().table().equals(schedule.table())
    for progress, same in [(0, done), (1, 1)]:
        assert rest.schedule()(progress) == pytest.approx(schedule(same), rel=0.01)
        assert rest.schedule().momentum(progress) == pytest.approx(
            schedule.momentum(same), abs=1e-3
        )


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
    with paused_fit(4) as bench:
        learn = bench.learn
        bench.finder.job.start_button.click()
        assert "busy" in bench.finder.job.message.value
        with pytest.raises(RuntimeError, match="busy"):
            learn.fit(1)
        bench.training.job.start_button.click()
        bench.training.job.stop_button.click()
    assert len(learn.history.steps) == 4 and learn.history.steps["lr"].max() == 0.02
    assert (
        repeats(bench) and bench.finder.job.message.value == bench.training.job.message.value == ""
    )
    bench.plotter.lr = 0.5
    planned = bench.plotter.curve["lr"].tolist()
    press(bench.training, bench.training.resume_button)
    assert learn.history.steps["lr"].tolist() == [0.02] * 4 + planned and planned[0] == 0.5
    assert len(learn.history.steps) == 12 and repeats(bench)


def test_edits_between_two_steps_all_count_and_keep_the_future_in_place():
    with paused_fit(6, epochs=4) as bench:
        bench.plotter.peak.value, bench.plotter.momentum.value = 0.01, 0.8
    steps = bench.learn.history.steps
    assert steps["lr"][6:18].tolist() == [0.01] * 12 and steps["lr"][19] < 0.01
    assert set(steps["momentum"][6:]) == {0.8} and repeats(bench)


def test_extend_and_cool_down():
    with paused_fit(7, epochs=8) as bench:
        bench.training.extend_button.click()
        assert bench.plotter.epochs == bench.training.epochs == 10
        bench.training.epoch_box.value = 1
        assert "from 2 to" in bench.training.message.value and bench.training.epoch_box.value == 10
        bench.training.cool_button.click()
    assert bench.learn.history.steps["lr"][7:].tolist() == itk.cosine(0.02).table(5)["lr"].tolist()
    assert bench.learn.run.status == "finished" and repeats(bench)


@pytest.mark.parametrize(("answer", "steps"), [(0, 12), (1, 16), (2, 12), (3, 4)])
def test_train_asks_what_to_do_with_a_stopped_fit(answer, steps):
    learn = point_learner()
    learn.fit(2, 0.01, callbacks=[After(4)])
    view = itk.workbench(learn).training
    press(view, view.job.start_button)
    assert view.question.is_open and len(learn.history.steps) == 4
    press(view, view.question.buttons[answer])
    assert not view.question.is_open and len(learn.history.steps) == steps
    assert len(learn.run.undone) == (answer == 2)


@pytest.mark.parametrize(
    "schedule",
    [
        lambda progress: 0.01 * (1 - progress) ** 2,
        lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5),
        lambda optimizer: torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer),
        itk.join_schedules([0.01, itk.one_cycle(0.02)]),
    ],
)
def test_a_schedule_that_the_plotter_cannot_make_is_followed_until_it_is_edited(schedule):
    learn, whole = point_learner(), point_learner()
    whole.fit(3, schedule)
    learn.fit(3, schedule, callbacks=[After(4)])
    bench = itk.workbench(learn)
    assert bench.plotter.kind.value == "points"
    press(bench.training, bench.training.resume_button)
    assert same_weights(learn.model, whole.model)
    learn.fit(3, schedule, callbacks=[After(20)])
    bench.plotter.points.value = "0: 0.002, 1: 0.002"
    press(bench.training, bench.training.resume_button)
    assert set(learn.history.steps["lr"][20:]) == {0.002}


def test_a_workbench_that_is_made_again_shows_the_same(tmp_path):
    with paused_fit(4, run_dir=tmp_path / "run") as bench:
        during = itk.workbench(bench.learn, epochs=2)
        assert during.network.diagram.html() == bench.network.diagram.html()
    assert repeats(during, run_dir=tmp_path / "again")
    bench.plotter.kind.value, bench.plotter.epochs = "one cycle", 7
    press(bench.training, bench.training.branch_button)
    bench.training.branch_box.value = "original"
    press(bench.mistakes, bench.mistakes.job.start_button)
    again = itk.workbench(bench.learn, epochs=2)
    assert "branch 1" in again.training.saved_html and again.plotter.epochs == 7
    for name in ("plotter", "training", "mistakes", "finder"):
        assert (
            getattr(again, name).saved_html
            == getattr(bench, name).saved_html
            == getattr(during, name).saved_html
        )


def test_a_fresh_learner_shows_its_folders_run_and_trains_on(tmp_path):
    point_learner(run_dir=tmp_path).fit(2, itk.one_cycle(0.05))
    files = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    bench = itk.workbench(point_learner(run_dir=tmp_path), epochs=1)
    assert "finished" in bench.training.bar.value and bench.schedule(0.3) == 0.05
    assert "not the saved run" in bench.saved_html
    assert files == {path: path.read_bytes() for path in files}
    press(bench.training, bench.training.job.start_button)
    assert len(bench.learn.history.frame) == 3 and repeats(bench)


def test_a_folder_whose_only_fit_was_undone_trains_after_a_restart(tmp_path):
    (earlier := point_learner(run_dir=tmp_path)).fit(1, 0.5)
    earlier.undo()
    bench = itk.workbench(point_learner(run_dir=tmp_path), epochs=1)
    press(bench.training, bench.training.job.start_button)
    assert "fit 1 (undone)" in bench.training.view.html and repeats(bench)


def test_the_code_of_a_plan_repeats_it_and_train_follows_a_stopped_fit():
    bench = itk.workbench(point_learner(), epochs=2)
    bench.plotter.lr = 0.02
    exec(bench.code, names := {"learn": point_learner()})
    press(bench.training, bench.training.job.start_button)
    assert same_weights(names["learn"].model, bench.learn.model) and bench.code == bench.learn.code
    bench.learn.fit(2, 0.01, until=(0, 4))
    bench.training.job.start()
    bench.training.job.wait()
    assert [(fit.epochs, fit.first_rate, fit.position.step) for fit in bench.learn.run.fits] == [
        (2, 0.02, 12),
        (2, 0.01, 4),
        (2, 0.01, 12),
    ]


def test_the_next_fit_follows_a_cell_until_it_is_edited_and_drops_a_rate_that_failed():
    bench = itk.workbench(learn := point_learner(optimizer="sgd"), epochs=1)
    learn.fit(1, itk.cosine(0.05))
    assert (bench.lr, bench.schedule(0.5)) == (0.05, pytest.approx(0.025))
    bench.plotter.lr = 0.2
    learn.fit(1, 0.01)
    assert bench.lr == 0.2
    bench.plotter.lr = 1e30
    bench.training.start()
    bench.training.job.wait()
    press(bench.training, bench.training.undo_button)
    assert bench.lr == 0.01


def test_after_a_restart_a_branch_is_still_drawn_and_opens(tmp_path):
    def learner():
        options = {"loss": nn.CrossEntropyLoss(), "callbacks": [Halve()]}
        return point_learner(run_dir=tmp_path / "run[1]", **options)

    class Halve(itk.Callback):
        def after_loss(self, learn):
            learn.step.loss = learn.step.loss / 2

    view = itk.training_view(learner(), 1)
    for control in (view.job.start_button, view.branch_button, view.job.start_button):
        press(view, control)
    model = view.learn.model
    view.close()
    gc.collect()
    bench = itk.workbench(learner())
    assert "branch 1" in bench.training.view.html
    bench.open_run(itk.Run.open(tmp_path / "run[1]-branch-1"))
    assert bench.learn.model is not model and same_weights(bench.learn.model, model)
    press(bench.training, bench.training.job.start_button)


def test_a_plain_loaders_images_are_shown_and_draw_no_random_number():
    class Noisy(torch.utils.data.TensorDataset):
        def __getitem__(self, index):
            torch.rand(1)
            return super().__getitem__(index)

    images = torch.eye(4).view(4, 1, 2, 2) * 5 - 2
    loader = torch.utils.data.DataLoader(Noisy(images, torch.tensor([0, 1, 0, 1])), 3)
    learn = itk.Learner(nn.Sequential(nn.Flatten(), nn.Linear(4, 2)), (loader, loader))
    before, bench = torch.get_rng_state(), itk.workbench(learn)
    assert "4 validation samples, inputs of 1×2×2" in bench.data_view.saved_html
    bench.mistakes.refresh()
    shown = bench.mistakes.result.pictures()
    for image, path in zip(shown.images, shown.paths, strict=True):
        assert (path, image.max()) == (f"sample {image[..., 0].argmax()}", 255)
    assert torch.equal(before, torch.get_rng_state())


def test_the_workbench_starts_from_the_last_sweep():
    learn = point_learner(optimizer="adamw")
    sweep = learn.lr_find(trials=False)
    bench = itk.workbench(learn)
    assert bench.lr == bench.finder.lr == sweep.suggestion and bench.finder.sweep is sweep


def test_network_and_mistakes_are_current_or_say_that_they_are_not():
    bench = itk.workbench(learn := point_learner())
    bench.mistakes.refresh()
    bench.tabs.selected_index = 4
    learn.fit(2, 0.01)
    POLLER.sync()
    assert (
        bench.saved_html.count("before training")
        == bench.saved_html.count("has changed since")
        == 2
    )
    for index in (1, 5):
        bench.tabs.selected_index = index
        bench.mistakes.job.wait()
    assert bench.saved_html.count("after 2 epochs") == 2 and "has changed" not in bench.saved_html


@pytest.mark.parametrize(
    "make", ["workbench", "training_view", "lr_finder", "mistakes", "network_explorer"]
)
def test_a_closed_view_frees_its_model_and_its_widgets(make):
    def count():
        gc.collect()
        return sum(
            issubclass(type(item), ipywidgets.Widget) and item.comm is not None
            for item in gc.get_objects()
        )

    before, learn = count(), point_learner(optimizer="sgd")
    model = weakref.ref(learn.model)
    view = getattr(itk, make)(learn.model if make == "network_explorer" else learn)
    if make == "workbench":
        view.plotter.lr = 1e30
        view.training.start()
        view.training.job.wait()
        view.training.branch()
        view.training.job.wait()
    view.close()
    del learn
    assert count() == before and model() is None


def test_the_run_browser_sorts_compares_and_opens(tmp_path, photos):
    data = itk.ImageData.from_folder(photos, size=16, batch_size=16)
    for name, lr in [("<i>slow", 1e-5), ("deep/fast", 0.01)]:
        model = itk.XResNet(1, [1], c_out=3, widths=[4], stem_stride=4)
        itk.Learner(model, data, run_dir=tmp_path / name, seed=0).fit(1, lr, progress=False)
    browser, orders = itk.run_browser(tmp_path), []
    for _ in range(2):
        browser.listing.receive({"key": "sort:run"})
        orders.append(
            browser.listing.html.index("&lt;i&gt;slow") < browser.listing.html.index("deep/fast")
        )
    assert orders == [True, False] and "<i>" not in browser.saved_html
    browser.selected = ["<i>slow"]
    browser.listing.receive({"key": f"choose:{(tmp_path / 'deep/fast').as_uri()}"})
    assert [run.path.name for run in browser.selected] == ["<i>slow", "fast"]
    assert "constant(1e-05)" in browser.settings.html and "seed" not in browser.settings.html
    assert "deep/fast" in browser.curves.html and "<i>" not in browser.saved_html
    browser.listing.receive({"key": f"open:{(tmp_path / 'deep/fast').as_uri()}"})
    assert same_weights(browser.opened.learn.model, model)
    with pytest.raises(ValueError, match="not one of the runs"):
        browser.selected = ["other"]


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
    view.matrix.receive({"key": f"{true[0]},{said[0]}"})
    paths = data.frame.query("split == 'valid'")["path"][
        ((true == true[0]) & (said == said[0])).numpy()
    ]
    assert set(view.rows["path"]) == set(paths) and view.rows["loss"].is_monotonic_decreasing
    assert all(path.rpartition("/")[2] in view.pictures.html for path in paths)


def test_mistakes_lay_saliency_over_their_page(photos):
    learn = itk.Learner(tiny_cnn(), itk.ImageData.from_folder(photos, size=16))
    view = itk.mistakes(learn)
    plain, grid, rows = view.pictures.html, view.result.pictures(), view.rows.head(16)
    view.saliency.value = True
    maps = explain(learn, list(rows["path"]), label=list(rows["predicted"]))
    grid.images, grid.enlarged = [*maps.overlays], [*zip(maps.images, maps.overlays, strict=True)]
    assert view.pictures.html == grid.html() != plain
    view.saliency.value = False
    assert view.pictures.html == plain

    loader = torch.utils.data.DataLoader([(torch.rand(3, 16, 16), i % 3) for i in range(5)], 2)
    flat = nn.Sequential(nn.Flatten(), nn.Linear(768, 3))
    for model, fails in [(tiny_cnn(), False), (flat, True)]:
        view = itk.mistakes(itk.Learner(model, (loader, loader)))
        view.saliency.value = True
        assert ("ValueError" in view.pictures.html) == fails and not view.message.value
        assert view.pictures.html.count("<summary") == 5


def test_mistakes_with_a_thousand_classes_or_several_labels():
    true = torch.cat([torch.arange(1000), torch.full((3,), 777)])
    logits = torch.eye(1000)[torch.cat([torch.arange(1000), torch.full((3,), 42)])]
    view = itk.mistakes(itk.Learner(nn.Identity(), ([], [(logits, true)])))
    assert view.pairs.options[1][0] == "777 → 42 (3)" and len(view.saved_html) < 200_000

    hot, logits = torch.tensor([[1.0, 1, 0], [0, 0, 1]]), torch.tensor([[1.0, -1, 1], [-1, -1, -1]])
    view = itk.mistakes(itk.Learner(nn.Identity(), ([], [(logits, hot)])))
    assert set(view.result.cells) == {("0", "0"), ("1", "2"), ("2", "(nothing)")}


def test_pages_show_every_image_of_a_pair_by_its_path_below_the_root(tmp_path):
    names = [f"Tomato leaf with {when} blight, seen from above" for when in ("early", "late")]
    for split, name, i in itertools.product(["train", "val"], names, range(40)):
        save(
            tmp_path / split / name / f"batch{i % 2}" / f"{i // 2}.png", (i, len(name), len(split))
        )
    view = itk.mistakes(itk.Learner(tiny_cnn(2), itk.ImageData.from_folder(tmp_path, size=8)))
    view.pairs.index, pages = 1, ""
    for _ in range(3):
        pages += view.pictures.html
        view.next_button.click()
    paths = [Path(path).relative_to(tmp_path).as_posix() for path in view.rows["path"]]
    assert view.next_button.disabled and pages.count("<summary") == len(paths) == 40
    assert all(path in pages for path in paths) and str(tmp_path) not in pages
    assert len(set(re.findall('scope="row"[^>]*>([^<]*)', view.matrix.html))) == 2


def test_twenty_labels_all_show():
    hot = torch.eye(20)
    view = itk.mistakes(itk.Learner(nn.Identity(), ([], [(-torch.ones(20, 20), hot)])))
    assert view.matrix.html.count("<button") == 20 and "most confused of" not in view.saved_html


def test_legends_cover_no_curve():
    learn = point_learner(metrics=["accuracy", "f1_macro"])
    for figure in (learn.lr_find().plot(), learn.fit(3, 0.01).plot()):
        figure.draw_without_rendering()
        boxes = [axes.get_legend().get_window_extent() for axes in figure.axes if axes.get_legend()]
        assert boxes and all(box.x1 <= figure.bbox.x1 and box.y1 <= figure.bbox.y1 for box in boxes)
        assert not any(
            box.fully_overlaps(axes.bbox.padded(-1)) for box in boxes for axes in figure.axes
        )


def test_mistakes_shows_the_weakest_class_first_and_the_calibration():
    logits = torch.tensor([[9.0, 0, 0]] * 3 + [[0, 9.0, 0]])
    batches = [(logits, torch.tensor([0, 0, 1, 1]))]
    (model := nn.Linear(3, 3, bias=False)).weight.data = torch.eye(3)
    view = itk.mistakes(itk.Learner(model, (batches, batches), precision="fp32"))
    assert view.result.per_class["f1"].round(2).to_dict() == {"1": 0.67, "0": 0.8, "2": 0}
    assert list(view.result.per_class.index) == ["1", "0", "2"]
    for html in (view.scores.html, view.saved_html):
        assert "Calibration error: 0.250" in html and "too sure" in html and "0.667" in html
