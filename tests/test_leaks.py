"""Related images stay on one side of a drawn split, and are found across a given one."""

import shutil
from collections import Counter
from itertools import product
from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import torch
from data_helpers import fill, heard, quietly, refusal, scene, write
from helpers import save
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFilter, ImageOps
from sklearn.model_selection import GroupKFold

import imgtoolkit as itk
from imgtoolkit.analysis.probe import deal_folds
from imgtoolkit.data import opening
from imgtoolkit.data.images.copies import joined
from imgtoolkit.data.sources.listing import Listing
from imgtoolkit.data.splitting.draw import draw_split
from imgtoolkit.data.splitting.groups import find_groups

from_folder, from_dataframe = itk.ImageData.from_folder, itk.ImageData.from_dataframe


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


@given(st.lists(st.tuples(st.integers(0, 19), st.integers(0, 19)), max_size=25))
def test_chains_of_pairs_are_joined_as_networkx_joins_them(pairs):
    (graph := nx.empty_graph(20)).add_edges_from(pairs)
    first = joined(np.arange(20), np.array(pairs, int).reshape(-1, 2))
    assert first.tolist() == [min(nx.node_connected_component(graph, i)) for i in range(20)]


def grouped(names):
    """The sets of names that are found to be related. The label is the first folder."""
    listing = Listing(Path(), names, [(name.split("/")[0],) for name in names], [None] * len(names))
    looks = np.random.default_rng(0).integers(0, 256, (len(names), 8, 8))
    found = find_groups(listing, np.arange(len(names)), looks, None, drawn=True).names
    sets = (
        pd.Series(names)
        .groupby(found or [""] * len(names))
        .agg(frozenset)
        .drop("", errors="ignore")
    )
    return {own for own in sets if len(own) > 1}


@pytest.mark.parametrize(
    "forms",
    [
        ["IMG{n}_jpg.rf.0a{n}f.jpg", "IMG{n}_jpg.rf.77c{n}.jpg", "IMG{n}_jpg.rf.b{n}.jpg"],
        ["{n}.jpg", "{n}_flip.jpg", "{n}_rot90.jpg"],
        ["{c}_{n}.jpg", "{c}_{n}_aug1.jpg", "{c}_{n}_aug_2.png"],
        ["{c}_{n}.jpg", "{c}_flip_{n}.jpg", "rotated_{c}_{n}.jpg"],
        ["aug_0_leaf{n}.jpg", "aug_1_leaf{n}.jpg"],
        ["RS_HL {n}_90deg.JPG", "RS_HL {n}_new30degFlipLR.JPG", "RS_HL {n}.JPG"],
        ["{n}.jpg", "augmented/{n}_bright.jpg"],
        ["original/{n}.jpg", "flipped/{n}.jpg"],
        ["aug_{n}_8425.jpg", "aug_{n}_1130977.jpg"],
        ["IMG{n}.jpg", "IMG{n}_0_8425.jpg", "IMG{n}_CLAHE.jpg", "saltandpepper_IMG{n}.jpg"],
        ["IMG_{n}.jpg", "output/{c}_original_IMG_{n}.jpg_5f1c-4e.jpg"],
        ["leaf{n}_1.jpg", "leaf{n}_2.jpg", "leaf{n}_3.jpg"],
        ["patient{n}/study1/view1.jpg", "patient{n}/study2/view1.jpg"],
        ["Patient_ID_{n}_left.png", "scan_patient-0{n}.png"],
        ["sub-{n}_ses-1_T1w.png", "sub-{n}_ses-2_T1w.png"],
        ["p{n}_front.jpg", "p{n}_side.jpg"],
        ["lesion_A{n}_close.jpg", "lesion_A{n}_far.jpg"],
        ["take{n}/0001.jpg", "take{n}/0002.jpg"],
        ["Imgs/{c}{n}/a/x.jpg", "Imgs/{c}{n}/b/x.jpg"],
        ["walk{n}_frame001.jpg", "walk{n}_frame002.jpg"],
        ["video{n}_00010.jpg", "video{n}_00020.jpg"],
        ["MOV{n}_mp4-3_jpg.rf.aa.jpg", "MOV{n}_mp4-4_jpg.rf.bb.jpg"],
        ["TCGA-{n}_tile_0_0.png", "TCGA-{n}_tile_0_1.png"],
    ],
    ids=lambda forms: forms[1],
)
def test_relatives_are_known_by_their_names(forms):
    photos = [("cat", n) for n in range(11, 19)] + [("dog", n) for n in range(21, 29)]
    sets = [[f"{c}/{form.format(c=c, n=n)}" for form in forms] for c, n in photos]
    assert grouped([name for own in sets for name in own]) == set(map(frozenset, sets))


