"""Distinct images, and data opened with an eye on its warnings."""

import warnings
import zlib

import numpy as np
import pytest
from PIL import Image

import imgtoolkit as itk


def scene(seed, size=(36, 36)):
    """A smooth image that no other seed repeats."""
    coarse = np.random.default_rng(seed).integers(0, 256, (6, 6, 3), np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def write(root, *names):
    """A different image under each name."""
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        scene(zlib.crc32(name.encode(errors="replace"))).save(root / name)
    return root


def fill(root, *folders):
    """Five images in each folder."""
    return write(root, *(f"{folder}/{i}.jpg" for folder in folders for i in range(5)))


def heard(make, *arguments, **options):
    """The data, and the text of the `DataWarning`s that opening it raised."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        data = make(*arguments, **{"size": 16, "backend": "torch"} | options)
    return data, "\n".join(str(w.message) for w in caught if w.category is itk.DataWarning)


def refusal(make, *arguments, **options):
    """The text of the `ValueError` that opening the data must raise."""
    with pytest.raises(ValueError) as caught:
        heard(make, *arguments, **options)
    return str(caught.value)


def quietly(make, *arguments, **options):
    """The data, which must open without a `DataWarning`."""
    data, said = heard(make, *arguments, **options)
    assert not said
    return data
