"""Exports: images in any form, the same function or none, damage, and ONNX."""

import io
import json
import shutil
import warnings

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
import timm
import torch
from helpers import TESTS, python, same_weights, tiny_cnn
from model_helpers import tiny_transformer
from PIL import Image, ImageCms
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from sklearn.metrics import accuracy_score, log_loss, recall_score
from torch import nn

import imgtoolkit as itk
from imgtoolkit.data.loading.plan import centre_share
from imgtoolkit.data.loading.preprocessing import describe_preprocessing, loader_from_description
from imgtoolkit.deploy.card import pipeline_options
from imgtoolkit.deploy.classifier import Shipment, export_classifier
from imgtoolkit.deploy.onnx_file import preprocessing_nodes
from imgtoolkit.deploy.weights_file import read_export


def xresnet(c_out=3):
    torch.manual_seed(0)
    return itk.XResNet(1, [1], c_out=c_out, widths=[8], stem_stride=2, act_cls=itk.Mish)


def scene(height, width, seed=0):
    """Smooth enough to be a photo, and different everywhere."""
    coarse = np.random.default_rng(seed).integers(0, 256, (9, 11, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


@pytest.fixture(scope="module")
def data(photos):
    return itk.ImageData.from_folder(photos, size=32, batch_size=8, backend="torch", device="cpu")


@pytest.fixture(scope="module")
def exported(data, tmp_path_factory):
    learn = itk.Learner(xresnet(), data, precision="fp32", progress=False, seed=0)
    learn.fit(2, 0.01)
    return learn.export(tmp_path_factory.mktemp("export") / "model.safetensors")


def export(model, data, path, **options):
    return export_classifier(Shipment(model, **options), data, path)


def awkward_files(folder):
    (exif := Image.Exif())[0x0112] = 6
    lab = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    scene(300, 420).save(folder / "large.jpg", exif=exif, icc_profile=lab)
    scene(40, 60).save(folder / "turned.png", exif=exif)
    scene(40, 60).save(folder / "turned.tiff", exif=exif)
    scene(40, 60).convert("CMYK").save(folder / "print.jpg")
    scene(40, 60).convert("P").save(folder / "palette.png", transparency=15)
    (clear := scene(40, 60)).putalpha(scene(40, 60, 1).convert("L"))
    clear.save(folder / "clear.png")
    Image.fromarray(np.asarray(scene(40, 60).convert("L"), np.uint16) * 257).save(
        folder / "deep.png"
    )
    return sorted(folder.iterdir())


def test_every_form_of_an_image_gives_what_its_file_does(exported, tmp_path):
    classifier = itk.load_classifier(exported, device="cpu")
    for file in awkward_files(tmp_path):
        with file.open("rb") as opened, Image.open(file) as lazy, Image.open(file) as loaded:
            loaded.load()
            opened.read(5)
            content = file.read_bytes()
            forms = [
                content,
                io.BytesIO(content),
                opened,
                lazy,
                loaded,
                Image.open(io.BytesIO(content)),
            ]
            expected = classifier.preprocess(file)
            assert all(torch.equal(classifier.preprocess(form), expected) for form in forms), file
            assert opened.tell() == 5
            decoded = classifier.preprocess([loaded.copy(), itk.read_image(file)])
            room = 0.1 if file.name == "large.jpg" else 0  # which a file is decoded smaller for
            assert (decoded - expected).abs().max() <= room, file
            names = classifier.predict([file, opened, lazy, content])["path"].tolist()
            assert names == [*[str(file)] * 3, "image 3"]


def test_a_changed_pil_image_is_not_taken_for_its_file(exported, tmp_path):
    classifier = itk.load_classifier(exported)
    scene(40, 60).save(file := tmp_path / "photo.png")
    (image := Image.open(file)).paste("red", (0, 0, 30, 40))
    assert torch.equal(classifier.preprocess(image), classifier.preprocess(np.array(image)))
    assert not torch.equal(classifier.preprocess(image), classifier.preprocess(file))
    assert len(classifier.predict(np.stack([image, image]))) == 2 and classifier.predict([]).empty


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (np.zeros((5, 20, 20), np.uint8), "image 1 .* H×W×3"),
        (np.zeros((20, 20, 3)), "float64"),
        (torch.zeros(3, 20, 20), "not normalised"),
        (b"<html>", "Cannot read image 1: it is empty or not"),
        (io.StringIO("text"), "open as text"),
        (pd.DataFrame({"path": []}), "DataFrame is not an image"),
        (None, "NoneType is not an image"),
        ([[0, 0, 0]], "flat list"),
    ],
)
def test_what_is_no_image_is_named(exported, bad, words):
    with pytest.raises((TypeError, ValueError), match=words):
        itk.load_classifier(exported).predict([scene(20, 20), bad])


