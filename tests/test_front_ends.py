"""The workbench's main path in other front ends than JupyterLab, where they are installed.

Voilà and Notebook 7 need only their packages. The classic notebook is for ipywidgets 7.
"""

import os
import secrets
import socket
import subprocess
import sys
from importlib.util import find_spec

import ipywidgets
import nbformat
import pytest
from lab import until
from playwright.sync_api import expect

pytestmark = pytest.mark.browser
CELL = """
import torch, imgtoolkit as itk
from torch import nn
{drop}
torch.manual_seed(0)
model = nn.Sequential(nn.Conv2d(3, 8, 5, 3), nn.ReLU(), nn.Flatten(), nn.Linear(512, 10))
itk.workbench(itk.Learner(model, itk.sample_data(), optimizer="adamw"), epochs=2)
"""
# As Colab does.
DROP_WHAT_THREADS_SEND = """
import threading, ipywidgets
send = ipywidgets.Widget._send
is_ours = lambda: threading.current_thread().name.startswith("imgtoolkit")
ipywidgets.Widget._send = lambda *given, **named: is_ours() or send(*given, **named)
"""
SERVER = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--port={port}"]
QUIET = [
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.news_url=None",
]
FRONT_ENDS = {
    "notebook": ([*SERVER, *QUIET], "/notebooks/bench.ipynb"),
    "nbclassic": (SERVER, "/notebooks/bench.ipynb"),
    "voila": (["bench.ipynb", "--no-browser", "--Voila.ip=127.0.0.1", "--port={port}"], "/"),
}


@pytest.mark.parametrize("name", FRONT_ENDS)
def test_sweep_train_go_back_and_look(name, tmp_path, request):
    if not find_spec(name) or (name == "nbclassic") != ipywidgets.__version__.startswith("7."):
        pytest.skip(f"needs {name}, with ipywidgets {7 if name == 'nbclassic' else 8}")
    cell = nbformat.v4.new_code_cell(CELL.format(drop=DROP_WHAT_THREADS_SEND))
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
    nbformat.write(
        nbformat.v4.new_notebook(cells=[cell], metadata=kernel), tmp_path / "bench.ipynb"
    )
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port, token = probe.getsockname()[1], secrets.token_hex()
    (options, path), home = FRONT_ENDS[name], {"JUPYTER_TOKEN": token}
    home |= {f"JUPYTER_{kind}_DIR": str(tmp_path / kind) for kind in ("CONFIG", "DATA", "RUNTIME")}
    command = [sys.executable, "-m", name, *(option.format(port=port) for option in options)]
    page = request.getfixturevalue("chromium").new_page(viewport={"width": 1100, "height": 1400})
    page.route(lambda address: not address.startswith("http://127.0.0.1:"), lambda to: to.abort())
    page.set_default_timeout(120_000)
    expect.set_options(timeout=120_000)

    def is_listening():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    def press(role, label):
        page.locator(".itk-panel").get_by_role(role, name=label, exact=True).click()

    def see(text):
        expect(page.get_by_text(text).locator("visible=true").first).to_be_visible()

    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | home) as server:
        try:
            until(is_listening)
            page.goto(f"http://127.0.0.1:{port}{path}?token={token}")
            if name != "voila":
                page.wait_for_selector('.kernel_idle_icon, [data-status="idle"]', state="attached")
                page.locator(".CodeMirror, .cm-content").first.click()
                page.keyboard.press("Control+Enter")
            press("tab", "Find LR")
            page.get_by_label("Check with trial fits").uncheck()
            press("button", "Run sweep")
            see("Suggested learning rate")
            press("tab", "Train")
            press("button", "Train")
            see("Fit 1 · finished")
            page.get_by_label("Go to").select_option("epoch 1")
            see("Fit 1 · stopped")
            press("button", "Redo")
            see("Fit 1 · finished")
            page.locator('svg[aria-label="Loss"]:visible').hover()
            see("fit 1, training")
            page.screenshot(path=tmp_path / "train.png")
            press("tab", "Mistakes")
            see("The model after 2 epochs, on 800")
        finally:
            page.screenshot(path=tmp_path / "end.png")
            page.close()
            server.terminate()
