"""Save fastai's answers to a file. Importing fastai patches torch, so it gets its own process."""

import sys

import fastai.vision.all as fa
import torch
from torch import nn

torch.manual_seed(0)
answers = {}
for name, options in [("xresnet18", {"sa": True, "act_cls": nn.Mish}), ("xresnet50", {})]:
    model = getattr(fa, name)(n_out=7, stem_szs=(32, 64, 64), **options)
    for key, value in model.named_parameters():
        if value.ndim == 1:  # or the zeros at the start would hide whole branches
            nn.init.uniform_(value, *((0.001, 0.002) if "gamma" in key else (0.2, 0.6)))
    x = torch.randn(3, 3, 67, 45)
    state = {key: value.clone() for key, value in model.state_dict().items()}
    with torch.no_grad():
        answers[name] = {"state": state, "x": x, "eval": model.eval()(x), "train": model.train()(x)}

x = torch.randn(40, 4)
loader = fa.DataLoader(list(zip(x, x[:, :2].argmax(1), strict=True)), bs=4)
model = nn.Linear(4, 2)
start = {key: value.clone() for key, value in model.state_dict().items()}
learn = fa.Learner(
    fa.DataLoaders(loader, loader),
    model,
    loss_func=fa.LabelSmoothingCrossEntropy(),
    opt_func=fa.ranger,
)
learn.fit_flat_cos(3, 0.05, pct_start=0.72, wd=0.01)
answers["fit"] = {"x": x, "start": start, "end": dict(model.state_dict())}
answers["fit"]["lrs"] = [float(lr) for lr in learn.recorder.lrs]
torch.save(answers, sys.argv[1])