def test_temperature_threshold_and_skipping(exported, data, photos, tmp_path):
    plain = itk.load_classifier(exported)
    soft = itk.load_classifier(export(plain.model, data, tmp_path / "soft", temperature=2.5))
    with torch.no_grad():
        expected = (plain.model(plain.preprocess(photos)) / 2.5).softmax(1).cpu().numpy()
    np.testing.assert_allclose(soft.probabilities(photos), expected, atol=1e-5)
    middle = float(np.median(expected.max(1)))
    table = soft.predict(photos, threshold=middle)
    assert (table["label"] == "unsure").tolist() == (expected.max(1) < middle).tolist()
    with pytest.warns(UserWarning, match="Skipped image 0"):
        table = soft.predict([b"junk", scene(20, 20)], on_bad_file="skip")
    assert table["path"].tolist() == ["image 1"]


def test_evaluate_matches_classes_by_name_and_agrees_with_scikit_learn(exported, photos, tmp_path):
    classifier, folder = itk.load_classifier(exported), shutil.copytree(photos, tmp_path / "test")
    shutil.rmtree(folder / "blue")
    (folder / "red/broken.jpg").write_text("no image")
    with pytest.warns(UserWarning, match=r"broken\.jpg"):
        result = classifier.evaluate(folder)
    chances = classifier.probabilities(result.frame["path"])
    truth, said = [path.split("/")[-2] for path in chances.index], chances.idxmax(axis=1)
    assert len(truth) == 28 and result["accuracy"] == pytest.approx(accuracy_score(truth, said))
    assert result["loss"] == pytest.approx(
        log_loss(truth, chances, labels=classifier.classes), abs=1e-4
    )
    recalls = recall_score(truth, said, labels=["green", "red"], average=None)
    assert result.per_class["recall"][["green", "red"]].tolist() == pytest.approx(recalls)
    with pytest.raises(ValueError, match="no labels"):
        classifier.evaluate(photos / "red")
    (folder / "green").rename(folder / "lime")
    with pytest.raises(ValueError, match=r"does not know the classes \['lime'\]"):
        classifier.evaluate(folder)


def vit(pool=None, **options):
    torch.manual_seed(0)
    model = timm.create_model("test_vit", num_classes=3, img_size=32, **options)
    if pool:
        model.reset_classifier(3, pool)
    return model


REBUILT = {
    "pooled later": lambda: vit("avg"),
    "pooled when built": lambda: vit(global_pool="max"),
    "other heads and depth": lambda: vit(num_heads=4, depth=2),
    "cnn pooling": lambda: timm.create_model("test_resnet", num_classes=3, global_pool="avgmax"),
    "transformers' own": lambda: tiny_transformer("vit", num_labels=3),
}


@pytest.mark.parametrize("kind", REBUILT)
def test_options_that_weights_do_not_show_are_recorded(kind, data, photos, tmp_path):
    with warnings.catch_warnings(action="error", category=UserWarning):
        classifier = itk.load_classifier(
            export(model := REBUILT[kind](), data, tmp_path / "m"), device="cpu"
        )
    assert model.training
    outputs = model.eval()(classifier.preprocess(photos))
    expected = getattr(outputs, "logits", outputs).softmax(1).detach()
    np.testing.assert_allclose(classifier.probabilities(photos), expected, atol=1e-6)


def test_a_model_that_cannot_be_described_says_so_and_no_other_function_takes_its_weights(
    data, tmp_path
):
    def sharpened():
        (model := vit()).blocks[0].attn.forward = lambda x, **_: x
        return model

    with pytest.warns(UserWarning, match="will need it as model="):
        file = export(sharpened(), data, tmp_path / "m")
    assert itk.load_classifier(file, sharpened()).classes == data.classes
    before = (other := vit()).state_dict()["head.bias"].fill_(1).clone()
    with pytest.raises(ValueError, match="gives other outputs"):
        itk.load_classifier(file, other)
    assert torch.equal(other.head.bias, before)


