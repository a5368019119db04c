"""Decisions reach the model and its export, and the views that show them stay true."""

import re
import shutil
import warnings

import pytest
import torch
from helpers import noisy_folder, point_learner, same_weights, tiny_cnn
from torch import nn

import imgtoolkit as itk
from imgtoolkit.widgets.base import POLLER

SMALL = {"size": 8, "backend": "torch", "cache": False}
pytestmark = pytest.mark.filterwarnings("ignore::imgtoolkit.DataWarning")


@pytest.fixture(autouse=True)
def no_views_left():
    yield
    for panel in list(POLLER.panels):
        panel.close()


@pytest.fixture
def root(tmp_path):
    """Five red images are filed as blue."""
    root = noisy_folder(tmp_path / "photos", 25)
    for i in range(5):
        (root / f"red/{i}.jpg").rename(root / f"blue/<i>{i}.jpg")
    return root


def colours():
    torch.manual_seed(0)
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3))


def learner(root, **options):
    data = itk.ImageData.from_folder(root, **SMALL)
    return itk.Learner(colours(), data, progress=False, seed=0, **options)


def audited(source, **options):
    view = itk.review(source, model=colours(), **options)
    view.job.start()
    view.job.wait()
    return view


def press(view, *keys):
    for key in keys:
        view.card.receive({"key": key})


def train(view):
    POLLER.sync()  # its thread may have drawn last while an export kept the Learner busy
    assert not view.training.start_button.disabled
    view.training.start_button.click()
    view.training.wait()
    assert view.training.error is None


def test_decisions_reach_the_head_and_the_export(root, tmp_path):
    learn, file = learner(root, run_dir=tmp_path / "run"), tmp_path / "model.safetensors"
    learn.fit_head()
    view, before = audited(learn, export=file), learn.data.frame
    assert view.training.start_button.disabled
    press(view, "grid", "select labels", "all relabel")
    assert "5 relabelled" in view.summary.value and "<i>" not in view.card.html
    with pytest.warns(UserWarning, match="ignores the latest decisions"):
        learn.export(file)
    train(view)
    assert learn.data.frame["split"].equals(before["split"])
    assert (learn.data.frame["label"] != before["label"]).sum() == 5
    assert "now 100.0%" in view.outcome.value and "changed since this audit" in view.note.value
    assert view.training.start_button.disabled

    (fresh := learner(root)).fit_head()
    assert same_weights(fresh.model, learn.model)
    assert same_weights(itk.load_classifier(file, model=colours()).model, learn.model)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*latest decisions")
        learn.export(file)
    learner(root, run_dir=tmp_path / "run").fit_head(resume="strict")  # as a restart does


def test_undo_returns_to_the_earlier_head_and_the_export_is_said_to_be_another(root, tmp_path):
    (learn := learner(root)).fit_head()
    view, weight = audited(learn, export=tmp_path / "m.safetensors"), learn.model[2].weight.clone()
    press(view, "grid", "select labels", "all relabel")
    train(view)
    assert "Exported to" in view.outcome.value
    (training := itk.training_view(learn)).undo()
    training.job.wait()
    assert torch.equal(learn.model[2].weight, weight) and "no longer" in training.outcome.value
    assert "holds fit 2" in view.outcome.value and "Not in the model" in view.outcome.value
    training.redo_button.click()
    training.job.wait()
    assert learn.run.fit.number == 1 and training.redo_button.disabled


def test_a_replanned_fit_is_repeated_at_the_rate_that_it_ended_with(root):
    (learn := learner(root)).fit(3, 0.5, until=1)
    learn.replan(3, itk.cosine(0.001))
    learn.resume()
    (view := audited(learn)).result.drop("green/1.jpg")
    train(view)
    assert learn.history.steps["lr"][learn.run.fit.first_step :].max() == 0.001


def test_a_swapped_layer_outdates_the_fits_scores(root):
    model = nn.Sequential(nn.ReLU(), *colours()[:2], nn.Linear(3, 3, bias=False))
    learn = itk.Learner(model, itk.ImageData.from_folder(root, **SMALL), progress=False)
    learn.fit_head()
    assert learn.is_as_fitted
    model[0] = nn.Sigmoid()
    assert not learn.is_as_fitted and "no longer" in itk.training_view(learn).outcome.value


def test_a_stopped_head_fit_leaves_the_old_head(root, tmp_path, monkeypatch):
    class Stop(itk.Callback):
        def before_fit(self, learn):
            learn.stop()

    (learn := learner(root)).fit_head()
    view, weight = audited(learn), learn.model[2].weight.clone()
    press(view, "grid", "select labels", "all drop")
    monkeypatch.setenv("IMGTOOLKIT_CACHE", str(tmp_path / "empty"))  # so that there is work to stop
    learn.callbacks = [Stop()]
    train(view)
    assert learn.run.fit.number == 0 and torch.equal(learn.model[2].weight, weight)
    learn.callbacks = []
    train(view)
    assert "Trained with the decisions" in view.outcome.value


