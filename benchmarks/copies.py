"""How many planted copies opening finds, and how many other images it takes for copies."""

import argparse
import random
import tempfile
import warnings
from pathlib import Path

import pandas as pd
from PIL import Image

import imgtoolkit as itk

# The scale, the extension and the JPEG quality.
COPIES = {
    "JPEG, quality 75": (1, "jpg", 75),
    "JPEG, quality 40": (1, "jpg", 40),
    "3/4 size, PNG": (0.75, "png", 0),
    "half size, JPEG": (0.5, "jpg", 75),
    "double size, JPEG": (2, "jpg", 85),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="holds train/ and val/")
parser.add_argument("--count", type=int, default=200, help="copies of each kind")
args = parser.parse_args()

warnings.simplefilter("ignore", itk.DataWarning)
data = itk.ImageData.from_folder(args.folder, cache=False)
print(f"As it is: {len(data.copies)} of {len(data.valid.paths):,} validation images are reported")
print(data.copies.to_string())

sources = random.Random(0).sample(data.train.paths, args.count)
with tempfile.TemporaryDirectory() as scratch:
    planted = []
    for k, (kind, (scale, extension, quality)) in enumerate(COPIES.items()):
        for i, source in enumerate(sources):
            image, path = Image.open(source).convert("RGB"), f"{scratch}/{k}-{i}.{extension}"
            image.resize([round(side * scale) for side in image.size]).save(path, quality=quality)
            planted.append({"path": path, "label": kind, "split": "valid"})
    frame = pd.concat([data.frame.query("split == 'train'"), pd.DataFrame(planted)])
    found = set(itk.ImageData.from_dataframe(frame, root=data.root, cache=False).copies["path"])
for kind in COPIES:
    hits = sum(row["path"] in found for row in planted if row["label"] == kind)
    print(f"{kind}: {hits} of {args.count} found")
