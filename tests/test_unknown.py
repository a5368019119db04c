"""A shipped model says "unknown", is small, runs elsewhere, and comes with its report."""

import json
import shutil
import sys
from html.parser import HTMLParser

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from PIL import Image
from test_fine_tune import QUIET, garments
from torch import nn

import imgtoolkit as itk
from imgtoolkit.cli import main
from imgtoolkit.deploy import int8

pytestmark = pytest.mark.filterwarnings("ignore::imgtoolkit.DataWarning")
ODD = "<b>&$x$"


def network(c_out=3):
    torch.manual_seed(0)
    return itk.XResNet(1, [1], c_out=c_out, widths=(48,), stem_stride=1)


@pytest.fixture(scope="module")
def learn(tmp_path_factory):
    root = garments(tmp_path_factory.mktemp("shop"), dict.fromkeys(["bag", "coat", "sandal"], 80))
    (root / "bag").rename(root / ODD)
    data = itk.ImageData.from_folder(root, size=16, batch_size=16, device="cpu", pad_crop=1)
    run_dir = tmp_path_factory.mktemp("run")
    learn = itk.Learner(network(), data, run_dir=run_dir, seed=0, **QUIET)
    learn.fit(3, 0.01)
    learn.calibrate()
    return learn


@pytest.fixture(scope="module")
def junk(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("junk"), np.random.default_rng(0)
    Image.fromarray(rng.integers(0, 256, (16, 16, 3), np.uint8)).save(folder / "noise.png")
    for colour in ("red", "blue"):
        Image.new("RGB", (28, 28), colour).save(folder / f"{colour}.png")
    return [str(path) for path in sorted(folder.iterdir())]


@pytest.fixture(scope="module")
def onnx_file(learn, tmp_path_factory):
    return learn.export(tmp_path_factory.mktemp("onnx") / "model.onnx")


def pixels(path):
    return np.asarray(Image.open(path).convert("RGB"))


def test_junk_is_unknown_and_nothing_else_changes(learn, junk):
    said, plain = learn.predict(junk, threshold=0.6), learn.predict(junk, unknown=False)
    assert {*said.frame["predicted"]} == {"unknown"} and said.frame["probability"].max() < 0.5
    assert torch.equal(said.logits, plain.logits) and "unknown" not in {*plain.frame["predicted"]}
    own, plain = learn.predict(), learn.predict(unknown=False)
    assert (own.probabilities - plain.probabilities).abs().amax(dim=1).median() < 1e-3
    assert own.is_unknown.float().mean() < 0.03


def test_scores_take_the_best_class_and_count_the_unknown_apart(learn, junk, tmp_path):
    for name, file in zip(learn.classes, junk, strict=True):
        (tmp_path / name).mkdir()
        shutil.copy(file, tmp_path / name)
    scores, found = learn.evaluate(tmp_path), learn.predict(tmp_path)
    assert scores.unknown == 3 and scores["accuracy"] == found.accuracy
    assert itk.Mistakes(found).confusion().to_numpy().sum() == 3


def test_it_belongs_to_the_weights_that_it_was_fitted_for(learn, junk):
    expected = learn.predict(junk).known
    later, twin = itk.Run.open(learn.run_dir).learner(), learn.branch()
    twin.fit(1, 1e-4)
    with pytest.warns(UserWarning, match="no image is called unknown"):
        assert twin.predict(junk).known is None
    twin.undo()
    for other in (later, twin):
        assert torch.equal(other.predict(junk).known, expected)


def test_both_formats_and_the_command_line_say_the_same(learn, junk, onnx_file, tmp_path, capsys):
    images = [*junk, *learn.data.valid.paths[:20]]
    expected, file = learn.predict(images), learn.export(tmp_path / "model.safetensors")
    for classifier in map(itk.load_classifier, (file, onnx_file)):
        assert [*classifier.predict(images)["label"]] == [*expected.frame["predicted"]]
        served = classifier.probabilities(images)
        np.testing.assert_allclose(served, expected.probabilities, atol=1e-3)
        assert "unknown" not in {*classifier.predict(junk, unknown=False)["label"]}
    session = onnxruntime.InferenceSession(onnx_file)
    sums = [np.sum(*session.run(None, {"image": pixels(path)})) for path in images]
    np.testing.assert_allclose(sums, expected.known, atol=0.05)
    for flags, count in [([], 3), (["--no-unknown"], 0)]:
        assert main(["predict", str(file), *junk, *flags]) == 0
        assert capsys.readouterr().out.count(",unknown,") == count
    (other := itk.Learner(network(), learn.data, **QUIET)).load(file)
    assert torch.equal(other.predict(images).known, expected.known)
    plain = itk.load_classifier(learn.export(file, unknown=False))
    assert "unknown" not in {*plain.predict(junk)["label"]}


def test_blank_frames_are_unknown_however_wide_the_limit(learn, tmp_path):
    rng, few = np.random.default_rng(0), tmp_path / "few" / learn.classes[0]
    few.mkdir(parents=True)
    for i in range(5):  # so few, and so odd, that the limit lets nearly anything in
        Image.fromarray(rng.integers(0, 256, (3, 3, 3), np.uint8)).resize((28, 28)).save(
            few / f"{i}.png"
        )
    for colour in ("black", "white"):
        Image.new("RGB", (40, 30), colour).save(tmp_path / f"{colour}.png")
    twin = learn.branch()
    for _ in range(2):
        twin.calibrate(few.parent)
        assert twin.predict(sorted(tmp_path.glob("*.png"))).is_unknown.all()
        assert not twin.predict().is_unknown.any() or len([*few.iterdir()]) < 5
        next(few.iterdir()).unlink()  # then validation sets the limit


def test_a_class_called_unknown_stays_apart():
    known = torch.tensor([0.9, 0.1])
    found = itk.Predictions(torch.tensor([[0.0, 3.0]] * 2), None, ["cat", "Unknown"], known=known)
    assert [*found.frame["predicted"]] == ["Unknown", "(unknown)"]


def test_several_labels_are_unknown_as_a_whole(tmp_path):
    rng, rows = np.random.default_rng(0), []
    for i, hot in enumerate(rng.integers(0, 2, (100, 2))):
        image = (rng.integers(0, 60, (8, 8, 3)) + 150 * np.r_[hot, 0]).astype(np.uint8)
        Image.fromarray(image).save(tmp_path / f"{i}.png")
        rows.append((f"{i}.png", [name for name, has in zip("rg", hot, strict=True) if has]))
    frame = pd.DataFrame(rows, columns=["path", "label"])
    data = itk.ImageData.from_dataframe(frame, root=tmp_path, size=8)
    (learn := itk.Learner(nn.Sequential(nn.Flatten(), nn.Linear(192, 2)), data, **QUIET)).fit_head()
    Image.new("RGB", (8, 8), "blue").save(blue := tmp_path / "blue.png")
    said = learn.predict([blue, tmp_path / "0.png"]).frame["predicted"]
    assert [*said] == [["unknown"], sorted(rows[0][1])]


def test_the_bare_network_takes_any_batch_and_states_its_preprocessing(learn, junk, tmp_path):
    file, images = learn.export(tmp_path / "bare.onnx", preprocess=False), learn.data.valid.paths
    session = onnxruntime.InferenceSession(file)
    steps = json.loads(session.get_modelmeta().custom_metadata_map["preprocessing"])
    assert (steps["size"], steps["resize_mode"], steps["crop_pct"]) == ([16, 16], "crop", 1)
    shrunk = [Image.fromarray(pixels(p)).resize(steps["size"], Image.BILINEAR) for p in images]
    batch = ((np.stack(shrunk) / 255 - steps["mean"]) / steps["std"]).transpose(0, 3, 1, 2)
    for count in (1, 7):
        (found,) = session.run(None, {"images": batch[:count].astype(np.float32)})
        np.testing.assert_allclose(found, learn.predict().probabilities[:count], atol=0.05)
    assert {*itk.load_classifier(file).predict(junk)["label"]} == {"unknown"}
    with pytest.raises(ValueError, match=r"End the name in \.onnx"):
        learn.export(tmp_path / "m.safetensors", int8=True)


def test_int8_is_measured_and_a_file_that_lost_too_much_is_refused(
    learn, junk, onnx_file, tmp_path, capsys, monkeypatch
):
    file = learn.export(tmp_path / "small.onnx", int8=True)
    said, small = capsys.readouterr().out, itk.load_classifier(file)
    assert file.stat().st_size < 0.6 * onnx_file.stat().st_size
    answers = small.predict(learn.data.valid.paths)["label"]
    agreeing = (answers == learn.predict().frame["predicted"]).mean()
    assert agreeing > 0.9 and f"agree on {agreeing:.1%}" in said and " ms " in said
    assert {*small.predict(junk)["label"]} == {"unknown"}

    def ruined(proto, loader, rounded=int8._rounded):
        for weight in (proto := rounded(proto, loader)).graph.initializer:
            if len(weight.dims) == 4:
                weight.raw_data = weight.raw_data[::-1]
        return proto

    content = file.read_bytes()
    monkeypatch.setattr(int8, "_rounded", ruined)
    with pytest.raises(ValueError, match="loses too much"):
        learn.export(file, int8=True)
    assert file.read_bytes() == content


def test_openvino_gives_onnxruntimes_answers(learn, junk, onnx_file, monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino_telemetry", None)  # which would report the import
    import openvino

    served = openvino.Core().compile_model(onnx_file, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    session = onnxruntime.InferenceSession(onnx_file)
    for i, path in enumerate([*junk, *learn.data.valid.paths[:20]]):
        image = np.array(Image.fromarray(pixels(path)).resize((16 + 31 * i, 20 + 17 * i)))
        np.testing.assert_allclose(
            served(image)[0], *session.run(None, {"image": image}), atol=0.01
        )


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.text, self.sources, self.code = "", [], ""
        self.feed(file.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        assert tag not in ("script", "link", "iframe")
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.text += text
        self.code += text * (self.lasttag == "pre")


def test_a_report_stands_alone_names_no_path_and_its_code_repeats_the_run(
    learn, tmp_path, monkeypatch
):
    state, revision = torch.get_rng_state(), learn.revision
    page = Page(file := learn.report(tmp_path / "report.html"))
    assert torch.equal(torch.get_rng_state(), state) and learn.revision == revision
    assert learn.predict().accuracy_text() in page.text and ODD in page.text
    assert all(source.startswith(("data:", "#")) for source in page.sources) and page.sources
    assert str(learn.data.root.parent) not in file.read_text(encoding="utf-8")

    monkeypatch.chdir(learn.data.root.parent)
    exec(page.code.replace("model = ...", "model = network()"), names := {"network": network})
    assert torch.equal(names["learn"].predict().probabilities, learn.predict().probabilities)

    learn.report(file)
    (mine := tmp_path / "mine.html").write_text("<p>mine</p>")
    with pytest.raises(FileExistsError, match="is not a report"):
        learn.report(mine)


def test_the_command_line_reports_on_an_export_and_sees_its_training_images(
    learn, onnx_file, tmp_path
):
    file = tmp_path / "report.html"
    assert main(["evaluate", str(onnx_file), str(learn.data.root), "--report", str(file)]) == 0
    page, count = Page(file), len(learn.data.train.indices)
    assert f"{count} of those are here" in page.text and "without the images that leak" in page.text
    assert str(tmp_path.parent) not in file.read_text(encoding="utf-8")


def test_the_limit_follows_the_tail_of_the_distances():
    from imgtoolkit.engine.familiarity import _bounds

    rng = np.random.default_rng(0)
    for draw in (rng.normal, rng.gumbel, rng.logistic):
        limits = [_bounds(torch.tensor(0.5 * draw(size=120)))[0].item() for _ in range(100)]
        assert 0.004 < (0.5 * draw(size=(5000, 1)) > limits).mean() < 0.02
