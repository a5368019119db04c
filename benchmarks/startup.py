"""From a new process to the import, and to the first batch of a folder seen before."""

import argparse
import statistics
import subprocess
import sys
from functools import partial
from pathlib import Path

from common import hardware, in_turns, speed_up

CASES = {
    "import": ("import fastai.vision.all", "import imgtoolkit"),
    "import, with the Learner": ("import fastai.vision.all", "from imgtoolkit import Learner"),
    "first batch": (
        "import common; next(iter(common.fastai_loaders({0!r}, {1!r}).train))",
        "import imgtoolkit as i; next(iter(i.ImageData.from_folder({0!r}, device={1!r}).train))",
    ),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="holds train/ and val/")
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--device", default="cpu")
args = parser.parse_args()

print(hardware(args.device))
run = partial(subprocess.run, check=True, capture_output=True, cwd=Path(__file__).parent)
for case, scripts in CASES.items():
    filled = (script.format(str(args.folder.absolute()), args.device) for script in scripts)
    jobs = {script: partial(run, [sys.executable, "-c", script]) for script in filled}
    in_turns(jobs, 1)
    peer, ours = in_turns(jobs, args.rounds).values()
    print(
        f"{case}: fastai {statistics.median(peer):.2f} s, ours {statistics.median(ours):.2f} s, "
        f"{speed_up(peer, ours)}"
    )
