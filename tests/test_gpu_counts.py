"""How often the program waits for a GPU, and how much it launches there.

These are counts on a simulated device. They are no evidence of speed.
"""

import pickle
from dataclasses import replace

import pytest
import torch
from helpers import tiny_cnn
from simulated_gpu import Counts, Operations, simulated_gpu
from torch import nn

import imgtoolkit as itk
from imgtoolkit.engine import evaluation
from imgtoolkit.engine.engine import Engine, Workload
from imgtoolkit.optim.muon import orthogonalise_together, orthogonalised
from imgtoolkit.optim.optimizers import make_optimizer


def test_the_simulation_sees_waits_and_mix_ups():
    with simulated_gpu() as counts:
        x = torch.ones(2).to("cuda")
        assert x.is_cuda and (x + 1).tolist() == [2, 2] and x.sum() and not x.cpu().is_cuda
        torch.ones(2).pin_memory().to("cuda", non_blocking=True)
        assert counts.waits.total() == 4
        with pytest.raises(RuntimeError, match="mixes"):
            x + torch.ones(2)


def test_muon_takes_under_150_operations_for_xresnet18():
    with torch.device("meta"):
        model = itk.xresnet18(c_out=10).to(memory_format=torch.channels_last)
    muon, counts = make_optimizer("muon", model, 0.05, {"stem": 0.5, "*": 1}), Counts()
    for weight in model.parameters():
        weight.grad = torch.empty_like(weight)
        muon.state[weight].update(step=1, exp_avg=weight.grad, exp_avg_sq=weight.grad)
    with Operations(counts, on_gpu=lambda _: True):
        muon.step()
    assert 100 < counts.operations.total() < 150


@pytest.mark.parametrize(
    ("optimizer", "backend"),
    [("ranger", "dali"), ("muon", "dali"), ("adamw", "dali"), ("sgd", "torch")],
)
def test_fp16_steps_never_wait_and_take_dalis_own_buffer(photos, optimizer, backend):
    class Notes(itk.Callback):
        def before_batch(self, learn):
            inputs.append(learn.step.inputs[0].data_ptr())

        def after_step(self, learn):
            waits.append(counts.waits.copy())

    inputs, waits = [], []
    options = {"ema": 0.9, "grad_clip": 1.0, "balance": True, "progress": False}
    with simulated_gpu() as counts:
        data = itk.ImageData.from_folder(photos, size=8, batch_size=8, erase=0.5, backend=backend)
        learn = itk.Learner(tiny_cnn(), data, optimizer=optimizer, callbacks=[Notes()], **options)
        learn.fit(2, 0.01)
    assert learn.precision == "fp16" and len(waits) == 10
    assert waits[1] == waits[4] and waits[5] == waits[9]
    assert backend == "torch" or set(inputs) <= set(counts.handed_over)


def test_pipelines_last_from_loop_to_loop(photos):
    with simulated_gpu() as counts:
        loader = itk.ImageData.from_folder(photos, size=8, batch_size=8).train
        for _ in range(4):
            assert len(list(loader)) == 5 and next(iter(loader))
        assert counts.pipelines <= 2 and not counts.waits  # one for each of its two workers
        loader.batch_size = 20
        assert [len(y) for _, y in loader] == [20, 13]
        assert len(list(pickle.loads(pickle.dumps(loader)))) == 2 and "dali" in repr(loader)


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: itk.Map(lambda b: (-b[0], b[1]), x)])
def test_validation_waits_no_more_for_more_batches(photos, wrap, monkeypatch):
    def logits(batch_size):
        counts.clear()
        loader = wrap(replace(data.valid, batch_size=batch_size))
        found = evaluation.Predictor(engine, data.classes[::-1]).predict(loader)
        assert found.paths == data.valid.paths and found.labels.tolist() == labels
        return found.logits, counts.waits.total()

    with simulated_gpu() as counts:
        data = itk.ImageData.from_folder(photos, size=8)
        engine, labels = Engine(tiny_cnn(), data.device, "fp32"), (2 - data.valid.labels).tolist()
        (whole, once), (in_five, five_times) = logits(9), logits(2)
        monkeypatch.setattr(evaluation, "_BYTES_LEFT_ON_A_GPU", 40)
        crowded, more = logits(2)
    assert once == five_times == 2 < more and torch.equal(in_five, crowded)
    torch.testing.assert_close(whole, in_five)


def test_a_map_that_edits_targets_in_place_is_noticed(photos):
    with simulated_gpu():
        data = itk.ImageData.from_folder(photos, size=8)
        predictor = evaluation.Predictor(Engine(tiny_cnn(), data.device, "fp32"), data.classes)
        assert predictor.predict(itk.Map(lambda b: (b[0], b[1].zero_()), data.valid)).paths is None


@pytest.mark.parametrize(
    ("sides", "deterministic", "expected"),
    [
        ([8] * 14, False, (True, True)),
        (range(8, 22), False, (True, False)),
        ([8], True, (False,) * 2),
    ],
)
def test_cudnn_tunes_fixed_sizes_during_a_fit(sides, deterministic, expected, monkeypatch):
    cudnn, tuning = torch.backends.cudnn, []
    monkeypatch.setattr(cudnn, "deterministic", deterministic)
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2))
    model.register_forward_pre_hook(lambda *_: tuning.append(cudnn.benchmark))
    batches = [(torch.zeros(2, 3, side, side), torch.arange(2)) for side in sides]
    with simulated_gpu():
        engine, sgd = (
            Engine(model, torch.device("cuda"), "fp32"),
            torch.optim.SGD(model.parameters()),
        )
        task = Workload(nn.CrossEntropyLoss(), lambda: batches[0])
        with pytest.raises(KeyboardInterrupt), engine.training(task):
            tuning.clear()
            for batch in batches:
                engine.train_step([batch], task.loss, sgd)
            raise KeyboardInterrupt
    assert (tuning[0], tuning[-1]) == expected and not cudnn.benchmark


@pytest.mark.parametrize("kind", ["cpu", "mps"])
def test_apples_gpu_never_gets_channels_last(kind, monkeypatch):
    engine = Engine(tiny_cnn(), torch.device("cpu"), "fp32")
    monkeypatch.setattr(engine, "_device", torch.device(kind))
    monkeypatch.setattr(engine, "_rehearse", lambda *_: False)
    with engine.training(Workload(nn.CrossEntropyLoss(), list)):
        assert engine.model[0].weight.is_contiguous() == (kind == "mps") != engine.channels_last


def test_muon_stacks_in_bf16_where_a_gpu_has_it():
    updates = list(torch.randn(2, 4, 9, generator=torch.Generator().manual_seed(0)))
    expected = torch.stack([orthogonalised(update, 3).float() for update in updates])
    with simulated_gpu(capability=(8, 0)):
        orthogonalise_together(moved := [update.to("cuda") for update in updates], 3)
        found = torch.stack(moved).cpu()
    assert torch.equal(found, found.bfloat16().float()) and (found - expected).abs().max() < 0.05
