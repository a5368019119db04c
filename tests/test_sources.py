"""What a run keeps of its data, and loaders over other images."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import noisy_folder, numbered_folder, save

import imgtoolkit as itk
from imgtoolkit.core.files import spreadsheet_text
from imgtoolkit.data.splitting import draw as settling


def same_batches(one, other):
    pairs = zip(one.batches(), other.batches(), strict=True)
    return all(torch.equal(a.x, b.x) and torch.equal(a.y, b.y) for a, b in pairs)


def sides(data):
    return dict(zip(data.manifest["digest"], data.manifest["split"], strict=True))


def test_rows_name_their_files_and_labels(photos):
    data = itk.ImageData.from_folder(photos, size=8, batch_size=5)
    for loader in (data.train, data.valid):
        for batch in loader.batches(1):
            assert loader.labels[batch.rows].tolist() == batch.y.tolist()
            folders = [Path(loader.paths[row]).parent.name for row in batch.rows]
            assert folders == [loader.classes[y] for y in batch.y]


def test_a_loader_for_other_images_is_like_validation(tmp_path):
    data = itk.ImageData.from_folder(numbered_folder(tmp_path / "set", 6, 3), size=8)
    assert same_batches(data.loader_for(tmp_path / "set/val"), data.valid)
    shutil.copytree(tmp_path / "set/val/2", tmp_path / "one/2")
    assert data.loader_for(tmp_path / "one").classes == ["2"]
    files = list(data.valid.paths)
    for source, n in [(tmp_path / "one/2", 1), (files[0], 1), ([*files, files[0]], 4)]:
        loader = data.loader_for(source)
        assert loader.classes is None and len(loader.paths) == len(next(iter(loader))[0]) == n
    with pytest.raises(ValueError, match="set/val"):
        data.loader_for(tmp_path / "set")
    (tmp_path / "one/2/bad.png").write_text("")
    with pytest.warns(UserWarning, match=r"bad\.png"):
        assert len(data.loader_for(tmp_path / "one").paths) == 1


def test_the_manifest_follows_the_bytes(tmp_path):
    file = save(tmp_path / "set/a/1.bmp", (1, 2, 3))
    first = itk.ImageData.from_folder(tmp_path / "set").manifest
    assert first["path"][0] == "a/1.bmp"
    assert hashlib.sha256(file.read_bytes()).hexdigest().startswith(first["digest"][0])
    file.touch()
    copy = shutil.copytree(tmp_path / "set", tmp_path / "copy")
    assert all(itk.ImageData.from_folder(r).manifest.equals(first) for r in (copy, file.parents[1]))
    before = file.stat()
    os.utime(save(file, (3, 2, 1)), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert file.stat().st_size == before.st_size
    assert itk.ImageData.from_folder(tmp_path / "set").manifest["digest"][0] != first["digest"][0]


def test_an_origin_opens_the_same_data_and_nothing_else(photos, monkeypatch):
    monkeypatch.chdir(photos.parent)
    options = itk.PipelineOptions(size=32, multi_scale=itk.MultiScale(32, 64), seed=3)
    data = itk.ImageData.from_folder(
        photos.name, options=options, mean=np.full(3, 0.5), cache=False
    )
    monkeypatch.chdir(photos)
    again = itk.ImageData.from_origin(json.loads(json.dumps(data.origin)))
    assert again.origin == data.origin and same_batches(again.train, data.train)
    assert itk.ImageData.from_dataframe(data.frame).origin is None
    assert itk.ImageData.from_folder(photos, progressive=lambda _: 8).origin is None
    with pytest.raises(ValueError, match="does not know"):
        itk.ImageData.from_origin(data.origin | {"method": "__init_subclass__"})


def test_a_remembered_split_is_the_drawn_one(photos, monkeypatch):
    frame = itk.ImageData.from_folder(photos).frame[["path", "label"]]
    cases = [
        (frame, {}),
        (frame, {"seed": 1}),
        (frame, {"seed": 1, "group_pattern": r"(\d)\."}),
        (frame.assign(patient=frame.index // 2), {"seed": 1}),
        (frame, {"seed": 1, "valid_fraction": 0.5}),
        (frame.assign(label=[*"ab"] * 21), {"seed": 1, "valid_fraction": 0.5}),
        (frame[::-1].assign(label=[*"ab"] * 21), {"seed": 1, "valid_fraction": 0.5}),
    ]

    def splits(cases):
        opened = (itk.ImageData.from_dataframe(rows, root=photos, **own) for rows, own in cases)
        return [data.frame["split"].tolist() for data in opened]

    drawn = splits(cases)
    monkeypatch.setattr(settling, "_WORTH_REMEMBERING", 0)
    assert splits(cases) == drawn
    monkeypatch.delattr(settling, "draw_split")
    monkeypatch.delattr(settling, "find_groups")
    assert splits(cases[-1:]) == drawn[-1:]


def test_known_images_keep_their_side(tmp_path):
    root = noisy_folder(tmp_path / "set")
    min(root.iterdir()).rename(root / "=odd")
    old = itk.ImageData.from_folder(root)
    (run := tmp_path / "run").mkdir()
    old.manifest.map(spreadsheet_text).assign(extra=1).to_csv(run / "split.csv", index=False)
    for path in old.frame["path"][::2]:
        Path(path).rename(f"{path}.renamed.png")
    for i in range(16):
        save(root / f"=odd/new{i}.png", (i, 0, 0))
    for source in (run, run / "split.csv", old.manifest):
        new = itk.ImageData.from_folder(root, keep_split=source, seed=5)
        assert sides(old).items() <= sides(new).items()
        assert new.counts.loc["=odd"].tolist() == [24, 6]
    with pytest.raises(FileNotFoundError, match=r"split\.csv"):
        itk.ImageData.from_folder(root, keep_split=root)
