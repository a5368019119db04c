"""Folders in the shapes that data sets ship in, the test set, and the doubts that are raised."""

import os
import re
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from data_helpers import fill, heard, quietly, refusal, write
from PIL import Image, ImageFilter

import imgtoolkit as itk

from_folder = itk.ImageData.from_folder


def pets(*parents):
    return [f"{parent}/{name}" for parent in parents for name in ("cat", "dog")]


def sources(data):
    """The top folders that each split takes its images from."""
    found = {}
    for split in ("train", "valid", "test"):
        if loader := getattr(data, split):
            tops = {Path(path).relative_to(data.root).parts[0] for path in loader.paths}
            found[split] = " ".join(sorted(tops))
    return tuple(found.values())


@pytest.mark.parametrize(
    ("folders", "options", "expected"),
    [
        (
            pets("training_set/training_set", "test_set/test_set"),
            {},
            "training_set,training_set,test_set",
        ),
        (
            [*pets("seg_train/seg_train", "seg_test"), "seg_pred/x"],
            {},
            "seg_train,seg_train,seg_test",
        ),
        (pets("TrainData", "val2017", "hold-out"), {}, "TrainData,val2017,hold-out"),
        (pets("training", "validation", "evaluation"), {}, "training,validation,evaluation"),
        (pets("zip/set/train", "zip/set/dev"), {}, "train,dev"),
        (pets("train", "val", "val_extra", "train_extra"), {}, "train,val"),
        (pets("train/images", "val/images"), {}, "train,val"),
        (["train.X1/cat", "train.X2/dog", *pets("val.X")], {}, "train.X1 train.X2,val.X"),
        (pets("PetImages"), {}, "cat dog,cat dog"),
        (["cat", "dog", *pets("val", "test")], {}, "cat dog,val,test"),
        ([*pets("train_images"), "test_images"], {}, "train_images,train_images,test_images"),
        (["cat/train", "cat/test", "dog/train", "dog/test"], {}, "cat dog,cat dog,cat dog"),
        (
            pets("2022", "2023", "2024"),
            {"valid_folder": "2023", "test_folder": "2024"},
            "2022,2023,2024",
        ),
        (pets("fold1", "fold2", "fold3"), {"valid_folder": "fold1"}, "fold2 fold3,fold1"),
        (pets("train", "test"), {"valid_folder": "test"}, "train,test"),
        (["cat", "dog", "new"], {"test_folder": "new"}, "cat dog,cat dog,new"),
        (["cat/images", "cat/masks", "dog/images"], {"exclude": "masks"}, "cat dog,cat dog"),
    ],
)
def test_splits_are_found_by_their_contents(tmp_path, folders, options, expected):
    data = quietly(from_folder, fill(tmp_path, *folders), **options)
    assert data.classes == ["cat", "dog"] and ",".join(sources(data)) == expected
    assert all(f"/{label}/" in path for path, label, *_ in data.frame.to_numpy())
    again = itk.ImageData.from_origin(data.origin)
    assert again.frame.equals(data.frame) and sources(again) == sources(data)


@pytest.mark.parametrize(
    "folders",
    [
        ["bus", "train", "tram"],
        ["invalid", "valid"],
        ["bus", "train", "valid"],
        ["bus/a", "test_tube/b", "train_station/c", "train_station/d", "zoo/e"],
        ["cat/tabby", "cat/siamese", "dog/pug", "dog/collie"],
    ],
)
@pytest.mark.parametrize("parents", [[""], ["train/", "val/"]])
def test_a_class_may_be_named_like_a_split(tmp_path, folders, parents):
    data = quietly(from_folder, fill(tmp_path, *(p + name for p in parents for name in folders)))
    assert data.classes == sorted({name.split("/")[0] for name in folders})
    assert len(data.frame) == 5 * len(folders) * len(parents) and data.test is None
    assert quietly(from_folder, tmp_path, classes=data.classes).frame.equals(data.frame)


@pytest.mark.parametrize(
    ("folders", "remedy", "classes"),
    [
        (pets("A", "B"), {"valid_folder": "B"}, "cat dog"),
        (pets("A", "B"), {"classes": ["B", "A"]}, "B A"),
        (pets("train", "other"), {"test_folder": "other"}, "cat dog"),
        (pets("images", "masks"), {"exclude": ["masks"]}, "cat dog"),
        (
            ["test_tube", "train_set"],
            {"classes": ["test_tube", "train_set"]},
            "test_tube train_set",
        ),
        (["cat", "dog", "unlabeled"], {"exclude": ["unlabeled"]}, "cat dog"),
        (["cat", "dog", "test_images"], {"exclude": ["test_images"]}, "cat dog"),
        (["cat/images", "cat/masks", "dog/images"], {"exclude": ["masks"]}, "cat dog"),
        (["gloves", "masks"], {"classes": ["gloves", "masks"]}, "gloves masks"),
        ([*pets("images"), "extra"], {"classes": ["extra", "images"]}, "extra images"),
    ],
)
def test_a_refusal_names_a_remedy_that_ends_it(tmp_path, folders, remedy, classes):
    ((name, value),) = remedy.items()
    said = refusal(from_folder, fill(tmp_path, *folders))
    assert (f"{name}=" if name == "classes" else f"{name}={value!r}") in said
    assert quietly(from_folder, tmp_path, **remedy).classes == classes.split()


