"""The package's shape: floors, lazy names, docstrings, and the wheel."""

import ast
import copy
import doctest
import inspect
import json
import os
import pkgutil
import re
import shutil
import subprocess
import sys
import time
import urllib.request
from functools import cached_property
from importlib.util import resolve_name

import networkx as nx
import pytest
import torch
from helpers import TESTS, python, tiny_cnn
from lab import OFFLINE
from torch import nn

import imgtoolkit as itk

ROOT = TESTS.parent
FLOORS = [
    {"core"},
    {"viz"},
    {"data", "graph", "models", "optim"},
    {"engine", "diagram"},
    {"runs", "analysis", "deploy", "interop"},
    {"train"},
    {"experiments"},
    {"widgets", "doctor"},
    {"cli"},
    {"__init__", "__main__", "_modidx"},
]
# Made by the toolkit, not by its users, so their constructors need no manual.
RESULT_TYPES = {
    "Audit",
    "Classifier",
    "Comparison",
    "Diagnosis",
    "Diagram",
    "Diff",
    "Embedding",
    "Evaluation",
    "FitRecord",
    "History",
    "ImageGrid",
    "ImageLoader",
    "Mistakes",
    "Position",
    "Predictions",
    "Recipe",
    "Run",
    "RunRecord",
    "RunTable",
    "Saliency",
    "Step",
    "Sweep",
}
FORWARDS_TO_ANOTHER_LIBRARY = {"ColorMap", "OneCyclePolicy", "pretrained_model"}
# `Network.draw` is the one import upward, made when it is called.
DEFERRED = ("graph.network", "diagram.diagram")


def imports():
    """Which module imports which, inside functions and for type checkers too."""
    package, graph = ROOT / "imgtoolkit", nx.DiGraph()
    for file in package.rglob("*.py"):
        parts = file.relative_to(ROOT).with_suffix("").parts
        for node in ast.walk(ast.parse(file.read_text())):
            targets = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            if isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), ".".join(parts[:-1]))
                targets = [module, *(f"{module}.{alias.name}" for alias in node.names)]
            for target in targets:
                if (ROOT / f"{target.replace('.', '/')}.py").exists():
                    graph.add_edge(".".join(parts[1:]), target.removeprefix("imgtoolkit."))
    graph.remove_edge(*DEFERRED)
    return graph


def test_the_benchmarks_import_only_names_that_exist():
    files = [*ROOT.glob("benchmarks/*.py"), *ROOT.glob("scripts/**/*.py")]
    names = {
        f"{node.module}.{alias.name}"
        for file in files
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.ImportFrom) and str(node.module).startswith("imgtoolkit")
        for alias in node.names
    }
    assert len([pkgutil.resolve_name(name) for name in names]) > 10


def test_imports_run_downwards():
    floor = {part: level for level, parts in enumerate(FLOORS) for part in parts}
    for module, target in imports().edges:
        own, other = module.split(".")[0], target.split(".")[0]
        assert own == other or floor[other] < floor[own], f"{module} imports {target}"


def test_no_files_import_each_other_in_a_circle():
    assert list(nx.simple_cycles(imports())) == []


def public_calls():
    for name in itk.__all__:
        thing = getattr(itk, name)
        if callable(thing) and not (isinstance(thing, type) and issubclass(thing, BaseException)):
            yield name, thing
    for owner in (itk.ImageData, itk.Learner):
        for name, method in inspect.getmembers(owner, inspect.isroutine):
            if not name.startswith("_") and not isinstance(method, cached_property):
                yield f"{owner.__name__}.{name}", method


@pytest.mark.parametrize(("name", "call"), dict(public_calls()).items())
def test_shift_tab_shows_and_explains_every_option(name, call):
    if name in RESULT_TYPES:
        # A dataclass without a docstring is given its signature as one.
        assert call.__doc__ and not call.__doc__.startswith(f"{name}("), f"{name} is not explained"
        return
    text = inspect.getdoc(call)
    for argument, parameter in inspect.signature(call).parameters.items():
        hidden = parameter.kind is parameter.VAR_KEYWORD
        assert not hidden or name in FORWARDS_TO_ANOTHER_LIBRARY, f"{name} hides **{argument}"
        explained = re.search(rf"^ *(\S+, )*\**{argument}(, \S+)*:", text, re.M)
        assert argument == "self" or explained, f"{name} does not explain {argument}"
    assert ">>> " in text, f"{name} has no example"


