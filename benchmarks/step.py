"""A training step beside fastai's, Mish beside torch's, and what `compile=True` costs and gains."""

import argparse
import os
import statistics
import tempfile
import time

import torch
from common import fastai_learner, hardware, in_turns, speed_up
from torch import nn

import imgtoolkit as itk
from imgtoolkit.core.devices import reuse_freed_memory


class StepTimes(itk.Callback):
    def __init__(self):
        self.timer = itk.Timer()

    def after_step(self, learn):
        self.timer()


def our_steps(model, loader, device, **options):
    """The seconds up to the end of the first step, and of each later one."""
    times = StepTimes()
    options |= {"callbacks": [times], "progress": False, "device": device}
    itk.Learner(model, (loader, None), **options).fit(1)
    return times.timer.times


def fastai_step(peer, device, tuned):
    """The median seconds of a step: in fastai's default fp32, or in bf16 with channels last."""
    import fastai.vision.all as fa

    timer = itk.Timer()
    callbacks = [fa.Callback(after_batch=lambda _: timer())]
    if tuned:  # fastai's own MixedPrecision acts on CUDA alone
        autocast = torch.autocast(torch.device(device).type, torch.bfloat16)

        def before_batch(self):
            self.learn.xb = (self.x.contiguous(memory_format=torch.channels_last),)
            autocast.__enter__()

        callbacks += [
            fa.ChannelsLast(),
            fa.Callback(
                before_batch=before_batch,
                after_pred=lambda self: setattr(self.learn, "pred", self.pred.float()),
                after_loss=lambda _: autocast.__exit__(None, None, None),
            ),
        ]
    with peer.no_bar(), peer.no_logging():
        peer.fit(1, cbs=callbacks)
    return statistics.median(timer.times[1:])


def training_step(device, rounds, steps=4):
    """XResNet-18 with self-attention on 64 images of 128 px."""
    loader = itk.synthetic_loader(64, (3, 128, 128), steps, device=device)
    for name, theirs, ours in [("Mish", nn.Mish, itk.Mish), ("ReLU", nn.ReLU, nn.ReLU)]:
        peers = {
            kind: fastai_learner(itk.fastai_dataloaders((loader, [])), theirs)
            for kind in ("fp32", "bf16")
        }
        model, own = itk.xresnet18(c_out=10, sa=True, act_cls=ours), []
        seconds = {kind: [] for kind in peers}
        for _ in range(rounds):
            for kind, peer in peers.items():
                peer.metrics = []
                seconds[kind].append(fastai_step(peer, device, tuned=kind == "bf16"))
            own.append(statistics.median(our_steps(model, loader, device)[1:]))
        print(f"Step, {name}: ours {statistics.median(own):.2f} s")
        for kind, times in seconds.items():
            print(f"  fastai in {kind}: {statistics.median(times):.2f} s, {speed_up(times, own)}")


def profile(device, _):
    """Where our step's time goes. What convolutions take, a peer in the same precision pays too."""
    loader = itk.synthetic_loader(64, (3, 128, 128), 6, device=device)
    model = itk.xresnet18(c_out=10, sa=True, act_cls=itk.Mish)
    our_steps(model, loader, device)
    with torch.profiler.profile() as profiler:
        our_steps(model, loader, device)
    clock = "self_cpu_time_total" if device == "cpu" else "self_device_time_total"
    times = {event.key: getattr(event, clock) for event in profiler.key_averages()}
    for name in sorted(times, key=times.get, reverse=True)[:12]:
        print(f"{times[name] / sum(times.values()):6.1%}  {name}")


def mish(device, rounds):
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        for count in (1 << 22, 1 << 18, 1 << 14):
            x = torch.randn(count, dtype=dtype, device=device, requires_grad=True)

            def job(module, x=x):
                def both_ways():
                    for _ in range((1 << 23) // len(x)):
                        torch.autograd.grad(module(x), x, x)[0][0].item()

                return both_ways

            jobs = {"torch": job(nn.Mish()), "ours": job(itk.Mish())}
            alone = speed_up(*in_turns(jobs, 10 * rounds).values())
            with reuse_freed_memory():  # as inside `fit`, and for both
                in_fit = speed_up(*in_turns(jobs, 10 * rounds).values())
            print(f"Mish, {dtype}, {count:,} values: {alone}; with fit's allocator {in_fit}")


def compilation(device, _):
    loader = itk.synthetic_loader(64, (3, 128, 128), 8, device=device)
    with tempfile.TemporaryDirectory() as empty:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = empty
        for compiled in (False, True):
            model, start = itk.xresnet18(c_out=10, sa=True, act_cls=itk.Mish), time.perf_counter()
            times = our_steps(model, loader, device, compile=compiled)
            step = statistics.median(times[1:])
            warm_up = time.perf_counter() - start - step * len(times)
            print(f"compile={compiled}: {step:.2f} s a step, after {warm_up:.0f} s of warm-up")


PARTS = {"mish": mish, "step": training_step, "profile": profile, "compile": compilation}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--device", default="cpu")
args = parser.parse_args()

print(hardware(args.device))
for part in args.parts:
    PARTS[part](args.device, args.rounds)
