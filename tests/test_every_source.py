"""Arrays, Datasets, shards and Parquet do all that a folder does."""

import pickle
import tempfile
import warnings

import numpy as np
import pytest
import torch
from helpers import After, assert_same_run, tiny_cnn
from model_helpers import tiny_dinov2
from simulated_gpu import simulated_gpu
from source_helpers import CLASSES, write_sources
from torch import nn

import imgtoolkit as itk
from imgtoolkit.analysis.mistakes import Mistakes
from imgtoolkit.cli import main

ON_DISK = ["shards", "tar", "zip", "hub parquet", "snappy"]
KINDS = ["arrays", "frame", "torchvision", "hub dataset", *ON_DISK]
pytestmark = pytest.mark.filterwarnings("error::imgtoolkit.DataWarning")


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return write_sources(tmp_path_factory.mktemp("sources"))


def colours():
    torch.manual_seed(0)
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3))


@pytest.mark.parametrize("backend", ["dali", "torch"])
@pytest.mark.parametrize(("cache", "size"), [(True, 12), (True, 24), (False, 12)])
@pytest.mark.parametrize("kind", KINDS)
def test_the_same_images_give_the_same_batches_as_a_folder(sources, kind, backend, cache, size):
    options = {"size": size, "batch_size": 7, "backend": backend, "cache": cache, "erase": 0.3}
    ours, folder = (sources[name][0](**options) for name in (kind, "folder"))
    assert ours.classes == CLASSES and not ours.frame["group"].any()
    for side in ("train", "train", "valid", "test"):
        for (x, y), (same_x, same_y) in zip(
            getattr(ours, side), getattr(folder, side), strict=True
        ):
            assert torch.equal(x, same_x) and torch.equal(y, same_y)


@pytest.mark.parametrize("kind", KINDS)
def test_a_stopped_run_resumes_exactly_and_ships(sources, kind, tmp_path):
    def learner(name, run, *callbacks):
        data = sources[name][0](size=12, batch_size=7)
        options = {"run_dir": tmp_path / run, "seed": 0, "progress": False}
        learn = itk.Learner(tiny_cnn(), data, callbacks=callbacks, **options)
        learn.fit(2, 0.02, resume=True)
        return learn

    assert learner(kind, "run", After(8)).position.step == 8
    learn = learner(kind, "run")
    assert_same_run(learn, learner("folder", "whole"))

    classifier = itk.load_classifier(
        learn.export(tmp_path / "m.safetensors", force=True), tiny_cnn()
    )
    shipped = classifier.probabilities(learn.data.valid.paths)
    assert list(shipped.index) == learn.data.valid.paths
    np.testing.assert_allclose(shipped, learn.predict().probabilities, atol=1e-2)
    if kind in ON_DISK:
        again = itk.Run.open(tmp_path / "run").learner(tiny_cnn())
        assert again.evaluate() == learn.evaluate()
        assert len(list(pickle.loads(pickle.dumps(sources[kind][0](cache=False, size=12).valid))))


@pytest.mark.parametrize("kind", KINDS)
def test_a_wrong_label_is_shown_found_and_corrected(sources, kind, tmp_path):
    options = {"size": 12, "corrections": tmp_path / "decided.csv"}
    options["corrections"].touch()
    learn = itk.Learner(colours(), data := sources[kind][0](**options), progress=False)
    learn.fit_head()
    mistakes = Mistakes(learn.predict(data.train))
    worst = mistakes.frame[:1]
    assert worst["path"].item() == data.frame["path"][0]
    assert mistakes.thumbnail(worst.index[0]).mean(axis=(0, 1)).argmax() == 0
    convolutional = itk.Learner(tiny_cnn(), data)
    assert itk.explain(convolutional, mistakes.images(worst)).paths == [*worst["path"]]

    view = itk.review(learn)
    view.job.start()
    view.job.wait()
    assert "data:image/jpeg" in view.card.html and "unreadable" not in view.card.html
    view.close()
    found = itk.audit(learn, progress=False)
    assert found.frame[["path", "suggested"]].values.tolist() == [[data.frame["path"][0], "red"]]
    found.relabel(found.frame["path"])
    earlier = itk.review(sources[kind][0](**options))
    assert "Decided earlier" in earlier.card.html and "unreadable" not in earlier.card.html
    earlier.close()
    assert sources[kind][0](**options).frame["label"][:2].tolist() == ["red", "blue"]


@pytest.mark.parametrize("kind", ["arrays", "hub dataset", "shards", "snappy"])
def test_both_recipes(sources, kind, tmp_path):
    opener, path = sources[kind]
    recipe, plain = (itk.fast_recipe(x, epochs=1) for x in (path or opener(), sources["folder"][1]))
    assert recipe.learn.data.options == plain.learn.data.options
    assert torch.equal(
        next(iter(recipe.learn.data.train))[0], next(iter(plain.learn.data.train))[0]
    )

    small = {"size": 28, "mean": (0.5,) * 3, "std": (0.25,) * 3}
    tiny_dinov2(tmp_path)
    source, options = (path, small) if path else (opener(**small), None)
    with warnings.catch_warnings(action="ignore"):  # of the normalisation
        learn = itk.fine_tune(source, tmp_path, data_options=options, epochs=1, progress=False)
    assert learn.predict(learn.data.test).accuracy > 0.8
    assert str(tmp_path.parent) not in learn.report(tmp_path / "report.html").read_text()


@pytest.mark.parametrize("kind", ["shards", "hub parquet"])
def test_the_command_line(sources, kind, tmp_path, capsys):
    path, file = sources[kind][1], str(tmp_path / "model.safetensors")
    assert main(["train", str(path), "--recipe=fast", "--epochs=8", f"--export={file}"]) == 0
    test = f"{path}/**/test-*.{'tar' if kind == 'shards' else 'parquet'}"
    capsys.readouterr()
    assert main(["evaluate", file, test]) == 0 and "6 images" in capsys.readouterr().out
    assert main(["predict", file, test]) == 0 and capsys.readouterr().out.count("\n") == 7
    assert main(["evaluate", file, str(path)]) == 1 and "holds a split" in capsys.readouterr().err


def test_predicting_from_memory_writes_no_file_and_keeps_its_pipeline(
    photos, tmp_path, monkeypatch
):
    learn = itk.Learner(tiny_cnn(), itk.ImageData.from_folder(photos, size=12), progress=False)
    file, upload = learn.export(tmp_path / "m.safetensors", force=True), next(photos.glob("*/*"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with simulated_gpu() as counts:
        classifier = itk.load_classifier(file, tiny_cnn())
        for count in (1, 3, 2, 1):
            assert len(classifier.predict([itk.read_image(upload)] * count)) == count
            assert len(classifier.predict(upload.read_bytes())) == 1
        assert counts.pipelines == 1
    assert len(learn.predict([itk.read_image(upload), upload.read_bytes(), upload])) == 3
