"""Train, or go on, with 8 images a step however many processes there are: FOLDER RUN_DIR UNTIL."""

import json
import os
import sys
from pathlib import Path

from helpers import RAW, numbers_in, tiny_cnn

import imgtoolkit as itk


def move(folder, run_dir, until):
    """The images of each step that this process took."""
    seen, ranks = [], int(os.environ.get("WORLD_SIZE", 1))

    class Notes(itk.Callback):
        def after_step(self, learn):
            seen.append(numbers_in(learn.step.inputs[0]))

    data = itk.ImageData.from_folder(folder, size=8, batch_size=8 // ranks, device="cpu", **RAW)
    learn = itk.Learner(tiny_cnn(), data, run_dir=run_dir, seed=0, progress=False)
    learn.fit(3, 0.01, resume=True, until=until, callbacks=[Notes()])
    return seen


if __name__ == "__main__":
    steps = move(*sys.argv[1:3], json.loads(sys.argv[3]))
    Path(f"{sys.argv[2]}-{os.environ['RANK']}.json").write_text(json.dumps(steps))
