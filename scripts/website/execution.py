"""Run the module notebooks for their outputs, each in a process of its own, and keep the results.

A result is kept under the hash of the notebook's code, so an edit to its prose runs nothing.
"""

import hashlib
import json
import multiprocessing
import os
import sys
import time
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from execnb.shell import CaptureShell
from fastcore.nbio import read_nb
from nbdev.test import nb_test_cells

# Imported once, before the processes are forked. DALI does not survive a fork, so it is left out.
PRELOADED = [
    __name__,
    "torch",
    "torch._dynamo",
    "pandas",
    "matplotlib.pyplot",
    "ipywidgets",
    "timm",
]


def _file(notebook: Path, cache: Path) -> Path:
    code = [cell.source for cell in read_nb(notebook).cells if cell.cell_type == "code"]
    return (
        cache / f"{notebook.stem}-{hashlib.sha256(json.dumps(code).encode()).hexdigest()[:16]}.json"
    )


def outputs_of(notebook: Path, cache: Path) -> list[list[dict]] | None:
    """The outputs of each code cell, or None if this code has not been run."""
    file = _file(notebook, cache)
    return json.loads(file.read_text()) if file.exists() else None


def _run(notebook: Path, cache: Path) -> str:
    """Run the cells that nbdev-test runs. Returns what went wrong, if anything did."""
    from ipywidgets import Widget

    started, file = time.monotonic(), _file(notebook, cache)
    os.chdir(notebook.parent)
    shell, outputs = CaptureShell(notebook, mpl_format="png"), {}
    # A page has no kernel, so a view shows what it would leave in a saved notebook.
    formatter = shell.display_formatter
    formatter.ipython_display_formatter.enabled = False
    formatter.formatters["text/html"].for_type(
        Widget, lambda w: getattr(w, "saved_html", "") or None
    )
    for cell in nb_test_cells(notebook, skip_flags=["slow"]):
        outputs[cell.idx_] = shell.run(cell.source, timeout=600)
        if shell.exc:
            return f"{notebook}, cell {cell.idx_ + 1}: {shell.exc!r}"
    cells = [cell for cell in read_nb(notebook).cells if cell.cell_type == "code"]
    partial = file.with_suffix(".part")
    partial.write_text(json.dumps([outputs.get(cell.idx_, []) for cell in cells]))
    partial.replace(file)
    print(
        f"Ran {notebook.name} in {time.monotonic() - started:.0f} s",
        file=sys.__stdout__,
        flush=True,
    )
    return ""


def run_changed(notebooks: Iterable[Path], cache: Path, workers: int) -> list[str]:
    """Run those that have no outputs in `cache`, and return the failures."""
    cache.mkdir(parents=True, exist_ok=True)
    changed = [notebook for notebook in notebooks if not _file(notebook, cache).exists()]
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    with ProcessPoolExecutor(workers, context, max_tasks_per_child=1) as pool:
        return list(filter(None, pool.map(_run, changed, [cache] * len(changed))))
