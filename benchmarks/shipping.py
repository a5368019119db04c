"""An ONNX export beside `load_classifier`: agreement with validation, latency and cold start."""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from common import hardware
from PIL import Image, ImageOps
from sklearn.linear_model import LogisticRegression

import imgtoolkit as itk
from imgtoolkit.models.heads import Features, set_head

COLD = {
    "onnx": "import sys, numpy, onnxruntime, PIL.Image; image = PIL.Image.open(sys.argv[2]); "
    "onnxruntime.InferenceSession(sys.argv[1]).run(None, {'image': numpy.asarray(image)})",
    "safetensors": "import sys, imgtoolkit as i; "
    "i.load_classifier(sys.argv[1], device='cpu').predict(sys.argv[2])",
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="holds train/ and val/")
parser.add_argument("--model", default="resnet18.a1_in1k")
parser.add_argument("--size", type=int, default=224)
parser.add_argument("--only", choices=["agreement", "speed"])
args = parser.parse_args()

options = itk.pretrained_options(args.model) | {"size": args.size, "device": "cpu"}
data = itk.ImageData.from_folder(args.folder, **options)
model = itk.pretrained_model(args.model, len(data.classes), size=args.size).eval()
with torch.no_grad():
    pairs = [(Features(model)(x), y) for _, (x, y) in zip(range(3), data.train, strict=False)]
head = LogisticRegression(max_iter=1000).fit(*map(torch.cat, zip(*pairs, strict=True)))
set_head(model, torch.tensor(head.coef_), torch.tensor(head.intercept_))
learn, scratch = itk.Learner(model, data, device="cpu"), tempfile.TemporaryDirectory()
files = {kind: learn.export(Path(scratch.name, f"model.{kind}"), force=True) for kind in COLD}

settings = onnxruntime.SessionOptions()
settings.intra_op_num_threads = torch.get_num_threads()
settings.add_session_config_entry("session.force_spinning_stop", "1")  # the other one's turn
session = onnxruntime.InferenceSession(files["onnx"], settings)
classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])


def cost(job) -> np.ndarray:
    """Seconds on the clock, and of CPU time, with that of child processes."""

    def now() -> list[float]:
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        return [time.perf_counter(), time.process_time() + children.ru_utime + children.ru_stime]

    start = now()
    job()
    return np.subtract(now(), start)


def served(path: str) -> str:
    image = np.asarray(ImageOps.exif_transpose(Image.open(path)).convert("RGB"))
    return classes[session.run(None, {"image": image})[0].argmax()]


print(f"{hardware()}, onnxruntime {onnxruntime.__version__}; {args.model} at {args.size} px")
if args.only != "speed":
    frame = learn.predict().frame
    said = frame["path"].map(served)
    print(
        f"{(said == frame['predicted']).mean():.2%} of {len(frame)} labels agree with validation "
        f"in {learn.precision}; accuracy {(said == frame['label']).mean():.2%} in ONNX, "
        f"{(frame['predicted'] == frame['label']).mean():.2%} in validation"
    )
if args.only != "agreement":
    photo, classifier = data.valid.paths[0], itk.load_classifier(files["safetensors"], device="cpu")
    run = partial(subprocess.run, check=True, capture_output=True)
    warm = {"onnx": partial(served, photo), "safetensors": partial(classifier.predict, photo)}
    cold = {k: partial(run, [sys.executable, "-c", COLD[k], files[k], photo]) for k in COLD}
    for name, jobs, rounds in [("one image", warm, 100), ("cold start", cold, 3)]:
        turns = [[cost(job) for job in jobs.values()] for _ in range(1 + rounds)]
        for kind, (wall, cpu) in zip(jobs, 1000 * np.median(turns[1:], axis=0), strict=True):
            print(f"{name}, {kind}: {wall:.0f} ms, {cpu:.0f} ms of CPU time")
