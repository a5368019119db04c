"""A real JupyterLab on loopback, seen through a browser and through its kernel."""

import ast
import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import nbformat
from jupyter_client import BlockingKernelClient

NBS = Path(__file__).resolve().parents[1] / "nbs"
# Those that are committed with their outputs.
SHOWN_NOTEBOOKS = [NBS / "index.ipynb", NBS / "gallery.ipynb", *sorted(NBS.glob("howto/*.ipynb"))]
OFFLINE = [
    "--no-browser",
    "--allow-root",
    "--ip=127.0.0.1",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.news_url=None",
    "--LabApp.extension_manager=readonly",
    "--LabApp.expose_app_in_browser=True",
]
SESSION = "jupyterapp.shell.currentWidget.sessionContext"
SETTINGS = {
    "notebook-extension/tracker": {"windowingMode": "none"},
    # A save that meets the automatic one, after two minutes, can wait for ever.
    "docmanager-extension/plugin": {"autosave": False},
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
}


def until(condition, seconds=120):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.1)
    return value


class Lab:
    """`page` shows the notebook; `value` asks its kernel."""

    def __init__(self, page, url, folder):
        self.page, self.url, self.folder, self.client = page, url, folder, None
        self._kernel, self.script_errors = None, []
        page.on("pageerror", lambda error: self.script_errors.append(error.stack))
        self.outside_requests = []
        page.route(lambda address: not address.startswith("http://127.0.0.1:"), self._refuse)
        page.set_default_timeout(120_000)

    def _refuse(self, route):
        self.outside_requests.append(route.request.url)
        route.abort()

    def write(self, name, *cells):
        kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
        cells = [nbformat.v4.new_code_cell(source) for source in cells]
        nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), self.folder / name)

    def run(self, *cells, wait=True):
        """Run cells by number, or by their source in place of the last."""
        script = """async ([cell, wait]) => {
            const notebook = jupyterapp.shell.currentWidget.content;
            const isSource = typeof cell === "string";
            notebook.deselectAll();
            notebook.activeCellIndex = isSource ? notebook.widgets.length - 1 : cell;
            if (isSource) notebook.activeCell.model.sharedModel.setSource(cell);
            const running = jupyterapp.commands.execute("notebook:run-cell");
            if (wait) await running;
        }"""
        for cell in cells:
            self.page.evaluate(script, [cell, wait])
        errors = self.page.locator('[data-mime-type="application/vnd.jupyter.error"]')
        assert errors.all_inner_texts() == []

    def kernel(self, action):
        """`restart`, `interrupt` or `shutdown`."""
        calls = {"restart": "restartKernel()", "interrupt": "session.kernel.interrupt()"}
        call = calls.get(action, "shutdown()")
        self.page.evaluate(f"async () => {{ await {SESSION}.{call} }}")

    def open(self, name):
        self.page.goto(self.url.replace("/?", f"/doc/tree/{name}?"))
        self.page.wait_for_selector(".jp-Notebook .jp-Cell")
        self.page.evaluate(f"{SESSION}.ready")
        self.page.evaluate("jupyterapp.shell.collapseLeft()")
        self.page.wait_for_selector('.jp-Notebook-ExecutionIndicator[data-status="idle"]')

    def tab(self, name):
        self.page.get_by_role("tab", name=name, exact=True).click()

    def button(self, name):
        return self.page.locator(".itk-panel").get_by_role("button", name=name, exact=True)

    def press(self, name):
        self.button(name).click()

    def field(self, label):
        return self.page.get_by_label(label, exact=True).locator("visible=true")

    def type(self, label, text):
        self.field(label).fill(text)
        self.field(label).press("Enter")

    def command(self, name, **arguments):
        script = "async ([name, args]) => { await jupyterapp.commands.execute(name, args) }"
        self.page.evaluate(script, [name, arguments])

    def value(self, expression):
        kernel = self.page.evaluate(f"{SESSION}.session.kernel.id")
        if kernel != self._kernel:
            if self.client:
                self.client.stop_channels()
            self.client, self._kernel = BlockingKernelClient(), kernel
            file = self.folder / f".jupyter/runtime/kernel-{kernel}.json"
            self.client.load_connection_file(str(file))
            self.client.start_channels(iopub=False, stdin=False, hb=False)
        request = {"silent": True, "user_expressions": {"it": expression}, "timeout": 120}
        # A request that waited behind an interrupted cell is aborted, and has no answer.
        result = until(
            lambda: self.client.execute("", reply=True, **request)["content"].get(
                "user_expressions"
            )
        )["it"]
        assert result["status"] == "ok", result
        return ast.literal_eval(result["data"]["text/plain"])


@contextmanager
def running_lab(browser, folder, **page_options):
    """`imgtoolkit lab`, started in `folder`, with settings of its own."""
    home, token = folder / ".jupyter", secrets.token_hex()
    for plugin, settings in SETTINGS.items():
        file = home / f"config/lab/user-settings/@jupyterlab/{plugin}.jupyterlab-settings"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(settings))
    env = {
        f"JUPYTER_{kind.upper()}_DIR": str(home / kind) for kind in ("config", "data", "runtime")
    }
    env |= {
        "JUPYTER_TOKEN": token,
        "IPYTHONDIR": str(home / "ipython"),
        "OMP_WAIT_POLICY": "PASSIVE",
    }
    command = [sys.executable, "-m", "imgtoolkit", "lab", *OFFLINE]
    server = subprocess.Popen(command, cwd=folder, env=os.environ | env)
    page = lab = None
    try:
        info = home / "runtime" / f"jpserver-{server.pid}.json"
        port = json.loads(until(lambda: info.exists() and info.read_text()))["port"]
        page = browser.new_page(**{"viewport": {"width": 1060, "height": 1400}} | page_options)
        lab = Lab(page, f"http://127.0.0.1:{port}/?token={token}", folder)
        yield lab
    finally:
        if lab and lab.client:
            lab.client.stop_channels()
        if page:
            page.close()
        server.terminate()
        server.wait(60)


@contextmanager
def lab_in_chromium(folder, **page_options):
    """`running_lab` for a script, in $CHROMIUM or the one on PATH."""
    from playwright.sync_api import sync_playwright

    if not (executable := shutil.which(os.environ.get("CHROMIUM", "chromium"))):
        sys.exit("This needs Chromium on PATH, or its path in $CHROMIUM.")
    quiet = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=quiet)
        with running_lab(browser, folder, **page_options) as lab:
            yield lab
