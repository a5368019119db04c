"""`imgtoolkit doctor`: each check passes a sound machine, and fails for a planted fault."""

import os
import re
import shutil
import sys
import warnings
from contextlib import closing

import pytest
import torch
import torch.nn.functional as F
from helpers import SCRIPT_ENV, python
from nvidia.dali import fn
from torch import nn

import imgtoolkit as itk
from imgtoolkit import cli
from imgtoolkit.core import devices, distributed
from imgtoolkit.doctor.batches import check_batches
from imgtoolkit.doctor.installation import check_dali, check_device
from imgtoolkit.doctor.report import Child
from imgtoolkit.doctor.speed import check_speed
from imgtoolkit.doctor.training import check_fine_tuning, check_gradients, check_training
from imgtoolkit.engine.engine import Engine


def statuses(report):
    found = re.findall(r"^([A-Z]{4})  (.{21})", report, re.M)
    return {name.strip(): status for status, name in found}


def test_a_machine_without_dali_and_jupyter_passes(tmp_path, photos):
    home = tmp_path / "jane"
    shutil.copytree(photos, home / "photos")
    missing = ["nvidia.dali", "IPython", "ipywidgets", "anywidget", "ipykernel", "jupyterlab"]
    (home / "sitecustomize.py").write_text(f"import sys; sys.modules |= dict.fromkeys({missing})")
    env = os.environ | SCRIPT_ENV | {"HOME": str(home), "TMPDIR": str(home)}
    env["PYTHONPATH"] += os.pathsep + str(home)
    options = ["--size=32", "--batch-size=2", "--seconds=0"]
    report = python("-m", "imgtoolkit", "doctor", "~/photos", *options, env=env)
    found = statuses(report)
    assert found.pop("gradients: 16 bits") in ("PASS", "SKIP")
    assert [name for name in found if found[name] == "SKIP"] == ["DALI", "speed: stock DALI"]
    assert [list(found.values()).count(kind) for kind in ("PASS", "INFO")] == [8, 4], report
    assert f"torch {torch.__version__.partition('+')[0]}" in report and "jane" not in report
    assert "warning" not in report and report.endswith("PASS: no check failed\n")
    assert not list(home.glob("imgtoolkit*")), "it leaves nothing behind"


PLANTED = """
import ctypes, os, pathlib, sys, time
from imgtoolkit.doctor.report import Result

def crash(**_):
    print("the decoder's last words", flush=True)
    ctypes.string_at(0)

def hang(**_):
    time.sleep(600)

def fail(**_):
    raise OSError(f"no {pathlib.Path.home() / 'x.jpg'}")

def check(part=None, **_):
    print("chatter")
    return Result("PASS", "fine", {"loader": 100, "model": 400, "both": 90}.get(part, "cpu"))
"""


@pytest.fixture
def planted(tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text(PLANTED)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "jane"))


def test_a_crash_fails_its_own_check_and_the_others_run(planted, monkeypatch, capsys):
    faults, run = {"JPEG": "crash", "PNG, others": "fail", "stock": "crash"}, Child.run

    def reroute(child, _, arguments, seconds):
        name = faults.get(arguments.get("group") or arguments.get("part"), "check")
        return run(child, f"planted:{name}", arguments, seconds)

    monkeypatch.setattr(Child, "run", reroute)
    assert cli.main(["doctor"]) == 1
    report = capsys.readouterr().out
    assert re.search(r"JPEG +crashed with SIGSEGV\n +the decoder's last words\n", report)
    assert "in crash, planted.py:7" in report and "OSError: no ~/x.jpg" in report
    assert "jane" not in report and "chatter" not in report
    assert statuses(report)["speed: stock DALI"] == "WARN"
    assert "the loader: the model could take 4.0×" in report
    assert report.endswith("FAIL: batches: JPEG; batches: PNG, others\n")


def test_a_hang_is_ended(planted, tmp_path):
    with closing(Child(tmp_path / "log", os.environ)) as child:
        assert child.run("planted:check", {}, 100).status == "PASS"
        process, hung = child._process, child.run("planted:hang", {}, 1)
        assert hung.status == "FAIL" and hung.text.startswith("hung") and process.poll()
        assert child.run("planted:check", {}, 100).status == "PASS"


