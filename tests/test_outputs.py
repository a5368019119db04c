"""The outputs that the tour, the gallery and the how-tos are committed with."""

import json
import re

import pytest
from lab import NBS, SHOWN_NOTEBOOKS

MOST_KB = {"gallery": 700}
MACHINE_PATH = r"(?<![\w.</])/(tmp|home|root|Users|usr|var|opt|work|mnt)/|site-packages|\b[A-Z]:\\"
NOISE = r"<progress|\d%\||\x1b\[|<script|itk-saved"


def code_cells(path):
    cells = json.loads(path.read_text())["cells"]
    return [cell for cell in cells if cell["cell_type"] == "code"]


@pytest.mark.parametrize("path", SHOWN_NOTEBOOKS, ids=lambda path: path.stem)
def test_outputs_are_whole_small_and_show_anywhere(path):
    cells, remedy = code_cells(path), f"run `make outputs NAMES={path.stem}`"
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1)), remedy
    assert path.stat().st_size < 1000 * MOST_KB.get(path.stem, 300)

    outputs = [output for cell in cells for output in cell["outputs"]]
    assert "error" not in {output["output_type"] for output in outputs}
    shown = [output.get("data") or {"text/plain": output["text"]} for output in outputs]
    assert {kind for data in shown for kind in data} <= {"text/plain", "text/html", "image/png"}

    text = "\n".join("".join(data[kind]) for data in shown for kind in data.keys() - {"image/png"})
    assert "<img " in text or any("image/png" in data for data in shown), "it shows no picture"
    text = re.sub(r'base64,[^"]+', "", text)
    assert not re.search(MACHINE_PATH, text) and not re.search(NOISE, text)


def test_the_packaged_tour_has_no_outputs():
    cells = code_cells(NBS.parent / "imgtoolkit/assets/tour.ipynb")
    assert cells and not any(cell["outputs"] for cell in cells)
