"""One set of images in every form that can be opened, written by the real packages."""

import io
import shutil
from functools import partial

import numpy as np
import pandas as pd
from PIL import Image

import imgtoolkit as itk

CLASSES = ["blue", "green", "red"]
SIDES = {"train": 12, "valid": 4, "test": 2}


def write_folder(root):
    """PNGs of tinted noise. The first training image is red, and is filed as blue."""
    rng = np.random.default_rng(0)
    for side, count in SIDES.items():
        for channel, name in zip((2, 1, 0), CLASSES, strict=True):
            (root / side / name).mkdir(parents=True)
            for i in range(count):
                pixels = rng.integers(0, 160, (30, 40, 3), np.uint8)
                pixels[..., 0 if (side, name, i) == ("train", "blue", 0) else channel] += 90
                Image.fromarray(pixels).save(root / side / name / f"{i:02}.png")
    return root


def samples(folder, side):
    """Each image's bytes and class number, in the folder's order."""
    files = sorted((folder / side).glob("*/*.png"))
    return [(file.read_bytes(), CLASSES.index(file.parent.name)) for file in files]


def write_shards(pattern, rows, each=10):
    import webdataset

    with webdataset.ShardWriter(str(pattern), maxcount=each, verbose=0) as writer:
        for i, row in enumerate(rows):
            writer.write({"__key__": f"{i:04}"} | row)


def hub_dataset(rows, names=CLASSES, columns=("image", "label")):
    import datasets

    features = dict(zip(columns, [datasets.Image(), datasets.ClassLabel(names=names)], strict=True))
    images, labels = [{"bytes": image, "path": None} for image, _ in rows], [y for _, y in rows]
    cells = dict(zip(columns, [images, labels], strict=True))
    return datasets.Dataset.from_dict(cells, datasets.Features(features))


def pixels_of(image):
    return np.array(Image.open(io.BytesIO(image)))


def write_sources(root):
    """By name: a function that opens the images, and the path for a command line, if any."""
    from torchvision.datasets import ImageFolder

    folder, data = write_folder(root / "folder"), itk.ImageData
    rows = {side: samples(folder, side) for side in SIDES}
    for name in ("shards", "hub/data", "snappy", "archives"):
        (root / name).mkdir(parents=True)
    hub = {side: hub_dataset(rows[side]) for side in SIDES}
    for side in SIDES:
        labelled = [{"png": image, "json": {"label": CLASSES[y]}} for image, y in rows[side]]
        write_shards(root / f"shards/{side}-%02d.tar", labelled)
        for i in range(2):
            name = f"hub/data/{side.replace('valid', 'validation')}-0000{i}-of-00002.parquet"
            hub[side].shard(2, i).to_parquet(root / name, batch_size=5)
        frame = pd.DataFrame([(x, CLASSES[y]) for x, y in rows[side]], columns=["jpeg", "tint"])
        frame.to_parquet(root / f"snappy/{side}.parquet", row_group_size=5)
    tar, zipped = (shutil.make_archive(root / "archives/all", k, folder) for k in ("tar", "zip"))
    arrays = {
        side: (np.stack([pixels_of(x) for x, _ in rows[side]]), [y for _, y in rows[side]])
        for side in SIDES
    }
    frame = pd.DataFrame(
        [({"bytes": x, "path": None}, CLASSES[y], side) for side in SIDES for x, y in rows[side]],
        columns=["image", "label", "split"],
    )
    vision = {side: ImageFolder(folder / side) for side in SIDES}
    shards = {side: f"{root}/shards/{side}-*.tar" for side in SIDES}
    shards["train"] = f"{root}/shards/train-{{00..03}}.tar"
    return {
        "folder": (partial(data.from_folder, folder), folder),
        "arrays": (
            partial(data.from_arrays, *arrays.pop("train"), **arrays, classes=CLASSES),
            None,
        ),
        "frame": (partial(data.from_dataframe, frame), None),
        "torchvision": (partial(data.from_dataset, **vision), None),
        "hub dataset": (partial(data.from_dataset, hub), None),
        "shards": (partial(data.from_shards, **shards), root / "shards"),
        "tar": (partial(data.from_shards, tar), tar),
        "zip": (partial(data.from_shards, zipped), zipped),
        "hub parquet": (partial(data.from_parquet, root / "hub"), root / "hub"),
        "snappy": (partial(data.from_parquet, root / "snappy/*.parquet"), root / "snappy"),
    }