def test_classes_are_found_one_level_down_beside_examples(tmp_path):
    data = quietly(from_folder, fill(tmp_path, *pets("Dataset"), "Examples"))
    assert data.classes == ["cat", "dog"] and "inside Dataset" in data.notes[0]


@pytest.mark.parametrize(
    ("folders", "remedy", "classes"),
    [
        (pets("data", "test"), {"classes": ["data", "test"]}, "data test"),
        (["bus", "train/steam", "train/diesel"], {"classes": ["bus", "train"]}, "bus train"),
        (["exam", "essay", "test"], {"classes": ["essay", "exam", "test"]}, "essay exam test"),
        ([*pets("train"), "val/images"], {"test_folder": "val"}, "cat dog"),
        ([*pets("train"), "val"], {"test_folder": "val"}, "cat dog"),
        ([*pets("train"), "train/test"], {"classes": ["cat", "test"]}, "cat test"),
    ],
)
def test_a_doubt_names_a_remedy_that_ends_it(tmp_path, folders, remedy, classes):
    ((name, value),) = remedy.items()
    _, said = heard(from_folder, fill(tmp_path, *folders))
    assert (f"{name}=" if name == "classes" else f"{name}={value!r}") in said
    assert quietly(from_folder, tmp_path, **remedy).classes == classes.split()


@pytest.mark.parametrize(
    "mask", ["{}/{}_mask.png", "{}/m/{}.png", "{}/{}.png", "{}/masks/{}.jpg", "{}/gt_{}.bmp"]
)
@pytest.mark.parametrize("blur", [0, 0.6])
def test_masks_are_left_out_wherever_a_folder_is_read(tmp_path, mask, blur):
    blur *= "/m/" not in mask
    for split, name, number in product(("train", "test"), ("cat", "dog"), range(5)):
        write(tmp_path, f"{split}/{name}/{number}.jpg")
        (file := tmp_path / split / mask.format(name, number)).parent.mkdir(exist_ok=True)
        shape = Image.fromarray(255 * np.tri(36, k=number, dtype=np.uint8))
        shape.filter(ImageFilter.GaussianBlur(blur)).save(file)
    data = quietly(from_folder, tmp_path)
    assert "Masks of other images were left out: 10" in data.notes[0]
    for loader in (data.train, data.valid, data.test, data.loader_for(tmp_path / "test")):
        assert all(re.search(r"(cat|dog)/\d\.jpg$", path) for path in loader.paths)
    assert len(data.frame) == len(data.test.paths) == 10


def test_drawings_beside_photos_of_the_same_names_are_no_masks(tmp_path):
    write(tmp_path, *(f"photo/{i}.png" for i in range(5)))
    (tmp_path / "drawing").mkdir()
    for i in range(5):
        Image.fromarray(255 * np.tri(36, k=9 * i - 20, dtype=np.uint8)).save(
            tmp_path / f"drawing/{i}.png"
        )
    assert len(quietly(from_folder, tmp_path).frame) == 10


def test_a_class_that_was_typed_in_two_cases_is_one(tmp_path):
    data = quietly(from_folder, fill(tmp_path, "train/cat", "train/Dog", "val/Cat", "val/Dog"))
    assert data.classes == ["Dog", "cat"] and "Cat as cat" in data.notes[0]
    assert data.loader_for(tmp_path / "val").classes == data.classes
    assert quietly(from_folder, tmp_path, classes=["CAT", "dog"]).counts["valid"].tolist() == [5, 5]


