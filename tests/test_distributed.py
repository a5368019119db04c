"""Two gloo processes on loopback, under torchrun."""

import json
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
import torch
from helpers import SCRIPT_ENV, TESTS, numbered_folder, python, same_weights, tiny_cnn
from programs.move import move
from programs.steer import steer
from source_helpers import write_sources

import imgtoolkit as itk


def torchrun(*arguments, status=0):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    env = SCRIPT_ENV | {"GLOO_SOCKET_IFNAME": "lo"}
    return python(
        "-m", "torch.distributed.run", *launch, *arguments, status=status, env=os.environ | env
    )


def test_metrics_a_dead_rank_and_resume(photos, tmp_path):
    script = TESTS / "programs/train.py"
    torchrun(script, photos, tmp_path / "whole")
    first, second = (torch.load(tmp_path / f"whole-rank{rank}.pt") for rank in range(2))
    assert same_weights(first["model"], second["model"]) and first["scores"] == second["scores"]
    assert len(pd.read_csv(tmp_path / "whole/steps.csv")) == 3 * 5, "17 pictures each, in fours"

    (model := tiny_cnn()).load_state_dict(first["model"])
    data = itk.ImageData.from_folder(photos, size=16, batch_size=4, device="cpu")
    assert len(data.valid.paths) % 2 and first["paths"] == list(data.valid.paths)
    assert itk.Learner(model, data).evaluate() == pytest.approx(first["scores"], abs=1e-3)

    assert "SIGKILL" in torchrun(script, photos, tmp_path / "broken", "kill", 8, status=1)
    torchrun(script, photos, tmp_path / "broken")
    assert same_weights(torch.load(tmp_path / "broken-rank0.pt")["model"], first["model"])


def test_two_nodes_with_separate_caches_train_on_every_kind_of_source(tmp_path):
    write_sources(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def node(rank):
        launch = ["--nnodes", 2, "--node-rank", rank, "--nproc-per-node", 1]
        launch += ["--master-addr", "127.0.0.1", "--master-port", port]
        env = {"GLOO_SOCKET_IFNAME": "lo", "IMGTOOLKIT_CACHE": str(tmp_path / f"cache{rank}")}
        program = [TESTS / "programs/nodes.py", tmp_path, tmp_path / "rank"]
        python("-m", "torch.distributed.run", *launch, *program, env=os.environ | SCRIPT_ENV | env)
        return torch.load(tmp_path / f"rank-{rank}.pt")

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(node, range(2))
    for ours, theirs in zip(first, second, strict=True):
        assert same_weights(ours["model"], theirs["model"])
        assert torch.equal(theirs["last"], first[0]["last"])
    assert all(same_weights(first[0]["model"], first[i]["model"]) for i in (1, 3))
    assert any(tmp_path.glob("cache1/shards/*.bin"))


def test_the_ranks_adapt_one_model_and_reach_one_verdict(tmp_path):
    torchrun(TESTS / "programs/adapt.py", tmp_path)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert same_weights(first["model"], second["model"]) and "is kept" in first["said"]
    assert first["said"] == second["said"] and torch.equal(first["known"], second["known"])


def test_the_ranks_try_the_same_rates_and_stop_together(tmp_path):
    torchrun(TESTS / "programs/find_lr.py", tmp_path)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    suggestion, trials, trials_before_stop = first
    assert first == second and suggestion > 0 and len(trials) > 2 and trials_before_stop == 1


def test_a_run_moves_from_one_process_to_two_and_back_with_the_same_images(tmp_path):
    folder, run = numbered_folder(tmp_path / "photos", 30, 6), tmp_path / "run"
    steps = move(folder, run, (0, 3))
    torchrun(TESTS / "programs/move.py", folder, run, "[2, 1]")
    ranks = (json.loads((tmp_path / f"run-{rank}.json").read_text()) for rank in range(2))
    steps += [first + second for first, second in zip(*ranks, strict=True)]
    assert itk.Run.open(run).learner(tiny_cnn()).data.batch_size == 8
    steps += move(folder, run, None)
    assert list(map(sorted, steps)) == list(map(sorted, move(folder, None, None)))
    (fit,) = itk.Run.open(run).fits
    assert not fit.exact and "processes 2 for 1" in fit.notes[0] and len(fit.notes) == 2


def test_the_command_line(photos, tmp_path):
    options = ["--size=16", "--epochs=1", "--lr=0.01", f"--run-dir={tmp_path}"]
    printed = torchrun("-m", "imgtoolkit", "train", photos, *options, f"--export={tmp_path}/model")
    assert printed.count("train_loss") == 1 and len(pd.read_csv(tmp_path / "history.csv")) == 1
    assert itk.load_classifier(tmp_path / "model").classes == ["blue", "green", "red"]


def test_the_open_step_and_steering_hold_on_two_ranks_and_after_a_kill(tmp_path):
    script = TESTS / "programs/steer.py"
    torchrun(script, tmp_path / "whole")
    assert "SIGKILL" in torchrun(script, tmp_path / "broken", 6, status=1)
    assert itk.Run.open(tmp_path / "broken").fits[0].epochs == 5
    torchrun(script, tmp_path / "broken")
    whole, broken = (
        [torch.load(tmp_path / f"{name}-rank{rank}.pt") for rank in range(2)]
        for name in ("whole", "broken")
    )
    first, alone = whole[0], steer(None)
    for other in (whole[1], *broken):
        assert same_weights(other["model"], first["model"]) and other["scale"] == first["scale"]
        assert same_weights(other["replayed"], first["model"])
        assert torch.equal(other["steps"], first["steps"]) and other["scores"] == first["scores"]
    assert (
        [own["total"] for own in broken] == [own["total"] for own in whole] != [first["total"]] * 2
    )
    for name in ("model", "steps", "scale", "scores"):
        torch.testing.assert_close(first[name], alone[name], rtol=1e-4, atol=1e-5)
