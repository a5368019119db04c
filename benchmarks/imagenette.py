"""Train the reference recipe: XResNet-18 with Mish and self-attention, 128 px, 5 epochs."""

import argparse
import time

import torch
from common import hardware

import imgtoolkit as itk

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--device", default="cpu")
parser.add_argument("--run-dir", help="keep the run here, and resume it if it is there")
args = parser.parse_args()

print(hardware(args.device), flush=True)
start = time.perf_counter()
torch.manual_seed(args.seed)
data = itk.ImageData.from_folder(args.folder, size=128, batch_size=64, device=args.device)
model = itk.xresnet18(c_out=len(data.classes), sa=True, act_cls=itk.Mish)
learn = itk.Learner(model, data, seed=args.seed, run_dir=args.run_dir)
history = learn.fit(5, itk.flat_then_cosine(6e-3, pct_start=0.72), resume=True)
print(f"{history.frame['accuracy'].iloc[-1]:.1%} in {time.perf_counter() - start:.0f} s")
