"""A prediction knows its image and its classes, wherever the images come from."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import RAW, python, save, tiny_cnn
from sklearn.metrics import precision_recall_fscore_support
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Subset
from torchvision import datasets, transforms

import imgtoolkit as itk


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    root = tmp_path_factory.mktemp("colours")
    for name in ("red", "lime", "blue"):
        for i in range(5):
            save(root / name / f"{i}.png", name, (12 + i, 12))
    return root


def perfect(root):
    """The classes are blue, lime and red, so the channels' means, backwards, are the scores."""
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3, bias=False))
    model[2].weight.data = 9 * torch.eye(3).flip(0)
    return itk.Learner(model, itk.ImageData.from_folder(root, size=8, **RAW), precision="fp32")


def test_classes_are_matched_by_name(colours, tmp_path):
    learn, fewer = perfect(colours), shutil.copytree(colours, tmp_path / "fewer")
    shutil.rmtree(fewer / "blue")
    other = itk.ImageData.from_folder(fewer, size=8, **RAW)
    to_tensor = transforms.Compose([transforms.Resize((8, 8)), transforms.ToTensor()])
    theirs = datasets.ImageFolder(fewer, to_tensor)
    sources = [
        other.valid,
        other,
        fewer,
        str(fewer),
        [other.valid, learn.valid, fewer],
        itk.Chain(other.valid, learn.valid),
        itk.Map(lambda batch: (2 * batch[0], batch[1]), other.valid),
        itk.Map(lambda batch: (batch[0], batch[1] + 1), other.valid),  # renumbered by hand
        DataLoader(theirs, 4),
        DataLoader(Subset(theirs, [0, 9]), 4),
    ]
    assert [learn.evaluate(source)["accuracy"] for source in sources] == [1] * len(sources)
    assert learn.predict(other.valid).per_class["support"].to_dict() == {
        "blue": 0,
        "lime": 1,
        "red": 1,
    }
    pair = itk.Learner(learn.model, (learn.train, other.valid), progress=False)
    assert pair.fit(1, 0.0).frame["accuracy"][0] == 1

    (fewer / "lime").rename(fewer / "olive")
    for source in (fewer, itk.ImageData.from_folder(fewer, size=8).valid):
        with pytest.raises(ValueError, match=r"does not know the classes \['olive'\]"):
            learn.evaluate(source)


def test_each_row_names_its_image(colours, tmp_path):
    learn = perfect(colours)
    for source, count in [(None, 3), (learn.train, 12), (colours, 15)]:
        frame = learn.predict(source).frame
        assert list(frame) == ["path", "label", "predicted", "probability"] and len(frame) == count
        folders = [Path(path).parent.name for path in frame["path"]]
        assert folders == frame["label"].tolist() == frame["predicted"].tolist()

    files = [save(tmp_path / "b.png", "blue"), save(tmp_path / "a.png", "red")]
    assert learn.predict(files).frame["predicted"].tolist() == ["blue", "red"]
    unlabelled = learn.predict(tmp_path)
    assert unlabelled.frame["label"].isna().all() and "blue" in unlabelled._repr_html_()
    with pytest.raises(ValueError, match="no labels"):
        learn.evaluate(tmp_path)


@pytest.mark.parametrize("multi_label", [False, True])
def test_the_per_class_table_is_scikit_learns(multi_label):
    torch.manual_seed(0)
    logits = torch.randn(49, 5) - 9 * torch.eye(5)[4]
    targets = (logits + torch.randn(49, 5) > 0).float() if multi_label else torch.randint(4, (49,))
    batches = list(zip(logits.split(16), targets.split(16), strict=True))
    found = itk.Learner(nn.Identity(), ([], batches), precision="fp32").predict()
    said = logits > 0 if multi_label else logits.argmax(1)
    expected = precision_recall_fscore_support(targets, said, labels=range(5), zero_division=0)
    assert list(found.per_class) == ["precision", "recall", "f1", "support"]
    assert np.allclose(found.per_class.to_numpy().T, expected) and torch.equal(found.logits, logits)


def test_flips_average_the_logits_and_looking_changes_nothing(photos):
    data = itk.ImageData.from_folder(photos, size=8, batch_size=4, device="cpu")
    learn, rng = itk.Learner(model := tiny_cnn(), data, precision="fp32"), torch.get_rng_state()
    plain, flipped = learn.predict().logits, learn.predict(tta=True).logits
    assert model.training and torch.equal(torch.get_rng_state(), rng) and data.valid.epoch == 0
    expected = torch.cat([model.eval()(x) + model(x.flip(3)) for x, _ in data.valid]) / 2
    torch.testing.assert_close(flipped, expected)
    assert not torch.allclose(plain, flipped)


def test_validation_holds_its_outputs_about_once():
    script = """
import resource, torch, imgtoolkit as itk
valid = [(torch.randn(100, 2), torch.randint(10_000, (100,))) for _ in range(50)]
metrics = ["accuracy", "top5", "f1_macro", "smoothed_acc"]
learn = itk.Learner(torch.nn.Linear(2, 10_000), (valid, valid), metrics=metrics, device="cpu")
for batches in (valid[:2], valid):
    learn.evaluate(batches)
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
"""
    before, after = map(int, python("-c", script).split())
    assert after - before < 1.4 * 4 * 5000 * 10_000


def test_torchvisions_folders_keep_their_names_and_files(tmp_path):
    for name in ("a/cat/1.png", "a/dog/2.png", "b/cat/3.png", "b/dog/4.png", "c/dog/5.png"):
        save(tmp_path / name)
    a, b, c = (datasets.ImageFolder(tmp_path / name, transforms.ToTensor()) for name in "abc")
    valid = DataLoader(ConcatDataset([a, Subset(b, [1])]), 2)
    learn = itk.Learner(tiny_cnn(2), (DataLoader(a + b, 2), valid), progress=False)
    frame = learn.predict().frame
    assert frame["label"].tolist() == ["cat", "dog", "dog"]
    assert [path[-5:] for path in frame["path"]] == ["1.png", "2.png", "4.png"]
    assert learn.predict(DataLoader(c + c)).frame["label"].tolist() == ["dog", "dog"]
    with pytest.raises(ValueError, match="number their classes differently"):
        learn.evaluate(DataLoader(a + c))
    assert learn.evaluate([DataLoader(a), DataLoader(c)])["loss"] > 0