@pytest.mark.parametrize("wrong", [["no-such-folder"], ["--size=1"], ["--batch-size=0"]])
def test_bad_arguments_are_refused_before_any_check(wrong, capsys):
    assert cli.main(["doctor", *wrong]) == 1
    said = capsys.readouterr()
    assert not said.out and wrong[0].partition("=")[0] in said.err


@pytest.mark.parametrize("arguments", [("JPEG",), ("PNG, others",), ("EXIF turns", True)])
def test_dali_makes_pillows_batches(arguments):
    result = check_batches("cpu", *arguments)
    assert result.status == "PASS" and result.text.startswith("dali"), result


def test_a_decoder_that_ignores_exif_fails(monkeypatch):
    def blind(decode):
        return lambda *inputs, **options: decode(*inputs, **options | {"adjust_orientation": False})

    for name in ("image", "image_slice"):
        monkeypatch.setattr(fn.decoders, name, blind(getattr(fn.decoders, name)))
    result = check_batches("cpu", "EXIF turns")
    assert result.status == "FAIL" and "orientation-1" not in result.text, result


def overwritten(batches):
    for batch in batches:
        yield batch
        batch.x.zero_()


@pytest.mark.parametrize(
    "fault",
    [
        lambda batches: (batch._replace(x=batch.x.flip(1)) for batch in batches),
        lambda batches: (batch._replace(x=batch.x.roll(2, 3)) for batch in batches),
        overwritten,
    ],
    ids=["red for blue", "two pixels off", "a buffer is used again"],
)
def test_wrong_training_batches_fail(fault, monkeypatch):
    def batches(loader, epoch, sound=itk.ImageLoader.batches, **options):
        own = sound(loader, epoch, **options)
        return fault(own) if loader.backend == "dali" and loader.training else own

    monkeypatch.setattr(itk.ImageLoader, "batches", batches)
    result = check_batches("cpu", "EXIF turns")
    assert result.status == "FAIL" and "(training, " in result.text


def with_gradient_of(right, wrong):
    return wrong + (right - wrong).detach()


def scrambled(x):
    """`x`, whose gradient is written channels-last and read as if it were not."""
    x = x.clone()
    x.register_hook(lambda grad: grad.permute(0, 2, 3, 1).reshape(grad.shape))
    return x


def without_the_statistics(norm, x):
    mean, variance = x.detach().float().mean((0, 2, 3)), x.detach().float().var((0, 2, 3), False)
    return F.batch_norm(x, mean, variance, norm.weight, norm.bias)


GRADIENT_FAULTS = {
    nn.AvgPool2d: lambda pool, x: F.avg_pool2d(scrambled(x), 2, ceil_mode=True),
    nn.BatchNorm2d: without_the_statistics,
    itk.Mish: lambda _, x: with_gradient_of(F.mish(x), F.relu(x)),
}


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_sound_gradients_pass(precision):
    assert (result := check_gradients("cpu", precision)).status == "PASS", result


@pytest.mark.parametrize("layer", GRADIENT_FAULTS)
def test_a_wrong_gradient_fails_even_the_widest_tolerance(layer, monkeypatch):
    def forward(module, x, sound=layer.forward):
        return GRADIENT_FAULTS[layer](module, x) if x.element_size() == 2 else sound(module, x)

    monkeypatch.setattr(layer, "forward", forward)
    assert (result := check_gradients("cpu", "bf16")).status == "FAIL", result


def test_a_fit_that_does_not_learn_fails(monkeypatch):
    monkeypatch.setattr(Engine, "train_step", lambda *_, **__: (torch.ones(()), 1))
    assert check_training("cpu").status == "FAIL"


def test_fine_tuning_on_useless_features_fails(monkeypatch):
    features = "imgtoolkit.models.hugging_face.TransformersClassifier.features"
    monkeypatch.setattr(features, lambda model, x: x.new_ones(len(x), model.head.in_features))
    assert check_fine_tuning("cpu").status == "FAIL"


