"""`learn.check()` on planted faults and healthy models: `python benchmarks/check.py [FOLDER]`.

The healthy models get the images of FOLDER at 64 px, or else smooth noise.
"""

import argparse
import time
import warnings

import torch
from common import hardware
from faults import FAULTS, HEALTHY, batches, faulty_learner

import imgtoolkit as itk


def first_step_warns(learn):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Before the first step")
        try:
            learn.fit(1, until=(0, 1))
        except UserWarning:
            return True
    return False


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", choices=["faults", "healthy"])
    options = parser.parse_args()
    print(hardware())
    if options.only != "healthy":
        found = warned = 0
        for name, (*_, kind, layer) in FAULTS.items():
            learn = faulty_learner(name, options.seed, optimizer="sgd")
            said = [own[:2] for own in learn.check().findings]
            found, warned = found + ((kind, layer) in said), warned + first_step_warns(learn)
            print("found " if (kind, layer) in said else "MISSED", name, said, flush=True)
        print(f"{found} of {len(FAULTS)} faults found at their layer; fit warned of {warned}")
    if options.only != "faults":
        data, alarms, warned, seconds = batches(64, options.seed), 0, 0, 0.0
        if options.folder:
            loader = itk.ImageData.from_folder(
                options.folder, size=64, batch_size=16, cache=False
            ).train
            data = [(x.clone(), y % 10) for (x, y), _ in zip(loader, range(3), strict=False)]
        for name, make in HEALTHY.items():
            torch.manual_seed(options.seed)
            learn = itk.Learner(make(), (data, None), optimizer="sgd", progress=False)
            start = time.process_time()
            diagnosis = learn.check()
            seconds += time.process_time() - start
            warns = first_step_warns(learn)
            alarms, warned = alarms + bool(diagnosis.findings), warned + warns
            print(f"{name}: {diagnosis}", "fit WARNED" * warns, flush=True)
        print(
            f"Of {len(HEALTHY)} healthy models, {alarms} had a finding, and fit warned of {warned}"
        )
        print(f"A check took {seconds / len(HEALTHY):.1f} CPU seconds on average")


if __name__ == "__main__":
    main()
