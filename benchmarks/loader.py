"""Training batches of 128 px from full-size photos, beside stock DALI and torchvision."""

import argparse
import os
import statistics
import tempfile
from pathlib import Path

import torch
from common import hardware, in_turns, speed_up
from nvidia.dali import fn, pipeline_def
from nvidia.dali.plugin.pytorch import DALIGenericIterator
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import datasets, io
from torchvision.transforms import v2

import imgtoolkit as itk
from imgtoolkit.data.sources.walking import find_images

SIZE, BATCH, CORES = 128, 64, len(os.sched_getaffinity(0))


def stock_dali(root, device):
    gpu = device != "cpu"

    @pipeline_def(batch_size=BATCH, num_threads=CORES, device_id=0 if gpu else None)
    def graph():
        files, labels = fn.readers.file(file_root=root, random_shuffle=True, name="Reader")
        images = fn.decoders.image_random_crop(
            files, device="mixed" if gpu else "cpu", random_area=[0.35, 1]
        )
        mean, std = ([255 * value for value in values] for values in itk.imagenet_stats)
        images = fn.resize(images, size=[SIZE, SIZE])
        mirror = fn.random.coin_flip()
        return fn.crop_mirror_normalize(images, mirror=mirror, mean=mean, std=std), labels

    return DALIGenericIterator(graph(), ["x", "y"], reader_name="Reader", auto_reset=True)


def torchvision(root, device):
    steps = [v2.RandomResizedCrop(SIZE, (0.35, 1)), v2.RandomHorizontalFlip()]
    steps += [v2.ToDtype(torch.float32, scale=True), v2.Normalize(*itk.imagenet_stats)]
    images = datasets.ImageFolder(
        root, v2.Compose(steps), loader=lambda path: io.decode_image(path, "RGB")
    )
    loader = DataLoader(images, BATCH, True, num_workers=CORES, persistent_workers=True)
    return itk.Map(lambda batch: batch[0].to(device), loader)


def ours(root, device, cache):
    options = {"size": SIZE, "batch_size": BATCH, "valid_fraction": 0}
    return itk.ImageData.from_folder(root, device=device, cache=cache, **options).train


def lay_out(photos, count, scratch):
    """`count` links to the photos, and as many to copies shrunk to 160 px."""
    for name in ("full/all", "shrunk/all", "copies"):
        (scratch / name).mkdir(parents=True)
    for i, photo in enumerate(photos):
        image = Image.open(photo).convert("RGB")
        size = [round(side * 160 / min(image.size)) for side in image.size]
        image.resize(size).save(scratch / f"copies/{i}.jpg", quality=90)
    for i in range(count):
        (scratch / f"full/all/{i}.jpg").symlink_to(photos[i % len(photos)])
        (scratch / f"shrunk/all/{i}.jpg").symlink_to(scratch / f"copies/{i % len(photos)}.jpg")
    return scratch / "full", scratch / "shrunk"


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="holds full-size JPEG photos")
parser.add_argument("--count", type=int, default=1920, help="images in an epoch")
parser.add_argument("--rounds", type=int, default=5)
parser.add_argument("--device", default="cpu")
args = parser.parse_args()

with tempfile.TemporaryDirectory() as folder:
    os.environ["IMGTOOLKIT_CACHE"] = folder
    full, shrunk = lay_out(list(find_images(args.folder.absolute())), args.count, Path(folder))
    loaders = {
        "torchvision": torchvision(full, args.device),
        "torchvision, pre-shrunk": torchvision(shrunk, args.device),
        "DALI": stock_dali(full, args.device),
        "DALI, pre-shrunk": stock_dali(shrunk, args.device),
        "ours, no cache": ours(full, args.device, False),
        "ours, cached": ours(full, args.device, True),
    }
    jobs = {name: lambda loader=loader: sum(1 for _ in loader) for name, loader in loaders.items()}
    first, seconds = in_turns(jobs, 1), in_turns(jobs, args.rounds)

print(hardware(args.device))
peer = min(seconds["DALI"], seconds["torchvision"], key=statistics.median)
for name, own in seconds.items():
    print(
        f"{name:24} {args.count / statistics.median(own):6,.0f} images/s  {speed_up(peer, own)}"
        f"  (first epoch {args.count / first[name][0]:,.0f})"
    )
