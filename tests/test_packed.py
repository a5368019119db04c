"""Shards, Parquet, Datasets and arrays as they ship, and when they are damaged."""

import io
import os
import shutil
import tarfile

import numpy as np
import pandas as pd
import pytest
import torch
from data_helpers import fill, heard, quietly, refusal, scene
from PIL import Image
from source_helpers import hub_dataset, write_shards
from torch.utils.data import DataLoader, Subset, TensorDataset

import imgtoolkit as itk
from imgtoolkit.data.image_data import open_path
from imgtoolkit.data.sources import archives, parquet

shards, from_parquet = itk.ImageData.from_shards, itk.ImageData.from_parquet
arrays, from_dataset = itk.ImageData.from_arrays, itk.ImageData.from_dataset
PIXELS, LABELS = np.stack([np.array(scene(i)) for i in range(30)]), np.arange(30) % 3


def jpeg(seed):
    scene(seed).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def written(folder, cells, count=30):
    write_shards(folder / "part-%d.tar", [{"jpg": jpeg(i)} | cells(i) for i in range(count)])
    return folder / "part-*.tar"


def tar_of(file, members):
    with tarfile.open(file, "w") as tar:
        for name, content in members:
            (info := tarfile.TarInfo(name)).size = len(content)
            tar.addfile(info, io.BytesIO(content))
    return file


@pytest.mark.parametrize(
    ("cells", "options", "labels"),
    [
        (lambda i: {"cls": i % 2, "txt": f"a photo, number {i}"}, {}, ["0", "1"]),
        (lambda i: {"cls": i % 2}, {"classes": ["dog", "cat"]}, ["dog", "cat"]),
        (lambda i: {"txt": "\ufeff" + ["cat\r\n", "é\n"][i % 2]}, {}, ["cat", "é"]),
        (lambda i: {"json": {"width": 36, "box": [[1]], "class": i % 2}}, {}, ["0", "1"]),
        (lambda i: {"json": {"id": i, "kind": "ab"[i % 2]}}, {"label_column": "kind"}, ["a", "b"]),
        (lambda i: {"json": {"tags": ["a", "b"][: 1 + i % 2]}}, {}, [["a"], ["a", "b"]]),
        (lambda i: {"cls": i % 2, "mask.png": jpeg(99)}, {}, ["0", "1"]),
    ],
)
def test_labels_of_shards(tmp_path, cells, options, labels):
    data = quietly(shards, written(tmp_path, cells), **options)
    assert data.frame["label"].tolist() == labels * 15
    assert data.manifest["path"][12] == "part-1.tar/0012.jpg"


@pytest.mark.parametrize(
    ("cells", "remedy"),
    [
        (lambda i: {"txt": f"caption {i}"}, "another label_column="),
        (lambda i: {"json": {"fine": i % 3, "coarse": i % 2}}, "['fine', 'coarse']"),
        (lambda i: {"cls": 0, "png": jpeg(i + 50)}, "image_column= one of ['jpg', 'png']"),
        (lambda i: {}, "no image in"),
    ],
)
def test_shards_that_need_a_choice(tmp_path, cells, remedy):
    assert remedy.lower() in refusal(shards, written(tmp_path, cells)).lower()


def test_a_bad_sample_is_named_by_shard_and_key(tmp_path):
    members = [
        (f"./cat.{i}.{k}", x)
        for i in range(12)
        for k, x in [("jpg", jpeg(i)), ("cls", b"%d" % (i % 2))]
    ]
    members += [("lone.jpg", jpeg(20)), ("lost.cls", b"1"), ("cut.jpg", jpeg(21)[:300])]
    members += [("cut.cls", b"0"), ("odd.jpg", jpeg(22)), ("odd.json", b"{"), ("README.txt", b"Hi")]
    members += [("._cat.1.jpg", b"a Mac's"), ("cat.0.jpg", jpeg(23))]
    data, said = heard(shards, file := tar_of(tmp_path / "a.tar", members))
    names = sorted(path.removeprefix(f"{file}/") for path in data.skipped["path"])
    assert names == ["cat.0.jpg", "cut.jpg", "lone.jpg", "lost", "odd.jpg"] and "Skipped 5" in said
    assert len(data.frame) == 12 and f"{file}/" in refusal(shards, file, on_bad_file="raise")


