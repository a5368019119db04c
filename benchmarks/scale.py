"""CPU time and memory to open, reopen and cache folders of many images, each in a new process."""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
from common import hardware
from PIL import Image

from imgtoolkit import ImageData


def measure(folder, epochs):
    def added():
        return f"{(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024:,.0f} MB"

    warnings.simplefilter("ignore")
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    data = ImageData.from_folder(folder, size=32, batch_size=256, threads=1, device="cpu")
    print(f"opened in {time.process_time() - start:.2f} CPU s, {added()} more at the peak", end="")
    for _ in range(epochs):
        start = time.process_time()
        sum(1 for loader in (data.train, data.valid) for _ in loader)
        print(f"; epoch in {time.process_time() - start:.1f} CPU s", end="")
    print(flush=True)


def write_images(folder, numbers):
    """A different 48 px JPEG for each number."""
    for i in numbers:
        file = Path(folder, str(i % 10), f"{i}.jpg")
        file.parent.mkdir(parents=True, exist_ok=True)
        coarse = np.random.default_rng(i).integers(0, 256, (6, 6, 3), np.uint8)
        Image.fromarray(coarse).resize((48, 48)).save(file)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--counts", type=int, nargs="+", default=[30_000, 300_000])
parser.add_argument(
    "--epochs", type=int, default=2, help="after opening again; 0 times only opening"
)
parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
args = parser.parse_args()

if args.child:
    measure(args.child[0], int(args.child[1]))
    sys.exit()
print(hardware())
for count in args.counts:
    with tempfile.TemporaryDirectory() as scratch:
        turns = [("first", range(count), 0), ("again", [], args.epochs)]
        turns += [("one more image", [count], min(1, args.epochs))]
        for turn, new, epochs in turns:
            write_images(f"{scratch}/data", new)
            print(f"{count:,} files, {turn}: ", end="", flush=True)
            command = [sys.executable, __file__, "--child", f"{scratch}/data", str(epochs)]
            subprocess.run(command, env=os.environ | {"IMGTOOLKIT_CACHE": scratch}, check=True)
