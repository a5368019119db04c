"""The workbench follows every change, goes back and forth, and steers as it shows."""

import html
import json
import re
import threading

import numpy as np
import pytest
from helpers import After, point_learner, points, same_weights, tiny_cnn
from test_widgets import no_views_left, paused_fit, press, repeats  # noqa: F401
from torch import nn

import imgtoolkit as itk
from imgtoolkit.core.state import cpu_copy
from imgtoolkit.widgets.base import POLLER
from imgtoolkit.widgets.next_fit import next_fit_of

pytestmark = pytest.mark.filterwarnings("ignore:This fit has collapsed")


def pane(view, label):
    """What the page is told of one pane."""
    found = re.search(f'aria-label="{label}" data-pane="([^"]*)"', view.view.html)
    return json.loads(html.unescape(found[1]))


def test_every_tab_follows_a_change_or_says_that_it_is_out_of_date():
    bench = itk.workbench(learn := point_learner())
    learn.fit(1)
    bench.tabs.selected_index = 1
    for change in [
        lambda: learn.model[0].requires_grad_(False),
        lambda: learn.model.__setitem__(2, nn.Linear(32, 32)),
        learn.calibrate,
        lambda: setattr(learn, "data", (points(32), points(20))),
    ]:
        bench.mistakes.refresh()
        change()
        POLLER.sync()
        assert "has changed since" in bench.mistakes.note.value
        assert (
            bench.network.diagram.html()
            == itk.network_explorer(learn.model, learn.example(16)).diagram.html()
        )
    assert "2 steps in an epoch" in bench.data_view.saved_html and bench.plotter.step_box.value == 2


@pytest.mark.parametrize(
    "change",
    [
        lambda learn: learn.model.__setitem__(2, nn.Linear(32, 32)),
        lambda learn: learn.model[0].bias.data.add_(1),
        lambda learn: setattr(learn, "data", (points(32), points(20))),
    ],
)
def test_old_scores_and_an_old_sweep_say_that_they_are_old(change):
    bench = itk.workbench(learn := point_learner(ema=0.5))
    learn.fit(1)
    learn.lr_find(steps=20, trials=False)
    for view, said in [
        (bench.training, bench.training.outcome),
        (bench.finder, bench.finder.verdict),
    ]:
        bench.show(view)
        assert said.value and "changed since" not in said.value
    change(learn)
    POLLER.sync()
    assert "changed since" in bench.finder.verdict.value
    bench.show(bench.training)
    assert "changed since" in bench.training.outcome.value
    learn.fit(1)
    POLLER.sync()
    assert "now" in bench.training.outcome.value


def test_a_calibration_of_edited_weights_is_not_the_fits():
    (learn := point_learner()).fit(1)
    learn.model[0].bias.data.add_(1)
    assert learn.calibrate() == learn.temperature and "calibrate" not in learn.code


def test_a_sweep_stays_visible_and_guards_its_model_when_its_cell_is_run_again():
    paused, go_on, old = threading.Event(), threading.Event(), point_learner()

    class Waits(itk.Callback):
        def after_backward(self, learn):
            paused.set(), go_on.wait(60)

    old.callbacks, weights = [Waits()], cpu_copy(old.model.state_dict())
    (finder := itk.lr_finder(old)).trials.value = False
    finder.run()
    assert paused.wait(60)
    bench = itk.workbench(learn := itk.Learner(old.model, old.data))
    assert bench.tabs.pages[bench.tabs.selected_index] is bench.finder and bench.finder.job.running
    with pytest.raises(RuntimeError, match="Another Learner is busy with this model"):
        learn.fit(1)
    go_on.set()
    finder.job.wait()
    assert bench.finder.sweep is old.sweep and same_weights(learn.model, weights)