def test_importing_loads_nothing_heavy():
    loaded = python("-c", "import imgtoolkit, sys; print(*sys.modules)").split()
    assert not {"torch", "numpy", "pandas"} & set(loaded)
    with pytest.raises(AttributeError, match="Lerner"):
        _ = itk.Lerner


def test_a_wheel_works_outside_the_checkout(tmp_path, monkeypatch):
    unneeded = shutil.ignore_patterns(".*", "*.egg-info", "build", "docs", "tests", "nbs")
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=unneeded)
    python("-m", "build", "--no-isolation", "--outdir", tmp_path, source)
    site = tmp_path / "site"
    python(
        "-m", "pip", "install", "--no-deps", "--no-index", "--target", site, *tmp_path.glob("*.whl")
    )
    for asset in (ROOT / "imgtoolkit/assets").rglob("*"):
        assert (site / asset.relative_to(ROOT)).exists()
    monkeypatch.setenv("PYTHONPATH", str(site))
    monkeypatch.setenv("IMGTOOLKIT_CACHE", str(tmp_path / "cache"))
    script = "import imgtoolkit as itk; print(itk.__file__, len(itk.sample_data().frame))"
    assert python("-c", script, cwd=tmp_path).split() == [
        str(site / "imgtoolkit/__init__.py"),
        "4000",
    ]

    # Asked for its version, JupyterLab answers and exits.
    tour, lab = tmp_path / "imgtoolkit-tour.ipynb", [site / "bin/imgtoolkit", "lab", "--version"]
    assert re.match(r"\d+\.\d+", python(*lab, cwd=tmp_path))
    assert "A tour of imgtoolkit" in json.loads(tour.read_text())["cells"][0]["source"][0]
    tour.write_text("my edits")
    assert "your copy" in python(*lab, cwd=tmp_path) and tour.read_text() == "my edits"


def test_the_docstrings_examples_run(photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = itk.ImageData.from_folder(shutil.copytree(photos, "photos"), size=16, device="cpu")
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    for name, call in public_calls():
        learn = itk.Learner(model := tiny_cnn(), data, progress=False)
        known = {"itk": itk, "torch": torch, "nn": nn, "copy": copy}
        known |= {"data": data, "model": model, "learn": learn}
        test = doctest.DocTestParser().get_doctest(inspect.getdoc(call) or "", known, name, "", 0)
        for example in test.examples:  # progress is printed, and differs from run to run
            example.want = example.want or "..."
        runner.run(test)
    assert runner.tries > 100 and not runner.failures


def test_lab_starts_on_loopback_with_a_token_also_for_root(tmp_path):
    home = {f"JUPYTER_{kind}_DIR": str(tmp_path / kind) for kind in ("CONFIG", "DATA", "RUNTIME")}
    command = [sys.executable, "-m", "imgtoolkit", "lab", "--port=0"]
    command += [option for option in OFFLINE if option != "--allow-root"]
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | home) as server:
        try:
            deadline = time.monotonic() + 120
            while not (found := list(tmp_path.glob("RUNTIME/jpserver-*-open.html"))):
                assert server.poll() is None and time.monotonic() < deadline
                time.sleep(0.2)
            (file,) = found[0].parent.glob("jpserver-*.json")
            about = json.loads(file.read_text())
            status = f"http://127.0.0.1:{about['port']}/api/status"
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            assert about["hostname"] == "127.0.0.1" and about["token"]
            assert direct.open(f"{status}?token={about['token']}", timeout=60).status == 200
            with pytest.raises(urllib.error.HTTPError, match="403"):
                direct.open(status, timeout=60)
        finally:
            server.kill()