@pytest.mark.parametrize("schedule", [itk.cosine(0.02), lambda at: 0.02 * (1 - at)])
def test_any_other_run_gets_a_fit_like_its_last(root, tmp_path, schedule):
    (learn := learner(root)).fit(2, schedule)
    view = audited(learn, corrections=tmp_path / "elsewhere.csv")
    view.result.drop([*learn.data.valid.paths[:2], *root.glob("green/*")])
    view.sync()
    train(view)
    rates = learn.history.steps["lr"]
    assert [fit.epochs for fit in learn.run.fits] == [2, 2] and rates.iloc[-2] == rates.iloc[0]
    assert learn.classes == ["blue", "green", "red"] and "not comparable" in view.outcome.value


def test_an_untrained_learner_gets_only_the_data_and_an_unfrozen_one_a_new_head(root):
    view = audited(learn := learner(root))
    view.result.drop("green/1.jpg")
    view.sync()
    assert view.training.start_button.description == "Apply these decisions"
    train(view)
    assert len(learn.data.frame) == 74 and not learn.run.fits and not view.outcome.value
    learn.fit_head()
    learn.fit(1)
    for image in ("green/2.jpg", "green/3.jpg"):
        view.result.drop(image)
        view.sync()
        train(view)
    assert [fit.number for fit in learn.run.fits] == [0, 1, 3]
    learn.undo()
    view.sync()
    assert "Not in the model" in view.outcome.value


def test_a_conflict_is_not_dropped_in_bulk(root):
    shutil.copy(root / "green/9.jpg", root / "green/9 copy.jpg")
    shutil.copy(root / "green/8.jpg", root / "red/other.jpg")
    view = audited(root)
    press(view, "grid", "select page", "all drop", "all drop")
    assert "conflict" in view.message.value and "1 selected" in view.card.html
    assert not view.result.decisions["path"].str.endswith("other.jpg").any()
    assert "6 dropped" in view.summary.value and "open the data again" in view.outcome.value
    press(view, "select page", "all undo")
    assert view.result.decisions.empty
    press(view, re.search(r'data-key="(open \w+)"', view.card.html)[1])
    assert "itk-zoomed" in view.card.html


def test_a_run_reopens_with_the_labels_that_it_had(root, tmp_path):
    manifests = {}
    for name, image in [("plain", "blue/<i>0.jpg"), ("corrected", "blue/<i>1.jpg")]:
        (learn := learner(root, run_dir=tmp_path / name)).fit(2, until=1)
        manifests[name], found = learn.data.manifest, audited(learn).result
        found.relabel(image, "red")
        found.drop(f"green/{len(name)}.jpg")
    found.undo("green/5.jpg")
    for name, manifest in manifests.items():
        learn = itk.Run.open(tmp_path / name).learner(colours())
        assert learn.data.manifest.equals(manifest)
        learn.resume(progress=False)
    train(itk.review(learn))
    assert learn.data.manifest.equals(itk.ImageData.from_folder(root, **SMALL).manifest)


def test_review_and_mistakes_follow_the_learner(root, photos):
    (learn := learner(root)).fit_head()
    review, mistakes = audited(learn), itk.mistakes(learn)
    press(review, "grid", "select labels", "all keep")
    assert "⚠" not in mistakes.note.value
    press(review, "select page", "all drop")
    assert "before the latest decisions" in mistakes.note.value
    for change in [
        lambda: learn.model.requires_grad_(False),
        lambda: learn.model.__setitem__(2, nn.Linear(3, 3)),
        learn.calibrate,
        lambda: setattr(learn, "data", itk.ImageData.from_folder(photos, **SMALL)),
    ]:
        mistakes.refresh()
        assert "changed since" not in mistakes.note.value
        change()
        POLLER.sync()
        assert "changed since" in mistakes.note.value
    assert (
        review.result is None
        and not review.card.html
        and f"go to {photos.name}/" in review.summary.value
    )


def test_saliency_names_its_files_and_enlarges_beside_the_plain_image(root):
    learn = itk.Learner(tiny_cnn(), itk.ImageData.from_folder(root, **SMALL))
    html = itk.explain(learn, [root / "blue/<i>0.jpg"])._repr_html_()
    assert "blue/&lt;i&gt;0.jpg" in html and html.partition("</summary>")[2].count("<img") == 2


def test_the_run_browser_filters_orders_and_finds_new_runs(tmp_path, monkeypatch):
    def names():
        POLLER.sync()
        return re.findall('aria-label="Open (.*?)"', browser.listing.html)

    monkeypatch.setattr("imgtoolkit.widgets.runs._RESCAN_SECONDS", 0)
    monkeypatch.setattr("imgtoolkit.widgets.runs._RESCAN_SHARE", 1e9)
    browser = itk.run_browser(tmp_path)
    for name, optimizer in [("run-10", "sgd"), ("run-2", "adamw")]:
        point_learner(optimizer=optimizer, run_dir=tmp_path / name).fit(1)
    assert names() == ["run-2", "run-10"]
    assert "best accuracy" in browser.listing.html and "SGD" in browser.listing.html
    for column in [*browser.table.frame.columns, "run", "run"]:
        browser.listing.receive({"key": f"sort:{column}"})
        assert not browser.message.value
    assert names() == ["run-10", "run-2"]
    for text, found in [("finished OPT=sgd", ["run-10"]), ("n-2", ["run-2"]), ("run=sgd", [])]:
        browser.filter.value = text
        assert names() == found and not browser.message.value
