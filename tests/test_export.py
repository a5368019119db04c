"""Exported classifiers, the command line, and other trainers on our loaders."""

import io
import shutil

import lightning
import pandas as pd
import pytest
import timm
import torch
import torch.nn.functional as F
from helpers import RAW, numbered_folder, numbers_in, tiny_cnn
from torch import nn

import imgtoolkit as itk
from imgtoolkit.cli import main

MODELS = {
    "xresnet": lambda: itk.XResNet(1, [1, 1], c_out=3, act_cls=itk.Mish),
    "timm": lambda: timm.create_model("test_resnet", num_classes=3),
    "own": tiny_cnn,
}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("xresnet", {}),
        ("timm", {"cache": False, "size": (20, 24), "interpolation": "cubic", **RAW}),
        ("own", {"backend": "torch", "pad_crop": 2}),
    ],
)
def test_predictions_are_validations(photos, tmp_path, kind, options):
    data = itk.ImageData.from_folder(photos, **{"size": 16, "batch_size": 11} | options)
    learn = itk.Learner(MODELS[kind](), data, precision="fp32", progress=False)
    learn.fit(1, 0.01)
    file = learn.export(tmp_path / "model.safetensors")
    if kind == "own":
        with pytest.raises(ValueError, match="model="):
            itk.load_classifier(file)
        with pytest.raises(ValueError, match="does not fit"):
            itk.load_classifier(file, tiny_cnn(4))
    classifier = itk.load_classifier(file, tiny_cnn(seed=1) if kind == "own" else None)
    table = classifier.predict(data.frame.query("split == 'valid'")["path"])
    expected = torch.cat([learn.model(x) for x, _ in data.valid]).softmax(1).max(1)
    assert table["label"].tolist() == [data.classes[i] for i in expected.indices]
    assert table["probability"].tolist() == pytest.approx(expected.values.tolist(), abs=1e-5)
    assert len(classifier.predict(photos)) == 42


def test_an_edited_model_is_not_rebuilt_as_the_original_and_foreign_files_stay(photos, tmp_path):
    (model := MODELS["xresnet"]()).stem[0].act = nn.Tanh()
    learn = itk.Learner(model, itk.ImageData.from_folder(photos, size=16))
    with pytest.raises(ValueError, match="edited"):
        itk.load_classifier(learn.export(tmp_path / "model"))
    (foreign := tmp_path / "thesis").write_text("mine")
    with pytest.raises(FileExistsError):
        learn.export(foreign)
    with pytest.raises(ValueError, match="thesis is damaged, or was not written by"):
        itk.load_classifier(foreign)
    assert foreign.read_text() == "mine"


@pytest.mark.parametrize("recipe", [["--lr=0.01"], ["--recipe=fast"]])
def test_train_predict_and_draw_commands(photos, tmp_path, capsys, recipe):
    folder, model = shutil.copytree(photos, tmp_path / "data"), str(tmp_path / "model")
    (folder / "red").rename(folder / "=red")
    command = [
        "train",
        str(folder),
        *recipe,
        "--size=32",
        "--epochs=2",
        f"--run-dir={tmp_path}/run",
    ]
    assert main([*command, "--export", model]) == 0
    assert len(pd.read_csv(tmp_path / "run/history.csv")) == 2 and "100%" in capsys.readouterr().err
    assert main(command) == 1 and "Pass --resume" in capsys.readouterr().err
    assert main([*command, "--resume"]) == 0 and "train_loss" not in capsys.readouterr().out

    assert main(["predict", model, str(folder)]) == 0
    printed, expected = capsys.readouterr().out, itk.load_classifier(model).predict(folder)
    table = pd.read_csv(io.StringIO(printed))
    assert table["label"].tolist() == expected["label"].replace("=red", "'=red").tolist()
    assert main(["draw", model, "-o", str(tmp_path / "model.png")]) == 0
    assert (tmp_path / "model.png").read_bytes().startswith(b"\x89PNG")
    assert (
        main(["train", str(tmp_path / "absent")]) == 1 and "not a folder" in capsys.readouterr().err
    )


def test_the_command_line_resumes_at_the_saved_rate(photos, tmp_path, capsys):
    command = ["train", str(photos), "--size=16", "--epochs=1", f"--run-dir={tmp_path}"]
    assert main([*command, "--resume", "--lr=0.00123"]) == 0
    assert main([*command, "--resume"]) == 0 and "Looking for" not in capsys.readouterr().out
    assert main([*command, "--resume", "--lr=0.5"]) == 1 and "0.00123" in capsys.readouterr().err


def test_lightning_takes_the_loaders_as_they_are(tmp_path):
    data = itk.ImageData.from_folder(numbered_folder(tmp_path, 11, 5), size=8, batch_size=4, **RAW)
    trained, validated = [], []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = tiny_cnn()

        def training_step(self, batch):
            trained.extend(numbers_in(batch[0]))
            return F.cross_entropy(self.model(batch[0]), batch[1])

        def validation_step(self, batch):
            validated.extend(numbers_in(batch[0]))

        def configure_optimizers(self):
            return itk.Ranger(self.parameters())

    quiet = {"logger": False, "enable_checkpointing": False, "num_sanity_val_steps": 0}
    lightning.Trainer(max_epochs=2, devices=1, **quiet).fit(Module(), data.train, data.valid)
    assert sorted(trained[:11]) == sorted(trained[11:]) == list(range(11))
    assert trained[:11] != trained[11:] and validated == [12, 15, 13, 11, 14] * 2
