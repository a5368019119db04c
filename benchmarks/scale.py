"""Time and memory to open, reopen and cache folders of many pictures, each in a new process."""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import hardware

from imgtoolkit import ImageData
from imgtoolkit.data.sources.folders import find_pictures


def measure(folder, epochs, size):
    def peak():
        return f"peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:,.0f} MB"

    start = time.perf_counter()
    data = ImageData.from_folder(folder, size=size, valid_fraction=0)
    print(f"opened in {time.perf_counter() - start:.1f} s, {peak()}", end="")
    for _ in range(epochs):
        start = time.perf_counter()
        sum(1 for _ in data.train)
        print(f"; epoch in {time.perf_counter() - start:.0f} s, {peak()}", end="")
    print(flush=True)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="pictures, which are linked to as often as needed")
parser.add_argument("--counts", type=int, nargs="+", default=[10_000, 100_000])
parser.add_argument("--epochs", type=int, default=2, help="to run after the second opening")
parser.add_argument("--size", type=int, default=128)
parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
args = parser.parse_args()

if args.child:
    measure(args.folder, args.epochs, args.size)
    sys.exit()
print(hardware())
pictures = list(find_pictures(args.folder.absolute()))
for count in args.counts:
    with tempfile.TemporaryDirectory() as scratch:
        for i in range(count):
            link = Path(scratch, "data", str(i % 10), f"{i}.jpg")
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(pictures[i % len(pictures)])
        for turn, epochs in [("first", 0), ("second", args.epochs)]:
            print(f"{count:,} files, {turn} time: ", end="", flush=True)
            options = ["--child", f"--epochs={epochs}", f"--size={args.size}"]
            command = [sys.executable, __file__, f"{scratch}/data", *options]
            subprocess.run(command, env=os.environ | {"IMGTOOLKIT_CACHE": scratch}, check=True)
