"""Export the notebooks to the package; with --check, only say whether it is up to date.

The export is made from nothing in a scratch folder, because nbdev leaves orphaned modules behind.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TOUR = Path("imgtoolkit/assets/tour.ipynb")


def generated(root: Path) -> dict[Path, bytes]:
    """The content of each generated file under `root`."""
    paths = [*root.glob("imgtoolkit/**/*.py"), *root.glob(str(TOUR))]
    return {path.relative_to(root): path.read_bytes() for path in paths}


def fresh_export() -> dict[Path, bytes]:
    """What the notebooks give now. The packaged tour has no outputs."""
    with tempfile.TemporaryDirectory() as folder:
        scratch, tools = Path(folder), Path(sys.executable).parent
        shutil.copytree(ROOT / "nbs", scratch / "nbs")
        shutil.copy(ROOT / "pyproject.toml", scratch)
        (scratch / TOUR).parent.mkdir(parents=True)
        subprocess.run([tools / "nbdev-export"], cwd=scratch, check=True)
        shutil.copy(ROOT / "nbs/index.ipynb", scratch / TOUR)
        clean = [tools / "nbdev-clean", "--clear-all", "--fname", TOUR]
        subprocess.run(clean, cwd=scratch, check=True)
        return generated(scratch)


if __name__ == "__main__":
    wanted, present = fresh_export(), generated(ROOT)
    stale = sorted(path for path in wanted | present if wanted.get(path) != present.get(path))
    if "--check" in sys.argv and stale:
        sys.exit(f"Out of step with nbs/, run `make export`: {', '.join(map(str, stale))}")
    for path in stale:
        if path in wanted:
            (ROOT / path).parent.mkdir(parents=True, exist_ok=True)
            (ROOT / path).write_bytes(wanted[path])
        else:
            (ROOT / path).unlink()
