import os
import shutil
import signal
from contextlib import suppress

import pytest
import torch
from helpers import noisy_folder

from imgtoolkit.core.rng import seed_everything

with suppress(ImportError):  # test_gpu.py runs on a machine that has only pytest
    from hypothesis import settings

    quick = {"deadline": None, "derandomize": True, "max_examples": 40, "database": None}
    settings.register_profile("quick", **quick)
    settings.load_profile("quick")
# A shell starts a background job with Ctrl-C ignored, and several tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    """Start the longest files first, so that no worker is left to run one alone at the end."""
    longest = ("test_jupyter.py", "test_manual.py", "test_resume.py", "test_distributed.py")
    items.sort(key=lambda item: item.path.name not in longest)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def seeded():
    """No test depends on those before it, or on luck with its weights."""
    seed_everything(0)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep tests, and the processes that they start, out of the user's cache folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("IMGTOOLKIT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """42 pictures in three classes, which split into 33 and 9. Tests leave them as they are."""
    return noisy_folder(tmp_path_factory.mktemp("photos"))


@pytest.fixture(scope="module")
def chromium():
    """Headless Chromium under Playwright: $CHROMIUM, or the one on PATH."""
    from playwright.sync_api import sync_playwright

    names = (os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome")
    executable = next(filter(None, map(shutil.which, names)), None)
    if executable is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            "needs Chromium on PATH or $CHROMIUM"
        )
    quiet = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=quiet)
        yield browser
        browser.close()
