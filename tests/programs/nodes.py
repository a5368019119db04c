"""Train on each kind of source on every rank, and save what each ends with: FOLDER RESULT."""

import sys
from pathlib import Path

import numpy as np
import torch
from helpers import tiny_cnn
from source_helpers import CLASSES, pixels_of, samples

import imgtoolkit as itk
from imgtoolkit.core.distributed import world

root, options = Path(sys.argv[1]), {"size": 12, "batch_size": 4, "device": "cpu"}
train, valid = (
    (np.stack([pixels_of(x) for x, _ in rows]), [y for _, y in rows])
    for rows in (samples(root / "folder", side) for side in ("train", "valid"))
)
found = []
for number, data in enumerate(
    [
        itk.ImageData.from_folder(root / "folder", **options),
        itk.ImageData.from_shards(root / "shards", **options),
        itk.ImageData.from_parquet(root / "snappy", cache=False, **options | {"size": 24}),
        itk.ImageData.from_arrays(*train, valid=valid, classes=CLASSES, **options),
    ]
):
    run = root / f"run{number}"
    learn = itk.Learner(tiny_cnn(), data, seed=0, progress=False, run_dir=run)
    learn.fit(2, 0.02)
    learn.fit_head()
    shown = itk.read_image(learn.predict().paths[-1])
    found.append({"model": learn.model.state_dict(), "last": torch.from_numpy(shown)})
torch.save(found, f"{sys.argv[2]}-{world().rank}.pt")
