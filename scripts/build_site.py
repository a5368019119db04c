"""Build the site in build/docs/_site with Quarto, and check its links.

Only notebooks whose code changed are run, and only pages that changed are rendered.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from website.assembly import notebooks, project_files
from website.execution import run_changed
from website.links import broken_links

ROOT = Path(__file__).resolve().parents[1]
PROJECT = ROOT / "build/docs"
SITE, CACHE = PROJECT / "_site", PROJECT / "_outputs"
PAGES, SETTINGS = (".md", ".ipynb"), (".yml", ".scss")


def write(files: dict[str, bytes], project: Path) -> None:
    """Make `project` hold these files. Those that are unchanged keep their dates."""
    for old in [path for suffix in PAGES for path in project.glob(f"[!_.]*/**/*{suffix}")]:
        if old.relative_to(project).as_posix() not in files:
            old.unlink()
    for name, content in files.items():
        if not (file := project / name).exists() or file.read_bytes() != content:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content)


def stale(names: list[str], project: Path) -> list[str]:
    """The pages whose HTML is older than they are, or than a setting or the sidebars."""

    def date(file: Path) -> float:
        return file.stat().st_mtime if file.exists() else 0

    settings = max(date(project / name) for name in names if name.endswith(SETTINGS))
    return [
        name
        for name in names
        if name.endswith(PAGES)
        and date((project / "_site" / name).with_suffix(".html"))
        < max(date(project / name), settings)
    ]


def drop_unused_scripts(site: Path) -> None:
    """Quarto has pages with HTML outputs load jQuery and RequireJS from a CDN. Ours use neither."""
    loads = r'src="https://[^"]*/(jquery|require)\.min\.js"[^>]*>'
    for page in site.rglob("*.html"):
        html = page.read_text()
        kept = re.sub(rf"<script ({loads}|[^>]*>define\('jquery'[^<]*)</script>", "", html)
        if kept != html:
            page.write_text(kept)


def main() -> None:
    faults = run_changed(notebooks(ROOT)[1], CACHE, workers=min(os.cpu_count() or 1, 4))
    files = project_files(ROOT, CACHE)
    write(files, PROJECT)
    changed = stale(list(files), PROJECT)
    if len(changed) > 20:  # one call for the whole project is then quicker
        subprocess.run(["quarto", "render"], cwd=PROJECT, check=True)
    else:
        for page in changed:  # Quarto would hand a second name to Pandoc
            subprocess.run(["quarto", "render", page], cwd=PROJECT, check=True)
    for name in files:  # Quarto copies an image only with a page that shows it
        if not name.endswith(PAGES + SETTINGS):
            (SITE / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(PROJECT / name, SITE / name)
    drop_unused_scripts(SITE)
    if faults := faults + broken_links(SITE):
        sys.exit("\n".join(faults))
    folder = SITE.relative_to(ROOT)
    print(f"Built. To read and search it, run: python3 -m http.server -b 127.0.0.1 -d {folder}")


if __name__ == "__main__":
    main()