def test_a_click_goes_back_to_an_epoch_and_a_path_that_was_left_can_be_returned_to():
    bench = itk.workbench(learn := point_learner())
    view, first = bench.training, learn.fit(4, 0.02)
    POLLER.sync()
    view.view.receive({"picked": 2.1, "curve": "path"})
    assert learn.run.epochs == 4, "a click alone changes nothing"
    press(view, view.question.buttons[0])
    press(view, view.redo_button)
    view.place_box.value = "epoch 2"
    view.job.wait()
    view.peak.value = 0.001
    press(view, view.resume_button)
    assert learn.history.steps["lr"].tolist() == [0.02] * 12 + [0.001] * 12 and repeats(bench)
    assert "fit 1 (left at epoch 4)" in view.view.html
    view.view.receive({"picked": 3.5, "curve": "fit 1 (left at epoch 4)"})
    press(view, view.question.buttons[0])
    assert learn.history == first


def test_a_collapse_offers_the_epoch_before_it_and_flattens_nothing():
    view = itk.training_view(learn := point_learner((points(480), points(41)), optimizer="adamw"))
    sound = learn.fit(1, 0.01).frame
    learn.fit(3, itk.piecewise_linear([0, 0.4, 0.45, 1], [0.01, 0.01, 30, 30]))
    POLLER.sync()
    assert f"before {sound['accuracy'][0]:.1%}, now" in view.outcome.value
    assert pane(view, "Loss")["y"]["high"] < 3 and pane(view, "Learning rate")["y"]["high"] < 1
    assert pane(view, "Loss")["x"]["high"] == 4, "nobody has asked for another fit"
    assert view.back_button.description == "Back to epoch 2"
    press(view, view.back_button)
    assert learn.run.epochs == 2 and learn.planned()["lr"].max() < 1


def test_after_a_head_the_axes_hold_every_score_and_a_default_fit_does_no_harm(photos):
    data = itk.ImageData.from_folder(photos, size=16, batch_size=8)
    learn = itk.Learner(tiny_cnn(), data, optimizer="adamw", progress=False)
    before, view = learn.fit_head().frame.iloc[0], itk.training_view(learn, 2)
    scale = pane(view, "Loss")["y"]
    assert scale["low"] < min(before["valid_loss"], before["train_loss"])
    assert scale["high"] > max(before["valid_loss"], before["train_loss"])

    class Spoils(itk.Callback):
        def after_step(self, learn):
            nn.init.zeros_(learn.model[6].weight)

    learn.callbacks = [Spoils()]
    press(view, view.job.start_button)
    assert learn.evaluate()["accuracy"] == before["accuracy"] and "was undone" in view.outcome.value
    press(view, view.redo_button)
    assert learn.run.epochs == 3 and learn.history.steps["lr"].max() <= 1e-4


def test_a_fit_that_is_taken_back_names_its_metric_in_full(photos):
    def known(outputs, targets):
        return (outputs.argmax(1) == targets).float().mean()

    def spoil(learn):
        nn.init.zeros_(learn.model[6].weight)

    data = itk.ImageData.from_folder(photos, size=16, batch_size=8)
    learn = itk.Learner(tiny_cnn(), data, metrics=[known], progress=False)
    learn.fit_head()
    learn.callbacks = [After(len(learn.history.steps) + learn.steps_per_epoch, spoil)]
    view = itk.training_view(learn, 1)
    press(view, view.job.start_button)
    assert re.search(r"undone \(known: before .*, after ", view.outcome.value)


@pytest.mark.parametrize("until", [None, 1])
def test_try_trains_each_pinned_schedule_from_here_and_one_is_kept(until):
    def begun():
        (learn := point_learner()).fit(2, 0.01, until=until)
        return learn

    bench, twin = itk.workbench(learn := begun(), epochs=2), begun()
    for lr in (0.001, 0.05):
        bench.plotter.overlay(itk.cosine(lr), f"<{lr}>")
    press(bench.training, bench.plotter.try_button)
    assert same_weights(learn.model, twin.model) and bench.training.tried.html.count("Keep<") == 2
    assert "1. &lt;0.001&gt;" in bench.training.view.html
    bench.training.tried.receive({"key": "0"})
    bench.training.job.wait()
    (twin.replan(2, itk.cosine(0.001)), twin.resume()) if until else twin.fit(2, itk.cosine(0.001))
    assert same_weights(learn.model, twin.model) and "kept" in bench.training.tried.html