def test_weights_for_other_data_follow_its_class_order(exported):
    found, model = read_export(exported), xresnet().eval()
    weights = found.weights_for(model, found.classes[::-1])
    assert same_weights(model, xresnet())
    model.load_state_dict(weights)
    x = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(model(x), found.load().eval()(x).flip(1))
    with pytest.raises(ValueError, match=r"'blue'.*fine_tune"):
        found.weights_for(model, ["red", "green", "pink"])


def test_any_changed_byte_is_refused_by_name(exported, tmp_path):
    content, file = exported.read_bytes(), tmp_path / "copy.safetensors"
    rng, header = np.random.default_rng(0), 8 + int.from_bytes(content[:8], "little")
    places = [*rng.integers(0, header - 8, 150), *rng.integers(header, len(content), 20)]
    damaged = [content[:i] + bytes([content[i] ^ 1]) + content[i + 1 :] for i in places]
    for bad in [*damaged, content[:-1], content[:-99] + bytes(99), content + b"\n", b""]:
        file.write_bytes(bad)
        with pytest.raises((ValueError, itk.CheckpointError), match=r"copy\.safetensors"):
            itk.load_classifier(file)


@pytest.mark.parametrize(
    "edit",
    [
        lambda card: card.pop("classes"),
        lambda card: card["classes"].append("pink"),
        lambda card: card["preprocessing"].update(blur=1),
        lambda card: card["preprocessing"].pop("mean"),
        lambda card: card.update(layers=None),
        lambda card: card["architecture"].pop("arguments"),
    ],
)
def test_an_edited_file_of_version_1_is_refused_by_name(edit, tmp_path):
    sample = TESTS / "formats/xresnet-v1.safetensors"
    with safe_open(sample, "pt") as file:
        edit(card := json.loads(file.metadata()["imgtoolkit"]))
    save_file(load_file(sample), tmp_path / "edited", {"imgtoolkit": json.dumps(card)})
    with pytest.raises(ValueError, match="edited"):
        itk.load_classifier(tmp_path / "edited")


def test_other_kinds_of_file_are_told_apart(tmp_path):
    save_file({"w": torch.ones(1)}, tmp_path / "bare.safetensors")
    (tmp_path / "pointer").write_text("version https://git-lfs.github.com/spec/v1")
    for path, words in [
        (tmp_path / "bare.safetensors", "weights alone"),
        (tmp_path / "pointer", "git lfs pull"),
        (TESTS / "formats/run-v1/last.pt", "is a checkpoint"),
        (tmp_path, "is a folder"),
    ]:
        with pytest.raises((OSError, ValueError), match=words):
            itk.load_classifier(path)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"cache": False, "interpolation": "cubic", "crop_pct": 0.95},
        {"size": (24, 40), "resize_shorter": 44, "mean": (0, 0.5, 1), "std": (1, 0.5, 0.2)},
        {"size": (24, 40), "resize_mode": "pad", "layout": "HWC", "pad_channels": True},
        {"resize_mode": "squash", "interpolation": "lanczos"},
        {"resize_mode": "squash_crop", "crop_pct": 0.8},
        {"resize_mode": "squash_crop"},
        {"pad_crop": 2, "interpolation": "nearest", "cache": False},
    ],
)
def test_onnx_preprocesses_as_validation_does(options, photos, tmp_path):
    data = itk.ImageData.from_folder(
        photos, **{"size": 32, "backend": "torch", "device": "cpu"} | options
    )
    description = describe_preprocessing(data.valid)
    ends = [[onnx.helper.make_tensor_value_info(*end, None)] for end in [("in", 2), ("out", 1)]]
    ends[0][0].CopyFrom(onnx.helper.make_tensor_value_info("in", 2, ["h", "w", 3]))
    recorded = pipeline_options({"preprocessing": description})
    assert centre_share(recorded) == centre_share(data.options)
    nodes = preprocessing_nodes(recorded, description["shrink_to"], "in", "out")
    proto = onnx.helper.make_model(
        onnx.helper.make_graph(nodes, "steps", *ends),
        opset_imports=[onnx.helper.make_opsetid("", 18)],
        ir_version=10,
    )
    session, rng = onnxruntime.InferenceSession(proto.SerializeToString()), np.random.default_rng(0)
    shapes = [(1, 1), (32, 32), (300, 9), *rng.integers(10, 200, (12, 2)).tolist()]
    files = [str(tmp_path / f"{i}.png") for i in range(len(shapes))]
    for file, shape in zip(files, shapes, strict=True):
        scene(*shape).save(file)
    ((expected, _),) = loader_from_description(files, description, 64, torch.device("cpu"))
    found = np.concatenate([session.run(None, {"in": itk.read_image(f)})[0] for f in files])
    levels = abs(found - expected.numpy()) * 255 * min(data.options.std)
    assert levels.max() < 3.5 and levels.mean() < 0.4


