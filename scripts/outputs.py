"""Run the tour, the gallery and the how-tos, and save them with small outputs that show anywhere.

With names as its arguments, such as `gallery fine_tuning`, it runs only those. A notebook that
shows a widget runs in real JupyterLab, which needs Chromium, and keeps a screenshot in its place.
"""

import base64
import io
import re
import shutil
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from PIL import Image

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests"))
from lab import SHOWN_NOTEBOOKS, lab_in_chromium  # noqa: E402

WIDGET_CALL = re.compile(
    r"^(\w+ = )?itk\.(workbench|review|mistakes|training_view|lr_finder|schedule_plotter"
    r"|network_explorer|run_browser)\(",
    re.M,
)
WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"


def run_in_kernel(path: Path, folder: Path):
    """The notebook with its outputs, and no screenshots."""
    notebook = nbformat.read(path, 4)
    NotebookClient(notebook, timeout=None, resources={"metadata": {"path": folder}}).execute()
    return notebook, []


def run_in_lab(path: Path, folder: Path):
    """The notebook with its outputs, and a screenshot of each of its widgets."""
    copy = shutil.copy(path, folder)
    with lab_in_chromium(folder) as lab:
        lab.open(path.name)
        lab.command("notebook:run-all-cells")
        lab.run()  # fails if a cell did
        lab.page.wait_for_timeout(5000)  # widgets draw after their cell has ended
        panels = lab.page.locator(".jp-OutputArea-output > .itk-panel")
        screenshots = [panel.screenshot() for panel in panels.all()]
        lab.command("docmanager:save")
    return nbformat.read(copy, 4), screenshots


def small_png(encoded: str | bytes) -> str:
    """A base64 PNG again, with a palette, which takes about a third of the space."""
    image, file = Image.open(io.BytesIO(base64.b64decode(encoded))).convert("RGB"), io.BytesIO()
    is_grey = image.tobytes() == image.convert("L").convert("RGB").tobytes()
    image = image.quantize(32) if is_grey else image.quantize(128, Image.Quantize.FASTOCTREE)
    image.save(file, "PNG", optimize=True)
    return base64.b64encode(file.getvalue()).decode()


def still_html(html: str) -> str:
    """A diagram holds a version to hover over and a plain image. Only the image shows anywhere."""
    html = re.sub(r"<style.*?</style>", "", html, flags=re.S)
    html = re.sub(r'<div class="itk-inline".*?(?=<img class="itk-image")', "", html, flags=re.S)
    return re.sub(r'(?<=data:image/png;base64,)[^"]+', lambda png: small_png(png[0]), html)


def quiet_text(text: str) -> str:
    """`text` without progress bars, and without the places of warnings and temporary files."""
    text = re.sub(rf"{re.escape(tempfile.gettempdir())}/tmp\w+/", "", text)
    text = re.sub(r"^.*\d+%\|.*\n?", "", text.replace("\r\n", "\n"), flags=re.M)
    return re.sub(r"^\S+\.py:\d+: (\w*Warning: .*\n)(  \S.*\n)?", r"\1", text, flags=re.M)


def kept(outputs, screenshots):
    """What a reader needs of one cell's outputs."""
    for output in outputs:
        data = output.get("data", {})
        html = data.get("text/html")
        if output.output_type == "stream":
            output.text = quiet_text(output.text)
            if not output.text.strip():
                continue
        elif WIDGET_VIEW in data:
            if "%|" in data["text/plain"] or not screenshots:  # another library's progress bar
                continue
            del data[WIDGET_VIEW]
            data["image/png"] = base64.b64encode(screenshots.pop(0))
        elif html is not None:
            if html in ("", "<span></span>") or re.match('<progress|<div class="itk-saved', html):
                continue
            data["text/html"] = still_html(html)
        if "image/png" in data:
            data["image/png"] = small_png(data["image/png"])
        yield output


def refresh(path: Path) -> None:
    """Replace the outputs in the notebook at `path`, and nothing else."""
    notebook = nbformat.read(path, 4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    run = run_in_lab if any(WIDGET_CALL.search(cell.source) for cell in code) else run_in_kernel
    with tempfile.TemporaryDirectory() as folder:
        done, screenshots = run(path, Path(folder))
    for cell, ran in zip(notebook.cells, done.cells, strict=True):
        if cell.cell_type == "code":
            cell.execution_count = ran.execution_count
            cell.outputs = list(kept(ran.outputs, screenshots))
    nbformat.write(notebook, path)
    print(f"{path.relative_to(ROOT)}: {path.stat().st_size / 1000:.0f} kB", flush=True)


if __name__ == "__main__":
    known = {path.stem: path for path in SHOWN_NOTEBOOKS}
    names = [Path(name).stem for name in sys.argv[1:]] or list(known)
    if unknown := [name for name in names if name not in known]:
        sys.exit(f"No notebook is called {unknown[0]!r}. Choose from: {', '.join(known)}")
    for name in names:
        refresh(known[name])