def test_a_shard_that_is_cut_anywhere_is_refused(tmp_path):
    pattern, file = written(tmp_path, lambda i: {"cls": i % 2}), tmp_path / "part-1.tar"
    with tarfile.open(file) as tar:
        fifth = tar.getmembers()[5]
    whole = file.read_bytes()
    for end in (fifth.offset, fifth.offset + 100, fifth.offset_data + 1):
        file.write_bytes(whole[:end])
        assert f"{file} is cut off or damaged, in or after 0012." in refusal(shards, pattern)
    file.unlink()
    with pytest.raises(FileNotFoundError, match="part-1"):
        shards(tmp_path / "part-{0..2}.tar")


@pytest.mark.parametrize("cache", [True, False])
def test_a_shard_may_be_touched_during_a_run_but_not_replaced(tmp_path, cache):
    pattern, file = written(tmp_path, lambda i: {"cls": i % 2}), tmp_path / "part-1.tar"
    data = quietly(shards, pattern, cache=cache, valid_fraction=0)
    os.utime(file, (1, 1))
    assert sum(len(y) for _, y in data.train) == 30
    relabelled = [
        (f"{i:04}.{k}", x) for i in range(10, 20) for k, x in [("cls", b"7"), ("jpg", jpeg(i))]
    ]
    tar_of(file, relabelled)
    with pytest.warns(itk.DataWarning, match=r"part-1.tar/00\d\d.jpg: its shard was replaced"):
        assert sum(len(y) for _, y in data.train) == 20
    assert len(data.skipped) == 10 and quietly(shards, pattern).classes == ["0", "1", "7"]


def test_shards_are_indexed_once(tmp_path, monkeypatch):
    first = quietly(shards, pattern := written(tmp_path, lambda i: {"cls": i % 2}))
    monkeypatch.delattr(archives, "index_members")
    assert quietly(shards, pattern).manifest.equals(first.manifest)


def test_what_cannot_be_read_in_any_order_names_the_remedy(tmp_path):
    packed = shutil.make_archive(tmp_path / "a", "gztar", fill(tmp_path / "photos", "cat", "dog"))
    assert "gunzip" in refusal(shards, packed) and "gunzip" in refusal(open_path, packed)
    assert "mount" in refusal(shards, "s3://bucket/a-{0..3}.tar")
    assert "more than 100,000" in refusal(shards, tmp_path / "{0..999}{0..999}.tar")


def test_archives_of_class_folders(tmp_path):
    train, valid = (
        fill(tmp_path / "a", "x/cat", "x/dog", "__MACOSX/cat"),
        fill(tmp_path / "b", "dog", "cat"),
    )
    os.link(train / "x/cat/0.jpg", train / "x/cat/linked.jpg")
    (train / "x/cat/0.txt").write_text("0 0.5 0.5 0.1 0.1")
    files = [
        shutil.make_archive(folder, kind, folder)
        for folder, kind in [(train, "tar"), (valid, "zip")]
    ]
    assert "label_column=False" in refusal(shards, files[0])
    data = quietly(shards, files[0], valid=files[1], label_column=False)
    assert data.counts.to_dict("list") == {"train": [6, 5], "valid": [5, 5]}


