"""Flipping is left out where it would turn one class into another."""

import numpy as np
import pytest
import torch
from data_helpers import fill, quietly
from helpers import tiny_cnn
from PIL import Image, ImageDraw

import imgtoolkit as itk

ARROW = np.array([(-16, 0), (0, -14), (0, -4), (16, -4), (16, 4), (0, 4), (0, 14)])


def arrows(root, degrees):
    rng = np.random.default_rng(0)
    for name, turn in zip("abc", np.radians(degrees), strict=True):
        (root / name).mkdir()
        for i in range(30):
            sign = Image.fromarray(rng.integers(0, 120, (6, 6, 3), np.uint8)).resize((48, 48))
            axes = [[np.cos(turn), np.sin(turn)], [-np.sin(turn), np.cos(turn)]]
            corners = ARROW @ axes * rng.uniform(0.7, 1.1) + rng.integers(19, 30, 2)
            ImageDraw.Draw(sign).polygon(corners.flatten().tolist(), fill="white")
            sign.save(root / name / f"{i}.png")
    return root


def test_classes_that_mirror_each_other_are_not_flipped_anywhere(tmp_path):
    data = quietly(itk.ImageData.from_folder, arrows(tmp_path, [0, 90, 180]))
    assert data.mirror_classes == [("a", "c")] and "Pass flip=True" in data.notes[0]
    plain, forced = (quietly(itk.ImageData.from_folder, tmp_path, flip=f) for f in (False, True))
    first = [next(iter(own.train))[0] for own in (data, plain, forced)]
    assert torch.equal(first[0], first[1]) and not torch.equal(first[0], first[2])
    assert itk.ImageData.from_origin(data.origin).options.flip is False
    assert itk.fast_recipe(tmp_path, epochs=1).learn.data.options.flip is False
    with pytest.raises(ValueError, match="a then looks like c"):
        itk.Learner(tiny_cnn(), data).predict(tta=True)


def test_a_class_that_faces_one_way_is_flipped_if_none_faces_the_other(tmp_path):
    data = quietly(itk.ImageData.from_folder, arrows(tmp_path, [0, 90, 270]))
    assert data.options.flip is True and itk.sample_data().options.flip is True
    assert itk.fast_recipe(tmp_path, epochs=1).learn.data.options.flip == "alternate"


def test_names_speak_where_there_are_too_few_images(tmp_path):
    data = quietly(itk.ImageData.from_folder, fill(tmp_path, "LeftEye", "RightEye", "nose"))
    assert data.options.flip is False
