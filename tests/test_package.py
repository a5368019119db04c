"""The package's shape: floors, lazy names, the manual's reference, and the wheel."""

import ast
import inspect
import json
import re
import shutil
from importlib.util import resolve_name

import pytest
from helpers import TESTS, python

import imgtoolkit as itk

ROOT = TESTS.parent
FLOORS = [
    {"core", "viz"},
    {"data", "models", "graph", "schedules"},
    {"train", "interop"},
    {"widgets", "cli"},
    {"__init__", "__main__", "_modidx"},
]


def test_imports_run_downwards():
    floor = {part: level for level, parts in enumerate(FLOORS) for part in parts} | {"core": -1}
    for file in (ROOT / "imgtoolkit").rglob("*.py"):
        parts = file.relative_to(ROOT).with_suffix("").parts
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom):
                target = resolve_name("." * node.level + (node.module or ""), ".".join(parts[:-1]))
                if target.startswith("imgtoolkit.") and (part := target.split(".")[1]) != parts[1]:
                    assert floor[part] < floor[parts[1]], f"{file} imports {target}"


def test_importing_loads_nothing_heavy():
    loaded = python("-c", "import imgtoolkit, sys; print(*sys.modules)").split()
    assert not {"torch", "numpy", "pandas"} & set(loaded)
    with pytest.raises(AttributeError, match="Lerner"):
        _ = itk.Lerner


def test_the_reference_lists_every_public_name_and_argument():
    reference = (ROOT / "docs/api.md").read_text()
    for name in itk.__all__:
        assert re.search(rf"`{name}\b", reference), name
    for owner in (itk.Learner, itk.PipelineOptions, itk.ImageData, itk.draw, itk.compare):
        manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
        for argument in set(inspect.signature(owner).parameters) - {"listing", "overrides"}:
            assert re.search(rf"[`(, ]{argument}[`=,)]", manual), (owner, argument)


def test_the_manuals_links_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page} links to {target}"


def test_a_wheel_works_outside_the_checkout(tmp_path, monkeypatch):
    unneeded = shutil.ignore_patterns(".*", "*.egg-info", "build", "docs", "tests", "nbs")
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=unneeded)
    python("-m", "build", "--no-isolation", "--outdir", tmp_path, source)
    site = tmp_path / "site"
    python(
        "-m", "pip", "install", "--no-deps", "--no-index", "--target", site, *tmp_path.glob("*.whl")
    )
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