def test_labels_from_file_names(tmp_path):
    write(tmp_path, *(f"train/{name}.{i}.jpg" for name in ("cat", "sea_lion") for i in range(5)))
    with pytest.raises(ValueError, match="label_pattern=r") as caught:
        from_folder(fill(tmp_path, "test1"))
    pattern = str(caught.value).split('"')[-2]
    data = quietly(from_folder, tmp_path, label_pattern=pattern)
    assert data.classes == ["cat", "sea_lion"] and sources(data) == ("train", "train", "test1")
    assert data.test.classes is None and data.test_frame["label"].isna().all()
    write(tmp_path, "train/logo.png")
    assert "logo.png (label_pattern" in heard(from_folder, tmp_path, label_pattern=pattern)[1]
    for wrong, message in [("cat", "brackets"), ("(", "regular"), ("(zebra)", "fits no")]:
        with pytest.raises(ValueError, match=message):
            from_folder(tmp_path, label_pattern=wrong)


def test_a_class_list_fixes_the_numbers(tmp_path):
    data, said = heard(from_folder, fill(tmp_path, "a", "b", "c"), classes=["c", "z", "a"])
    assert data.valid.labels.tolist() == [2, 0] and "No training images for: z" in said
    for classes, message in [(["x"], "None of classes="), ("ab", "a list"), ([1, 1], "different")]:
        with pytest.raises(ValueError, match=message):
            from_folder(tmp_path, classes=classes)


def test_the_test_set_is_read_late_and_never_shapes_training(tmp_path):
    alone = from_folder(fill(tmp_path, "train/ant", "train/bee", "train/cow"), size=16)
    fill(tmp_path, "test/ant", "test/Cow", "test/yak")
    (tmp_path / "test/ant/broken.jpg").write_text("")
    Image.fromarray(np.full((9, 9), 4000, np.uint16)).save(tmp_path / "test/ant/deep.png")
    data = quietly(from_folder, tmp_path, backend="auto")
    assert data.frame.equals(alone.frame) and data.options == alone.options and data.skipped.empty
    assert torch.equal(next(iter(data.train))[0], next(iter(alone.train))[0])
    with pytest.warns(itk.DataWarning, match="Skipped 7 of 17"):
        assert data.test.classes == ["ant", "bee", "cow"]
    labels = [data.classes[y] for _, ys in data.test for y in ys]
    assert labels == data.test_frame["label"].tolist() == ["cow"] * 5 + ["ant"] * 5
    assert data.skipped["reason"].str.contains("from 4000 to 4000").sum() == 1
    assert "training has no class yak" in set(data.skipped["reason"])
    assert data.show_batch(2, split="test").captions == ["cow", "cow"]


def test_doubts_reach_a_script_once_and_point_at_its_line(tmp_path, monkeypatch):
    write(tmp_path, *(f"a/{i}.jpg" for i in range(30)), "A/1.jpg", "A/2.jpg")
    with pytest.warns(itk.DataWarning) as caught:
        data = from_folder(tmp_path)
        list(data.train), data._repr_html_()
    assert len(caught) == 1 and caught[0].filename == __file__
    assert "balance=True" in str(caught[0].message)
    assert "smaller size" in data.notes[0] and data.notes[0] in data.warnings
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert quietly(from_folder, tmp_path).warnings


def test_the_sample_opens_without_a_word_and_its_origin_names_no_folder():
    data = quietly(itk.sample_data)
    assert not data.warnings and str(data.root) not in str(data.origin)
    assert itk.ImageData.from_origin(data.origin).manifest.equals(data.manifest)


def test_names_that_are_not_utf8(tmp_path):
    odd = os.fsdecode(b"caf\xe9")
    data = quietly(from_folder, fill(tmp_path / "set", odd, "tea"))
    data._repr_html_().encode()
    data.manifest.to_csv(tmp_path / "split.csv", index=False, errors="surrogateescape")
    for again in (
        quietly(from_folder, data.root, keep_split=tmp_path, seed=3),
        quietly(itk.ImageData.from_dataframe, data.frame, root=data.root),
    ):
        assert again.classes == [odd, "tea"] and again.manifest.equals(data.manifest)


@pytest.mark.parametrize("inside", ["", "train/"])
def test_a_second_copy_among_the_classes_is_left_out(tmp_path, inside):
    fill(tmp_path, *(inside + name for name in ["cat", "dog", *pets("animals")]))
    data, said = heard(from_folder, tmp_path)
    assert data.classes == ["cat", "dog"] and "animals holds the class folders again" in said
    assert quietly(from_folder, tmp_path, classes=data.classes).frame.equals(data.frame)
    assert len(quietly(from_folder, tmp_path, classes=["animals", "cat", "dog"]).frame) == 20


@pytest.mark.parametrize("folders", [pets("set/set/train", "set/set/valid"), pets("photos")])
def test_the_data_is_found_beside_a_test_folder(tmp_path, folders):
    data = quietly(from_folder, fill(tmp_path, *folders, "test/test"))
    assert data.classes == ["cat", "dog"] and len(data.frame) == 5 * len(folders)
    assert len(data.test_frame) == 5
