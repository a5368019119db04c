"""The fast recipe on all of Fashion-MNIST, scored on its test set."""

import argparse
import gzip
import os
import tempfile
import time
from pathlib import Path

import numpy as np
from common import hardware
from PIL import Image

import imgtoolkit as itk


def write_folder(source: Path, root: Path) -> None:
    for split, prefix in [("train", "train"), ("val", "t10k")]:
        pixels, labels = (
            np.frombuffer(gzip.decompress((source / name).read_bytes()), np.uint8, offset=header)
            for name, header in [
                (f"{prefix}-images-idx3-ubyte.gz", 16),
                (f"{prefix}-labels-idx1-ubyte.gz", 8),
            ]
        )
        for i, (image, label) in enumerate(zip(pixels.reshape(-1, 28, 28), labels, strict=True)):
            (root / split / str(label)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(root / split / str(label) / f"{i}.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds the four idx .gz files")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    print(hardware(args.device))
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["IMGTOOLKIT_CACHE"] = scratch
        write_folder(args.folder, root := Path(scratch, "data"))
        start = time.perf_counter()
        recipe = itk.fast_recipe(root, seed=args.seed, data_options={"device": args.device})
        accuracy = recipe.fit().frame["accuracy"].iloc[-1]
        print(f"{accuracy:.1%} in {time.perf_counter() - start:.0f} s")
