"""Rebuild the embedded sample from Debian's package dataset-fashion-mnist.

Usage: python scripts/make_sample.py [FOLDER_OF_IDX_FILES]

Takes the first 320 training and the first 80 test pictures of each class.
"""

import gzip
import sys
from pathlib import Path

import numpy as np

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
TARGET = Path(__file__).parents[1] / "imgtoolkit" / "assets" / "fashion-mnist-sample.npz"
CLASSES = [
    "t-shirt", "trouser", "pullover", "dress", "coat",
    "sandal", "shirt", "sneaker", "bag", "ankle boot",
]  # fmt: skip


def first_of_each_class(folder: Path, part: str, count: int) -> np.ndarray:
    """An array of class × picture × 28 × 28."""
    images = gzip.decompress((folder / f"{part}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((folder / f"{part}-labels-idx1-ubyte.gz").read_bytes())
    pixels = np.frombuffer(images, np.uint8, offset=16).reshape(-1, 28, 28)
    classes = np.frombuffer(labels, np.uint8, offset=8)
    return np.stack([pixels[classes == label][:count] for label in range(len(CLASSES))])


if __name__ == "__main__":
    source = Path(sys.argv[1]) if len(sys.argv) > 1 else DEBIAN_FOLDER
    np.savez_compressed(
        TARGET,
        classes=np.array(CLASSES),
        train=first_of_each_class(source, "train", 320),
        valid=first_of_each_class(source, "t10k", 80),
    )
    print(f"Wrote {TARGET.name}: {TARGET.stat().st_size:,} bytes")