@pytest.mark.parametrize(
    "form",
    [
        "{n}.jpg", "{c}.{n}.jpg", "{c} ({n}).jpg", "IMG_20240101_1200{n}.jpg", "Imgs/{n}.jpg",
        "{c}/{c}_{n}.jpg", "n0144{k}_{n}.JPEG", "ILSVRC2012_val_000{n}.JPEG", "crop_{n}.jpg",
        "{c}_crop_{n}.jpg", "Black_rot_{n}.jpg", "img_resized{n}.png", "P{n}.jpg", "2023/{n}.jpg",
        "patient_photo_{n}.jpg", "Screen Shot 2024-01-0{k} at {n}.png", "{n}/only.jpg",
        "PXL_2024_{n}.PORTRAIT.jpg", "photo_{n}_original.jpg", "person_{n}.jpg", "{n}_Aug_2019.jpg",
    ],
)  # fmt: skip
def test_ordinary_names_relate_nothing(form):
    classes = enumerate(["cat", "dog"])
    names = [
        f"{c}/{form.format(c=c, k=k, n=n + 40 * k * ('only' in form))}"
        for k, c in classes
        for n in range(30)
    ]
    assert not grouped(names)


def test_the_split_of_unrelated_images_is_the_released_one(tmp_path):
    data = quietly(from_folder, write(tmp_path, *(f"{c}/{i}.jpg" for c in "ab" for i in range(15))))
    released = ["a/0.jpg", "a/4.jpg", "a/7.jpg", "b/11.jpg", "b/6.jpg", "b/9.jpg"]
    assert data.manifest.query("split == 'valid'")["path"].tolist() == released
    assert not data.frame["group"].any() and not data.notes


def test_group_column(tmp_path):
    frame = pd.DataFrame({"file": [f"{i}.jpg" for i in range(66)], "label": [*"aaabbb"] * 11})
    frame["patient_id"], root = frame.index // 3, write(tmp_path, *frame["file"])
    old = quietly(from_dataframe, frame[:60].drop(frame.index[2:60:3]), root=root)
    assert old.counts["valid"].tolist() == [4, 4] and "by the column patient_id" in old.notes[0]
    assert old.frame["group"].tolist()[:4] == ["0", "0", "1", "1"]
    new = quietly(from_dataframe, frame, root=root, keep_split=old.manifest, seed=1)
    assert {*old.valid.paths} <= {*new.valid.paths} and {*old.train.paths} <= {*new.train.paths}
    assert new.frame.groupby(frame["patient_id"])["split"].nunique().max() == 1
    for off in ("group_column", "group_pattern"):
        assert not quietly(from_dataframe, frame, root=root, **{off: False}).frame["group"].any()
    data, said = heard(from_dataframe, frame.assign(is_valid=frame.index > 58), root=root)
    assert "one split, which flatters the scores: 19." in said
    assert data.valid.leaked == {str(root / "59.jpg")} and len(data.valid.paths) == 7


def test_group_pattern(tmp_path):
    write(tmp_path, *(f"{c}/{farm}{i}.jpg" for c in "ab" for farm in "uvwxy" for i in range(3)))
    data = quietly(from_folder, tmp_path, group_pattern=r"/(\D)")
    assert data.frame.query("split == 'valid'")["group"].value_counts().tolist() == [6]
    assert itk.ImageData.from_origin(data.origin).frame.equals(data.frame)
    for pattern, message in [("(z)", "fits no path"), ("u", "brackets"), (True, "regular")]:
        assert message in refusal(from_folder, tmp_path, group_pattern=pattern)


def test_a_class_with_one_or_two_sub_folders_is_still_validated(tmp_path):
    fill(tmp_path, *(f"many/m{i}" for i in range(5)), "two/small", "two/large/a", "two/large/b")
    write(tmp_path, *(f"one/clip/{i}.jpg" for i in range(5, 15)))
    data = quietly(from_folder, tmp_path)
    held = data.manifest.query("split == 'valid'").groupby("label")["path"].agg(list)
    assert {path.split("/")[1] for path in held["two"]} == {"small"} and len(held["many"]) == 5
    assert np.ptp([int(Path(path).stem) for path in held["one"]]) == 1, "two neighbours"
    assert "All images of one come from one sub-folder" in data.notes[1]


@pytest.mark.parametrize("related", [True, False])
def test_a_shared_start_of_names_counts_only_where_the_images_bear_it_out(tmp_path, related):
    for n, view in product(range(24), range(3)):
        (folder := tmp_path / "ab"[n % 2]).mkdir(exist_ok=True)
        image = scene(n if related else 100 * view + n).rotate(9 * view)
        image.save(folder / f"OAS1_{n:04}_MR1_mpr-{101 + 7 * view}.png")
    assert quietly(from_folder, tmp_path).frame["group"].nunique() == (24 if related else 1)


