"""Groups stay on one side of the split, and copies across it are found."""

import shutil
from collections import Counter
from pathlib import Path

import pandas as pd
import pytest
from data_helpers import fill, heard, quietly, scene, write
from helpers import save
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import imgtoolkit as itk
from imgtoolkit.data import parts
from imgtoolkit.data.sources.listing import Listing
from imgtoolkit.data.sources.splits import draw_split


@given(
    st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 15)), min_size=1, max_size=80),
    st.integers(0, 9),
)
def test_no_group_is_cut_and_every_class_trains(rows, seed):
    def sides(order):
        listing = Listing(Path(), groups=[str(rows[i][1]) for i in order])
        for i in order:
            listing.add([f"{i}.jpg"], (rows[i][0],), None)
        return dict(zip(order, draw_split(listing, 0.3, seed), strict=True))

    found = sides(range(len(rows)))
    assert found == sides(range(len(rows))[::-1])
    assert (
        max(Counter(g for g, _ in {(rows[i][1], side) for i, side in found.items()}).values()) == 1
    )
    assert {rows[i][0] for i in found if found[i] == "train"} == {label for label, _ in rows}


def test_group_column(tmp_path):
    frame = pd.DataFrame({"file": [f"{i}.jpg" for i in range(66)], "label": [*"aaabbb"] * 11})
    frame["patient_id"] = frame.index // 3
    root, make = write(tmp_path, *frame["file"]), itk.ImageData.from_dataframe
    assert "group_column='patient_id'" in heard(make, frame, root=root)[1]
    old = quietly(make, frame[:60].drop(frame.index[2:60:3]), root=root, group_column="patient_id")
    assert old.counts["valid"].tolist() == [4, 4]
    new = quietly(
        make, frame, root=root, group_column="patient_id", keep_split=old.manifest, seed=1
    )
    assert set(old.valid.paths) <= set(new.valid.paths) and set(old.train.paths) <= set(
        new.train.paths
    )
    assert new.frame.groupby(frame["patient_id"])["split"].nunique().max() == 1
    frame["is_valid"] = frame.index > 58
    assert (
        "one split, which flatters the scores: 19."
        in heard(make, frame, root=root, group_column="patient_id")[1]
    )


def test_copies_are_found_however_they_were_saved(tmp_path, monkeypatch):
    for folder in ("train/a", "train/b", "val/a", "val/b", "test/a"):
        (tmp_path / folder).mkdir(parents=True)
    for i in range(200):
        folder = ("train/a", "train/b", "val/a", "val/b")[i % 4]
        scene(i, (160, 120)).save(tmp_path / f"{folder}/{i}.jpg", quality=90)
    for folder, colour in [("train/a", (90, 90, 90)), ("val/a", (91, 90, 90))]:
        save(tmp_path / folder / "blank.png", colour)
    exif = Image.Exif()
    exif[0x0112] = 6
    shutil.copy(tmp_path / "train/a/0.jpg", tmp_path / "val/b/0-same.jpg")
    scene(4, (160, 120)).save(tmp_path / "val/a/4-rough.jpg", quality=40)
    scene(8, (160, 120)).resize((75, 56)).save(tmp_path / "val/a/8-small.webp")
    scene(12, (160, 120)).resize((224, 224)).save(tmp_path / "val/a/12-squashed.png")
    scene(16, (160, 120)).rotate(90, expand=True).save(tmp_path / "val/a/16-tagged.jpg", exif=exif)
    scene(2, (80, 60)).save(tmp_path / "test/a/2-test.png")

    data, said = heard(itk.ImageData.from_folder, tmp_path)
    assert "copies of training images, which flatters the scores: 5," in said
    with pytest.warns(itk.DataWarning, match="2-test"):
        assert len(data.test_frame) == 1
    assert len(data.copies) == 6
    assert all(Path(a).name.split("-")[0] == Path(b).stem for a, _, b in data.copies.to_numpy())
    with monkeypatch.context() as patch:
        patch.delattr(parts, "find_copies")
        assert heard(itk.ImageData.from_folder, tmp_path)[1] == said, "they are remembered"
    for path in data.copies["path"]:
        Path(path).unlink()
    quietly(itk.ImageData.from_folder, tmp_path)


def test_the_remedy_for_copies_in_a_drawn_split_works_at_once(tmp_path):
    for file in sorted(fill(tmp_path, "cat/a", "cat/b", "dog/c", "dog/d").rglob("*.jpg"))[::2]:
        file.with_stem(f"{file.stem} copy").write_bytes(file.read_bytes())
    data, said = heard(itk.ImageData.from_folder, tmp_path, valid_fraction=0.4)
    assert "keep_split=data.manifest" in said
    for path in data.copies["path"]:
        Path(path).unlink()
    again = quietly(
        itk.ImageData.from_folder, tmp_path, valid_fraction=0.4, keep_split=data.manifest
    )
    assert set(again.valid.paths) == set(data.valid.paths) - set(data.copies["path"])