def test_groups_come_from_fields_and_keys_but_not_from_shards(tmp_path):
    def cut(data):
        return data.frame.groupby("group")["split"].nunique().drop("", errors="ignore").tolist()

    by_field = written(tmp_path, lambda i: {"json": {"label": i % 2, "patient_id": i // 3}})
    assert cut(quietly(shards, by_field)) == [1] * 10
    by_key = written(tmp_path, lambda i: {"__key__": f"patient{i // 3}_{i}", "cls": i % 2})
    assert cut(quietly(shards, by_key)) == [1] * 10
    assert not cut(quietly(shards, written(tmp_path, lambda i: {"cls": i // 30}, 60)))
    assert cut(quietly(arrays, PIXELS, LABELS, groups=np.arange(30) // 3)) == [1] * 10
    copied = np.concatenate([PIXELS[:15], PIXELS[:15, :, ::-1]])
    assert cut(quietly(arrays, copied, LABELS)) == [1] * 15


def test_a_pattern_that_covers_held_out_shards_does_not_train_on_them(tmp_path):
    for start, name in [(0, "train"), (20, "test"), (40, "val")]:
        rows = [{"jpg": jpeg(start + i), "cls": i % 2} for i in range(10)]
        write_shards(tmp_path / f"{name}-%d.tar", rows)
    for options in ({}, {"valid": tmp_path / "val-0.tar"}):
        data = quietly(shards, tmp_path / "*.tar", **options)
        assert [len(x.paths) for x in (data.train, data.valid, data.test)] == [10, 10, 10]


ROWS = [(jpeg(i), i % 2) for i in range(20)]


@pytest.mark.parametrize(("valid_column", "validating"), [(False, 4), ("fold", 6)])
def test_valid_column_never_moves_a_given_test_set(tmp_path, valid_column, validating):
    pattern = written(tmp_path, lambda i: {"cls": i % 2, "json": {"fold": i < 6} if i < 25 else {}})
    test = tmp_path / "part-2.tar"
    data = quietly(shards, pattern, test=test, valid_column=valid_column)
    assert (len(data.frame), len(data.valid.paths)) == (20, validating)
    assert data.test_frame["path"].tolist() == [f"{test}/{i:04}.jpg" for i in range(20, 30)]


def test_other_shards_leak_by_their_patients(tmp_path):
    written(tmp_path, lambda i: {"cls": i % 2, "json": {"patient_id": (i + 1) // 2}})
    data = quietly(shards, tmp_path / "part-{0..1}.tar", valid_fraction=0)
    assert data.loader_for(other := tmp_path / "part-2.tar").leaked == {f"{other}/0020.jpg"}


def test_parquet_is_read_by_the_class_names_of_each_file(tmp_path):
    columns = ("photo", "breed")
    hub_dataset(ROWS[:16], ["pug", "collie"], columns).to_parquet(tmp_path / "train.parquet")
    hub_dataset(ROWS[16:], ["collie", "pug"], columns).to_parquet(tmp_path / "val.parquet")
    hub_dataset([(jpeg(50), -1)], ["pug", "collie"], columns).to_parquet(tmp_path / "test.parquet")
    data = quietly(from_parquet, tmp_path)
    assert data.classes == ["pug", "collie"] and data.valid.labels.tolist() == [1, 0, 1, 0]
    assert data.test.classes is None and data.manifest["path"][3] == "train.parquet/3"


def test_a_hub_folder_with_two_versions_or_a_missing_file(tmp_path):
    for name in ("small/train-00000-of-00002", "large/train-00000-of-00001"):
        (tmp_path / name).parent.mkdir()
        hub_dataset(ROWS, ["a", "b"]).to_parquet(tmp_path / f"{name}.parquet")
    assert "several sets" in refusal(from_parquet, tmp_path)
    assert "are missing" in heard(from_parquet, tmp_path / "small")[1]


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_parquet_with_repeats_gaps_and_damage(tmp_path, compression, monkeypatch):
    frame = pd.DataFrame([*ROWS, ROWS[0], (None, 1), (jpeg(30), None)], columns=["img", "label"])
    frame.to_parquet(file := tmp_path / "a.parquet", compression=compression, row_group_size=9)
    monkeypatch.setenv("IMGTOOLKIT_CACHE", str(tmp_path / "cache"))
    data, _ = heard(from_parquet, file, cache=False)
    assert sorted(data.skipped["path"]) == [f"{file}/21", f"{file}/22"]
    assert bool([*tmp_path.glob("cache/shards/*.bin")]) == bool(compression)
    shutil.rmtree(tmp_path / "cache")
    for key, (image, _) in zip(data.frame["path"], [*ROWS, ROWS[0]], strict=True):
        assert np.array_equal(itk.read_image(key), Image.open(io.BytesIO(image)))
    file.write_bytes(file.read_bytes()[:-100])
    assert f"{file} is cut off" in refusal(from_parquet, file)


def test_parquet_of_file_names_is_a_table(tmp_path):
    pd.DataFrame({"path": ["a.jpg"], "label": [0]}).to_parquet(file := tmp_path / "a.parquet")
    assert "from_csv" in refusal(from_parquet, file) and not parquet.holds_images(file)


@pytest.mark.parametrize(
    ("images", "labels"),
    [
        (torch.from_numpy(PIXELS).permute(0, 3, 1, 2), torch.from_numpy(LABELS)),
        (PIXELS, LABELS[:, None]),
        (list(PIXELS), np.eye(3)[LABELS]),
        ([Image.fromarray(x) for x in PIXELS], pd.Series(LABELS, range(30, 0, -1), float)),
    ],
)
def test_forms_of_arrays(images, labels):
    ours, plain = quietly(arrays, images, labels), quietly(arrays, PIXELS, LABELS)
    assert ours.manifest.equals(plain.manifest) and ours.classes == ["0", "1", "2"]
    assert torch.equal(next(iter(ours.train))[0], next(iter(plain.train))[0])


@pytest.mark.parametrize(
    ("images", "labels", "remedy"),
    [
        (PIXELS / 255, LABELS, "np.asarray(x * 255).round().astype('uint8')"),
        (PIXELS[..., 0].astype("float32"), LABELS, "(x).round()"),
        (PIXELS / 64 - 2, LABELS, "as they were before"),
        (PIXELS.reshape(30, -1), LABELS, "N×H×W×3"),
        (PIXELS, LABELS[1:], "30 images, but 29 labels"),
        (PIXELS, np.linspace(0, 1, 30), "classes="),
    ],
)
def test_arrays_that_are_refused(images, labels, remedy):
    assert remedy in refusal(arrays, images, labels)


def test_grey_arrays_and_a_change_in_place():
    data = quietly(arrays, grey := PIXELS[..., 0].copy(), LABELS, mean=(0, 0, 0), std=(1, 1, 1))
    assert (next(iter(data.valid))[0].std(dim=1) == 0).all()
    grey[:] = 255
    assert next(iter(data.valid))[0].min() > 0.99 and data.corrections.file is None


def test_datasets_that_transform_are_refused(tmp_path):
    from torchvision import datasets, transforms

    class Noisy(TensorDataset):
        def __getitem__(self, place):
            return PIXELS[place] + np.uint8(torch.randint(200, ()).item()), 0

    folder = datasets.ImageFolder(fill(tmp_path, "cat", "dog"), transforms.ToTensor())
    assert "transform=None" in refusal(from_dataset, Subset(folder, range(8)))
    floats = TensorDataset(torch.rand(8, 3, 8, 8), torch.zeros(8))
    assert "uint8" in refusal(from_dataset, floats)
    state = torch.get_rng_state()
    assert "differs each time" in refusal(from_dataset, Noisy(torch.zeros(8)))
    assert torch.equal(state, torch.get_rng_state())
    assert "with_format" in refusal(from_dataset, hub_dataset(ROWS).with_transform(lambda x: x))
    with pytest.raises(TypeError, match=r"\.dataset"):
        from_dataset(DataLoader(floats))


def test_a_subset_keeps_its_class_names_and_names_a_broken_item(tmp_path):
    from torchvision.datasets import ImageFolder

    folder = ImageFolder(fill(tmp_path, "cat", "dog"))
    (tmp_path / "cat/1.jpg").write_text("broken")
    data, said = heard(from_dataset, Subset(folder, [9, 8, 7, 3, 2, 1, 0]))
    assert data.frame["label"].tolist() == ["dog"] * 3 + ["cat"] * 3 and "train[5]" in said
    shuffled = hub_dataset(ROWS, ["a", "b"]).select(range(19, -1, -1)).with_format("torch")
    data = quietly(from_dataset, shuffled)
    assert data.frame["label"][0] == "b"
    assert np.array_equal(itk.read_image(data.frame["path"][0]), Image.open(io.BytesIO(jpeg(19))))


def test_a_model_scores_numbered_shards_and_names_the_way_for_pairs(tmp_path):
    pattern = written(tmp_path, lambda i: {"cls": i % 3})
    data = quietly(shards, pattern, classes=["ship", "frog", "deer"], size=8)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 3))
    (learn := itk.Learner(model, data, progress=False)).fit(1)
    assert learn.predict(pattern).frame["label"].tolist() == ["ship", "frog", "deer"] * 10
    assert len(learn.predict(torch.from_numpy(PIXELS).permute(0, 3, 1, 2))) == 30
    for source in [(PIXELS, LABELS), TensorDataset(torch.from_numpy(PIXELS))]:
        with pytest.raises(TypeError, match="from_arrays"):
            learn.evaluate(source)


def test_numbers_are_not_guessed_to_be_a_models_classes(tmp_path):
    (tmp_path / "numbered").mkdir()
    names, pattern = (
        ["ship", "frog", "deer"],
        written(tmp_path / "numbered", lambda i: {"cls": i % 3}),
    )
    data = quietly(arrays, PIXELS, [names[i] for i in LABELS], size=8)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 3))
    (learn := itk.Learner(model, data, progress=False)).fit(1)
    exported = itk.load_classifier(learn.export(tmp_path / "model.onnx"))
    for judge in (learn, exported):
        with pytest.raises(ValueError, match="open those with classes="):
            judge.evaluate(pattern)
    named = quietly(shards, pattern, classes=names, size=8)
    assert learn.predict(named.loader_for(pattern)).frame["label"].tolist() == names * 10