@pytest.mark.parametrize(
    ("owner", "options"), [("patient_{}", {}), ("{}", {"classes": ["a", "b"]})]
)
def test_classes_inside_a_folder_for_each_patient(tmp_path, owner, options):
    fill(tmp_path, *(f"{owner.format(8860 + n)}/{label}" for n in range(5) for label in "ab"))
    data = quietly(from_folder, tmp_path, **options)
    assert data.classes == ["a", "b"] and len(data.valid.paths) == 10
    assert len({Path(path).parts[-3] for path in data.valid.paths}) == 1


def test_a_class_of_one_patient_is_not_validated_on_that_patient(tmp_path):
    data, said = heard(
        from_folder, fill(tmp_path, "ill/patient1", "well/patient2", "well/patient3")
    )
    assert data.counts["valid"].tolist() == [0, 5] and "No validation images for: ill." in said
    assert quietly(from_folder, tmp_path, group_pattern=False).counts["valid"].tolist() == [1, 2]


def test_copies_and_turned_versions_stay_on_one_side_whatever_their_names(tmp_path):
    changes = [
        lambda image: image, lambda image: image.resize((60, 45)), ImageOps.mirror,
        lambda image: image.rotate(90, expand=True),
    ]  # fmt: skip
    names = np.random.default_rng(0).permutation(80).reshape(20, 4)
    for i, own in enumerate(names):
        (folder := tmp_path / "ab"[i % 2]).mkdir(exist_ok=True)
        for name, change in zip(own, changes, strict=True):
            change(scene(i, (120, 90))).save(folder / f"{name}.jpg", quality=90)
    data = quietly(from_folder, tmp_path)
    sets = data.frame.groupby(["group", "split"])["path"].agg(
        lambda own: {int(Path(p).stem) for p in own}
    )
    assert sorted(map(sorted, sets)) == sorted(map(sorted, names.tolist())) and data.copies.empty
    assert "80 images in 20 groups by their pixels" in data.notes[0]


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

    data, said = heard(from_folder, tmp_path)
    assert "copies of training images, which flatters the scores: 5," in said
    with pytest.warns(itk.DataWarning, match="2-test"):
        assert len(data.test_frame) == 1
    assert len(data.copies) == 6 and len(data.valid.leaked) == 5 and not data.test.leaked
    assert all(Path(a).name.split("-")[0] == Path(b).stem for a, _, b in data.copies.to_numpy())
    with monkeypatch.context() as patch:
        patch.delattr(opening, "find_copies")
        assert heard(from_folder, tmp_path)[1] == said, "they are remembered"
    for path in data.copies["path"]:
        Path(path).unlink()
    quietly(from_folder, tmp_path)


@pytest.mark.parametrize("extension", ["png", "jpg"])
@pytest.mark.parametrize("noise", [0, 2])
def test_parts_under_a_fixed_camera_are_no_copies(tmp_path, extension, noise):
    rng = np.random.default_rng(0)
    for i in range(24):
        pen = ImageDraw.Draw(part := Image.new("RGB", (200, 200), (60, 60, 60)))
        pen.rounded_rectangle((6, 6, 194, 194), 30, fill=(170, 170, 170))
        x, y = 25 + 26 * (i % 6), 25 + 38 * (i // 6)
        if i % 2:
            pen.line((x, y, x + 14, y + 16), (120, 120, 120), 2)
        elif not noise:  # a stain that is as bright as the part
            pen.ellipse((x, y, x + 14, y + 14), (225, 150, 130))
        pixels = np.asarray(part.filter(ImageFilter.GaussianBlur(1))) + rng.normal(
            0, noise, (200, 200, 1)
        )
        (folder := tmp_path / "ab"[i % 2]).mkdir(exist_ok=True)
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(
            folder / f"{i}.{extension}", quality=92
        )
    assert not quietly(from_folder, tmp_path).frame["group"].any()


def test_folds_keep_groups_whole_as_scikit_learn_does():
    labels, groups = torch.arange(120) // 60, [f"g{i // 3}" for i in range(120)]
    folds = deal_folds(labels, 0, groups).numpy()
    theirs = [len(held) for _, held in GroupKFold(5).split(labels, labels, groups)]
    assert (
        np.bincount(folds).tolist() == theirs and (np.ptp(folds.reshape(-1, 3), axis=1) == 0).all()
    )
    assert np.bincount(folds[:60]).tolist() == [12] * 5
    assert len({*deal_folds(labels, 0, ["all"] * 60 + groups[60:])[:60].tolist()}) == 5