@pytest.mark.parametrize(
    "schedule",
    [
        itk.one_cycle(0.01),
        itk.cosine(0.01),
        itk.flat_then_cosine(0.01, 0.3),
        itk.warm_up(0.01, 0.9),
    ],
)
def test_a_typed_value_changes_only_what_it_names_late_in_a_fit(schedule):
    bench = itk.workbench(learn := point_learner())
    learn.fit(10, schedule, until=7)
    POLLER.sync()
    was = learn.planned()["lr"]
    for peak in (0.008, 0.004):
        bench.training.peak.value = peak
        assert np.allclose(learn.planned()["lr"], was * peak / 0.01, atol=0.03 * was.max())
        assert bench.training.peak.value == bench.plotter.peak.value == peak
    bench.plotter.momentum.value = 0.8
    bench.training.extend()
    assert learn.planned()["lr"][0] == pytest.approx(0.4 * was[0], rel=0.02)


def test_a_rate_from_a_sweep_is_for_the_next_fit_unless_it_is_applied():
    with paused_fit(4) as bench:
        bench.finder.view.receive({"picked": 0.5, "curve": ""})
        bench.training.stop()
    learn, view = bench.learn, bench.training
    assert learn.planned()["lr"].max() == 0.02 and bench.finder.lr == 0.5
    press(view, view.job.start_button)
    assert "(0.5," in view.question.text.value
    bench.finder.rate.value = 0.004
    press(view, view.question.buttons[1])
    assert learn.history.steps["lr"][4] == 0.004
    learn.fit(2, 0.01, until=1)
    bench.finder.rate.value = 0.002
    bench.finder.apply_button.click()
    assert set(learn.planned()["lr"]) == {0.002}


@pytest.mark.parametrize("lr", [1.0, 30.0])
def test_after_an_undo_train_does_not_repeat_the_rate_that_did_harm(lr):
    view = itk.training_view(learn := point_learner(optimizer="adamw"), 3, 0.02)
    press(view, view.job.start_button)
    view.peak.value = lr
    press(view, view.job.start_button)
    press(view, view.undo_button)
    press(view, view.job.start_button)
    assert learn.history.steps["lr"].max() == 0.02


def test_a_drag_counts_with_the_axis_in_steps():
    bench = itk.workbench(learn := point_learner())
    learn.fit(1)
    bench.plotter.x_axis.value = "step"
    shown = pane(bench.plotter, "Learning rate")
    drag = {"shape": shown["shape"] | {"lr": 0.02}, "changed": ["lr"], "turn": ""}
    bench.plotter.view.receive(drag | {"from": shown["start"]})
    assert next_fit_of(learn).shape.lr == 0.02 and not bench.plotter.message.value


def test_a_stopped_sweep_gives_no_advice_and_a_field_is_refused_in_its_own_words():
    learn = point_learner()
    sweep = learn.lr_find(on_update=lambda so_far: len(so_far().frame) == 70 and learn.stop())
    assert sweep.suggestion is None and "was stopped" in sweep.problem
    bench = itk.workbench(learn)
    bench.finder.steps.value = "many"
    bench.finder.run()
    bench.training.peak.value = -1
    assert "Steps: &#x27;many&#x27; must be a whole number" in bench.finder.message.value
    assert "Peak LR: -1 must be a number above 0." in bench.training.message.value
    assert "Error" not in bench.finder.message.value + bench.training.message.value


def test_what_a_thread_drew_is_sent_again_when_the_page_asks(monkeypatch):
    view, sent = itk.training_view(learn := point_learner()), []
    with_main = lambda *_, **__: sent.append(threading.current_thread().name)  # noqa: E731
    monkeypatch.setattr(view.bar, "_send", with_main)
    learn.start(lambda: (learn.fit(1, callbacks=[After(0)]), POLLER.sync())).wait()
    view._frame.receive({"poll": True})
    assert sent[-1] == "MainThread" and "finished" in view.bar.value
