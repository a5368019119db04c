"""Shards and arrays beside folders, `webdataset` and DALI's own reader.

`open` and `speed` write COUNT different 48 px JPEGs into FOLDER, unless they are there already.
`arrays` takes CIFAR-10's class folders.
"""

import argparse
import io
import os
import resource
import statistics
import subprocess
import sys
import tarfile
import time
import warnings
from itertools import islice
from pathlib import Path

import numpy as np
import psutil
import torch
from common import hardware
from PIL import Image

from imgtoolkit import ImageData, read_image

EACH, BATCH, SIZE = 10_000, 256, 32
OPTIONS = {"size": SIZE, "batch_size": BATCH, "device": "cpu"}


def write(root, count):
    """The same images as shards, and as a folder."""
    for start in range(0, count, EACH):
        if (shard := root / "shards" / f"train-{start // EACH:03}.tar").exists():
            continue
        for folder in ("shards", *(f"folder/{label}" for label in range(10))):
            (root / folder).mkdir(parents=True, exist_ok=True)
        coarse = np.random.default_rng(start).integers(0, 256, (EACH, 6, 6, 3), np.uint8)
        with tarfile.open(shard, "w", format=tarfile.USTAR_FORMAT) as tar:
            for i in range(start, min(count, start + EACH)):
                Image.fromarray(coarse[i - start]).resize((48, 48)).save(
                    out := io.BytesIO(), "JPEG"
                )
                (root / f"folder/{i % 10}/{i}.jpg").write_bytes(out.getvalue())
                for kind, content in [("cls", b"%d" % (i % 10)), ("jpg", out.getvalue())]:
                    (info := tarfile.TarInfo(f"{i:07}.{kind}")).size = len(content)
                    tar.addfile(info, io.BytesIO(content))


def open_once(place, batches):
    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    opener = ImageData.from_shards if place.name == "shards" else ImageData.from_folder
    before, start = peak(), time.process_time()
    data = opener(place, threads=1, **OPTIONS)
    print(f"{time.process_time() - start:.1f} CPU s, {peak() - before:,.0f} MB more at the peak")
    for step, _ in enumerate(islice(data.train, batches), 1):
        if step in (batches // 10, batches):
            print(f"  after {step} batches: {psutil.Process().memory_info().rss / 2**20:,.0f} MB")


def opening(root):
    for kind in ("shards", "folder"):
        for turn, batches in [("first", 0), ("again", 400 * (kind == "shards"))]:
            print(f"{kind}, {turn}: ", end="", flush=True)
            command = [sys.executable, __file__, "child", root / kind, f"--count={batches}"]
            subprocess.run(command, check=True)


def with_webdataset(files, workers):
    import webdataset
    from torchvision.io import decode_jpeg
    from torchvision.transforms import v2

    steps = [v2.RandomResizedCrop(SIZE, (0.35, 1)), v2.RandomHorizontalFlip()]
    steps += [v2.ToDtype(torch.float32, True), v2.Normalize([0.5] * 3, [0.25] * 3)]
    transform = v2.Compose(steps)

    def sample(fields):
        image = decode_jpeg(torch.frombuffer(bytearray(fields["jpg"]), dtype=torch.uint8))
        return transform(image), int(fields["cls"])

    dataset = webdataset.WebDataset(files, shardshuffle=100).shuffle(2000).map(sample)
    return torch.utils.data.DataLoader(dataset, BATCH, num_workers=workers)


def with_dali(files, threads):
    from nvidia.dali import fn, pipeline_def, types

    @pipeline_def(batch_size=BATCH, num_threads=threads, device_id=None)
    def graph():
        images, labels = fn.readers.webdataset(paths=files, ext=["jpg", "cls"], random_shuffle=True)
        images = fn.decoders.image_random_crop(images, random_area=[0.35, 1])
        images = fn.resize(images, size=[SIZE, SIZE])
        scale = {"mean": [128] * 3, "std": [64] * 3, "dtype": types.FLOAT}
        return fn.crop_mirror_normalize(images, mirror=fn.random.coin_flip(), **scale), labels

    def batches(pipeline):
        while True:
            images, labels = pipeline.run()
            yield torch.from_numpy(np.array(images.as_tensor())), labels

    return batches(graph())


def race(loaders, batches, rounds):
    """Images a second by the clock, once each has started; and their ratio to the first's."""
    rates = {name: [] for name in loaders}
    for _ in range(rounds):
        for name, loader in loaders.items():
            running = iter(loader)
            list(islice(running, 5))
            start = time.perf_counter()
            count = sum(len(x) for x, _ in islice(running, batches))
            rates[name].append(count / (time.perf_counter() - start))
            del running
    for name, found in rates.items():
        ratios = np.divide(next(iter(rates.values())), found)
        print(
            f"{name}: {statistics.median(found):,.0f} images/s; the first is "
            f"{np.median(ratios):.2f}× ({ratios.min():.2f}–{ratios.max():.2f}) as fast"
        )


def speed(root):
    files, cores = sorted(map(str, root.glob("shards/*.tar"))), len(os.sched_getaffinity(0))
    loaders = {"ours": ImageData.from_shards(files, cache=False, **OPTIONS).train}
    loaders |= {"DALI": with_dali(files, cores), "webdataset": with_webdataset(files, cores)}
    race(loaders, 40, 5)


def arrays(root):
    options = OPTIONS | {"pad_crop": 2}
    folder = ImageData.from_folder(root, **options)
    pixels = np.stack([read_image(path) for path in folder.train.paths])
    data = ImageData.from_arrays(pixels, folder.train.labels, valid_fraction=0, **options)
    sum(1 for _ in folder.train)  # which fills the cache
    race({"arrays": data.train, "cached folder": folder.train}, 100, 7)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("part", choices=["open", "speed", "arrays", "child"])
parser.add_argument("folder", type=Path)
parser.add_argument("--count", type=int, default=128_000)
args = parser.parse_args()

warnings.simplefilter("ignore")
if args.part == "child":
    open_once(args.folder, args.count)
    sys.exit()
print(hardware())
if args.part != "arrays":
    os.environ["IMGTOOLKIT_CACHE"] = str(args.folder / "cache")
    write(args.folder, args.count)
{"open": opening, "speed": speed, "arrays": arrays}[args.part](args.folder)
