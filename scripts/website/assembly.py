"""Gather the site's pages from their homes into a Quarto project, with sidebars for what exists."""

import json
import posixpath
from collections import defaultdict
from pathlib import Path

from . import reference
from .execution import outputs_of
from .pages import LINK_TARGET, Page, markdown_page, notebook_page

HERE = Path(__file__).parent
API_INDEX, SOURCE_INDEX = "docs/api.md", "source.md"


def notebooks(root: Path) -> tuple[list[Path], list[Path]]:
    """Those that are saved with their outputs, and those of the modules."""
    found = sorted(p for p in root.glob("nbs/**/*.ipynb") if ".ipynb_checkpoints" not in p.parts)
    modules = [path for path in found if "#| default_exp" in path.read_text()]
    return [path for path in found if path not in modules], modules


def _by_part(modules: list[Page]) -> dict[str, list[Page]]:
    parts = defaultdict(list)
    for page in modules:
        _, part, *rest = page.path.split("/")
        parts[part if rest else "imgtoolkit"].append(page)
    return parts


def _module(page: Page) -> str:
    return page.path.removeprefix("nbs/").removesuffix(".ipynb").replace("/", ".")


def _source_index(parts: dict[str, list[Page]]) -> str:
    lines = [
        "# Source\n\nEach module is written as a notebook, with examples that the tests run. "
        "These modules are internal, and the [reference](docs/api.md) says what is public. "
        "[Contributing](docs/contributing.md#layout) shows how the parts fit together."
    ]
    for part, pages in parts.items():
        lines.append(f"\n## {part}\n\n| Module | What it is for |\n|-|--|")
        lines += (f"| [{_module(page)}]({page.path}) | {page.description} |" for page in pages)
    return "\n".join(lines)


def _entries(pages: list[Page]) -> list[dict[str, str]]:
    return [{"text": page.title, "href": page.path} for page in pages]


def _sidebars(written: list[Page], made: list[Page], parts: dict[str, list[Page]]) -> list[dict]:
    """One for the guide, in the order of the README's tables, and one for each part of the code."""
    front, *others = written
    tables = "\n".join(line for line in front.prose.splitlines() if line.startswith("|"))
    order = ["nbs/index.ipynb", *LINK_TARGET.findall(tables), *(p.path for p in others)]
    others.sort(key=lambda page: order.index(page.path))

    def section(title: str, folder: str) -> dict[str, object]:
        pages = [p for p in others if posixpath.dirname(p.path) == folder and p.path != API_INDEX]
        return {"section": title, "contents": _entries(pages)}

    guide = [
        {"text": "Overview", "href": front.path},
        section("Tutorials", "nbs"),
        section("How-tos", "nbs/howto"),
        section("Manual", "docs"),
        {"section": "Reference", "href": API_INDEX, "contents": _entries(made)},
        {"text": "Source", "href": SOURCE_INDEX},
    ]
    return [
        {"id": "guide", "contents": guide},
        *(
            {"id": part, "contents": [{"section": part, "contents": _entries(pages)}]}
            for part, pages in parts.items()
        ),
    ]


def project_files(root: Path, cache: Path) -> dict[str, bytes]:
    """Every file of the Quarto project, by its path. `cache` has the modules' outputs."""
    addresses, (shown, sources) = reference.addresses(), notebooks(root)

    def path(file: Path) -> str:
        return file.relative_to(root).as_posix()

    texts = {"index.md": root / "README.md"} | {path(p): p for p in sorted(root.glob("docs/*.md"))}
    written = [markdown_page(file.read_text(), to, addresses) for to, file in texts.items()]
    written += [notebook_page(file, path(file), addresses) for file in shown]
    made = [markdown_page(text, to, addresses) for to, text in reference.pages().items()]
    modules = [notebook_page(f, path(f), addresses, outputs_of(f, cache)) for f in sources]
    parts = _by_part(modules)
    pages = [*written, *made, *modules, markdown_page(_source_index(parts), SOURCE_INDEX, {})]

    files = {page.path: page.content.encode() for page in pages}
    for page in pages:  # screenshots, licences and the like
        for target in LINK_TARGET.findall(page.prose):
            to = posixpath.normpath(posixpath.join(posixpath.dirname(page.path), target))
            if to not in files and not to.startswith("..") and (root / to).is_file():
                files[to] = (root / to).read_bytes()
    navigation = {"website": {"sidebar": _sidebars(written, made, parts)}}
    files["sidebar.yml"] = json.dumps(navigation, indent=1).encode()
    return files | {file.name: file.read_bytes() for file in (HERE / "quarto").iterdir()}
