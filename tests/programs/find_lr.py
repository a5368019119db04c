"""Each process finds a rate on data of its own; then the last one alone says Stop: OUT_FOLDER."""

import json
import os
import sys
from pathlib import Path

from helpers import point_learner, points

rank = int(os.environ["RANK"])
learn = point_learner((points(1024, 32)[rank::2], None), optimizer="adamw")


def stop_in_the_trials(so_far):
    if rank == 1 and len(so_far().trials) == 1:
        learn.stop()


whole = learn.lr_find(end=100, steps=40)
stopped = learn.lr_find(end=100, steps=40, on_update=stop_in_the_trials)
result = [whole.suggestion, whole.trials["loss"].tolist(), len(stopped.trials)]
Path(sys.argv[1], f"{rank}.json").write_text(json.dumps(result))
