"""Classes and splits from folders and split files, and the report."""

import html
import os

import pytest
from helpers import numbered_folder, save, touch_pictures

import imgtoolkit as itk


def rows(data):
    return [(os.path.relpath(path, data.root), *rest) for path, *rest, _ in data.frame.to_numpy()]


@pytest.mark.parametrize(("train", "valid"), [("train", "val"), ("Train", "VALIDATION")])
def test_split_folders_share_one_class_list(tmp_path, train, valid):
    names = [f"{train}/2/a.jpg", f"{train}/10/deep/er/b.PNG", f"{train}/1/c.jpg"]
    touch_pictures(tmp_path, *names, f"{valid}/10/d.jpg", "test/2/e.jpg", f"{train}/.x/f.jpg")
    data = itk.ImageData.from_folder(tmp_path, size=8)
    assert data.classes == ["1", "2", "10"] and len(data.frame) == 4
    assert [y.tolist() for _, y in data.valid] == [[2]]


def test_links_are_followed_but_not_in_circles(tmp_path):
    touch_pictures(tmp_path, "data/cats/a.jpg", "elsewhere/b.jpg", "data/test/c.jpg")
    (tmp_path / "data/dogs").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/cats/loop").symlink_to(tmp_path / "data")
    data = itk.ImageData.from_folder(tmp_path / "data", valid_fraction=0)
    assert rows(data) == [("cats/a.jpg", "cats", "train"), ("dogs/b.jpg", "dogs", "train")]


def test_a_drawn_split_is_stratified_and_depends_on_names_and_seed_alone(tmp_path):
    names = [f"{label}/{i}.png" for label, n in [("a", 20), ("b", 5), ("c", 2)] for i in range(n)]
    first = itk.ImageData.from_folder(touch_pictures(tmp_path / "one", *names))
    again = itk.ImageData.from_folder(touch_pictures(tmp_path / "two", *names[::-1]))
    shuffled = itk.ImageData.from_dataframe(first.frame[::-1][["path", "label"]], root=first.root)
    assert rows(first) == rows(again) and sorted(rows(first)) == sorted(rows(shuffled))
    assert first.frame.query("split == 'valid'")["label"].tolist() == [*"aaaabc"]
    assert rows(itk.ImageData.from_folder(first.root, seed=1)) != rows(first)


@pytest.mark.parametrize("names", [[], ["loose.jpg"], ["train/loose.jpg"]])
def test_a_wrong_folder_shows_the_layout(tmp_path, names):
    with pytest.raises(ValueError, match="cats/ a"):
        itk.ImageData.from_folder(touch_pictures(tmp_path, *names))
    with pytest.raises(FileNotFoundError, match="cats/ a"):
        itk.ImageData.from_folder(tmp_path / "absent")


def test_split_files(tmp_path):
    touch_pictures(tmp_path, "cat/a.jpg", "cat/b.jpg", "dog/c.jpg", "dog/d.jpg", "dog/e.jpg")
    train, valid = tmp_path / "train.txt", tmp_path / "valid.txt"
    train.write_bytes("cat\\a.jpg\r\n\r\n  c \r\n".encode("utf-8-sig"))
    valid.write_text("./dog/d.jpg\nb.jpg")
    data = itk.ImageData.from_split_files(tmp_path, train, valid)
    assert [(path, split) for path, _, split in rows(data)] == [
        ("cat/a.jpg", "train"),
        ("dog/c.jpg", "train"),
        ("dog/d.jpg", "valid"),
        ("cat/b.jpg", "valid"),
    ]
    assert "neither split file were left out: 1" in " ".join(data.warnings)
    valid.write_text("d.jpg\na.jpg")
    with pytest.raises(ValueError, match=r"line 2: a\.jpg is in both"):
        itk.ImageData.from_split_files(tmp_path, train, valid)


def test_the_report_warns_keeps_names_as_text_and_writes_nothing_beside_the_data(tmp_path):
    name = "<img src=x onerror=alert(1)>"
    save(numbered_folder(tmp_path, 6, 3) / "val" / name / "a.png")
    (tmp_path / "train/0/<b>.png").write_text("")
    before = sorted(tmp_path.rglob("*"))
    with pytest.warns(UserWarning, match="Skipped 1"):
        data = itk.ImageData.from_folder(tmp_path, size=8)
    page = data._repr_html_() + data.show_batch(split="valid").html()
    assert name not in page and html.escape(name) in page and "&lt;b&gt;.png" in page
    assert any(name in warning for warning in data.warnings)
    assert sorted(tmp_path.rglob("*")) == before and data.train.epoch == 0
