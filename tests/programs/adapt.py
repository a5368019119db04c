"""Adapt a small network on every rank, and save what each ends with."""

import sys

import torch
from torch import nn

import imgtoolkit as itk
from imgtoolkit.core.distributed import world
from imgtoolkit.experiments.adapting import adapt

torch.manual_seed(0)
body = nn.Sequential(nn.Flatten(), nn.Linear(192, 12), nn.Tanh()).requires_grad_(False)
data = itk.sample_data(size=8, classes=["coat", "shirt", "pullover"], device="cpu")
learn = itk.Learner(nn.Sequential(body, nn.Linear(12, 3)), data, seed=0, progress=False)
learn.fit_head()
said = adapt(learn)
found = {"model": learn.model.state_dict(), "said": said, "known": learn.predict().known}
torch.save(found, f"{sys.argv[1]}/{world().rank}.pt")