def test_stock_dali_is_timed_and_an_old_one_fails(photos, tmp_path, monkeypatch):
    work = {"scratch": str(tmp_path), "size": 16, "batch_size": 2, "seconds": 0}
    assert check_speed("cpu", "stock", folder=str(photos), **work).value > 0
    with pytest.raises(ValueError, match="no image in"):
        check_speed("cpu", "loader", folder=str(tmp_path), **work)
    monkeypatch.setattr("nvidia.dali.__version__", "2.1.0")
    with pytest.raises(ImportError, match=r"2\.4 or later"):
        check_dali()


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Pretend that torch was built for some CUDA, and that nvidia-smi is this shell script."""

    def pretend(cuda, script):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}")
        (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setattr(torch.version, "cuda", cuda)

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80", "sm_90a"])
    distributed._is_unusable.cache_clear()
    yield pretend
    distributed._is_unusable.cache_clear()


OLD_DRIVER = 'case $1 in *compute_cap) exit 2;; esac; echo "Tesla T4, 470.82.01"'


@pytest.mark.skipif(sys.platform == "win32", reason="nvidia-smi is a shell script here")
@pytest.mark.parametrize(
    ("cuda", "script", "said"),
    [
        (None, "echo RTX 4090, 581.15, 8.9", r"without CUDA(.|\n)*--torch-backend auto"),
        ("13.0", "echo A100, 535.183.01, 8.0", r"needs 580 (.|\n)*--torch-backend auto"),
        ("13.0", "echo V100, 580.95.05, 7.0", r"no kernels for the V100(.|\n)*backend cu126"),
        ("13.0", OLD_DRIVER, r"T4 is version 470.* Update the driver\."),
        ("13.0", "echo Driver/library version mismatch; exit 18", "version mismatch.*restart"),
        ("13.0", "echo A100, 580.95.05, 8.0", "cannot start CUDA"),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_reported_once(machine, cuda, script, said):
    machine(cuda, script)
    with warnings.catch_warnings(record=True, action="always") as heard:
        assert check_device("cpu").status == "PASS" and not heard
        for _ in range(2):
            assert itk.Learner(nn.Linear(2, 2), ([], None)).device.type == "cpu"
    assert len(heard) == 1 and re.search(said, str(heard[0].message))
    with pytest.raises(ValueError, match=said):
        itk.Learner(nn.Linear(2, 2), ([], None), device="cuda")
    for device, goes_on_with in [(None, "cpu"), ("cuda", None)]:
        status, text, value = check_device(device)
        assert (status, value) == ("FAIL", goes_on_with) and re.search(said, text)


def test_gpus_that_are_absent_or_hidden_are_no_problem(machine, monkeypatch):
    machine("13.0", "echo No devices were found; exit 6")
    assert devices.gpu_problem() is None
    machine(None, "echo A100, 580.95.05, 8.0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert devices.gpu_problem() is None
    assert "Try 'cpu'" in check_device("gpu").text


def test_a_card_that_torch_sees_but_has_no_kernels_for_is_not_chosen(machine, monkeypatch):
    machine("13.0", "exit 1")
    answers = {"is_available": True, "device_count": 1, "current_device": 0}
    answers |= {"get_device_name": "GTX 1080", "get_device_capability": (6, 1)}
    for name in answers:
        monkeypatch.setattr(torch.cuda, name, lambda *_, name=name: answers[name])
    with pytest.warns(UserWarning, match="no kernels for the GTX 1080"):
        assert distributed.resolve_device(None).type == "cpu"
    answers["get_device_capability"] = (8, 6)
    assert distributed.resolve_device("cuda") == torch.device("cuda", 0)
    with pytest.raises(ValueError, match="no cuda:3"):
        distributed.resolve_device("cuda:3")


@pytest.mark.gpu
def test_a_gpu_passes():
    assert "device               cuda" in python("-m", "imgtoolkit", "doctor", "--seconds=1")