class Custom(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.gain = tiny_cnn(), nn.Parameter(torch.tensor(20.0))

    def forward(self, x):
        return self.body(x.flip(-1)) * self.gain, x.mean()


SERVE = """
import json, sys
import numpy as np, onnxruntime
from PIL import Image, ImageOps
session = onnxruntime.InferenceSession(sys.argv[1])
images = [np.asarray(ImageOps.exif_transpose(Image.open(f)).convert("RGB")) for f in sys.argv[2:]]
chances = [session.run(["probabilities"], {"image": image})[0].tolist() for image in images]
classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
print(json.dumps([classes, chances, "torch" in sys.modules]))
"""


def test_onnx_serves_a_custom_network_with_no_code_and_loads_again(data, tmp_path):
    (folder := tmp_path / "new").mkdir()
    files = [file for file in awkward_files(folder) if file.stem in ("large", "turned")]
    file, model = tmp_path / "model.onnx", Custom()
    shutil.copy(TESTS / "formats/classifier-v1.safetensors", file)  # as the first release wrote it
    assert itk.load_classifier(file, tiny_cnn()).classes == data.classes
    state = torch.get_rng_state()
    export(model, data, file, temperature=2.0)
    assert torch.equal(state, torch.get_rng_state()) and model.training
    onnx.checker.check_model(file, full_check=True)
    assert b"test_shipping" not in file.read_bytes()

    classifier = itk.load_classifier(file)
    expected = (model.eval()(classifier.preprocess(files))[0] / 2).softmax(1).detach()
    np.testing.assert_allclose(classifier.probabilities(files), expected, atol=1e-5)
    classes, chances, needs_torch = json.loads(python("-c", SERVE, file, *files))
    assert classes == data.classes and not needs_torch
    np.testing.assert_allclose(chances, expected, atol=0.01)

    with pytest.raises(ValueError, match=r"needs a \.safetensors export"):
        read_export(file)
    content, weight = file.read_bytes(), model.body[-1].weight.detach().numpy().tobytes()
    file.write_bytes(content.replace(weight, bytes(len(weight))))
    with pytest.raises(ValueError, match="checksum"):
        itk.load_classifier(file)


def test_onnx_of_an_edited_multi_label_network(photos, tmp_path):
    files = sorted(photos.glob("*/*.jpg"))
    table = pd.DataFrame({"path": map(str, files), "red": [1, 0] * 21, "big": [1, 1, 0] * 14})
    data = itk.ImageData.from_dataframe(table, label_column=["red", "big"], size=32, device="cpu")
    model = itk.to_network(tiny_cnn(2)).replace(itk.Mish, nn.GELU()).eval()
    classifier = itk.load_classifier(file := export(model, data, tmp_path / "model.ONNX"))
    expected = model(classifier.preprocess(files[0])).sigmoid().detach()[0]
    (found,) = onnxruntime.InferenceSession(file).run(None, {"image": itk.read_image(files[0])})
    np.testing.assert_allclose(found, expected, atol=2e-3)
    np.testing.assert_allclose(classifier.probabilities(files[0]), expected[None], atol=1e-5)


def test_a_network_that_onnx_cannot_hold_leaves_the_old_file(data, exported, tmp_path):
    class Branching(Custom):
        def forward(self, x):
            return self.body(x) if x.mean() > 0 else -self.body(x)

    file = shutil.copy(exported, tmp_path / "model.onnx")
    with pytest.raises(ValueError, match=r"model\.onnx was not written: .*branch.*safetensors"):
        export(Branching(), data, file)
    assert file.read_bytes() == exported.read_bytes()
