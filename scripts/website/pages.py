"""Turn a Markdown page or a notebook of the repository into a page for Quarto.

A page keeps its path, so that relative links work on the site as they do in the repository.
"""

import json
import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from fastcore.nbio import mk_cell, nb2str, read_nb
from nbdev.process import NBProcessor
from nbdev.processors import hide_, hide_line

LINK_TARGET = re.compile(r"(?<=\]\()(?!\w+:|#)[^)#\s]+")
_HEAD = re.compile(r"\s*# (.+)\n*(?:> (.+))?")
# The alternatives before the last pass over fenced code, headings and links.
_SPAN = re.compile(r"^```(?s:.*?)^```|^#.*|\[[^\]\n]*\]\([^)]*\)|`([^`]+)`", re.M)
_STATIC = ("text/plain", "text/html", "text/markdown", "image/png", "image/jpeg", "image/svg+xml")


@dataclass
class Page:
    """`content` goes to `path`. `prose` is its Markdown, for finding the files that it links to."""

    path: str
    title: str
    description: str
    content: str
    prose: str


def linked(text: str, path: str, addresses: Mapping[str, str]) -> str:
    """`text`, with public names linked to the reference and the README found at its new place."""
    folder, owner = posixpath.dirname(path) or ".", ""

    def link(span: re.Match[str]) -> str:
        nonlocal owner
        name = re.sub(r"(?s)^itk\.|\(.*\)$", "", span[1] or "")
        name = re.sub(r"^learn\.", "Learner.", name)
        if path == "docs/api.md":  # where a member follows its class
            name = owner + name if name.startswith(".") else name
            owner = name.partition(".")[0]
        if name not in addresses:
            return span[0]
        return f"[{span[0]}]({posixpath.relpath(addresses[name], folder)})"

    text = LINK_TARGET.sub(lambda target: target[0].replace("README.md", "index.md"), text)
    return _SPAN.sub(link, text)


def _split_head(text: str, path: str) -> tuple[str, str, str]:
    if not (head := _HEAD.match(text)):
        raise ValueError(f"{path} must begin with its title, as `# Title`.")
    return head[1], head[2] or "", text[head.end() :]


def _front_matter(**fields: object) -> str:
    lines = (f"{key}: {json.dumps(value)}\n" for key, value in fields.items() if value != "")
    return f"---\n{''.join(lines)}---\n"


def markdown_page(text: str, path: str, addresses: Mapping[str, str]) -> Page:
    title, description, body = _split_head(text, path)
    body = linked(body, path, addresses)
    head = _front_matter(title=title, description=description)
    return Page(path, title, description, f"{head}\n{body}\n", body)


def _fold_source(cell) -> None:
    """Exported code is part of the chapter, but can be folded. Its imports start folded."""
    if cell.cell_type != "code" or not cell.source:
        return
    if "default_exp" in cell.directives_:
        hide_(cell)
    elif "export" in cell.directives_:
        imports = re.match(r"(#.*\n)*(import|from) ", cell.source)
        fold, summary = ("true", "Imports") if imports else ("show", "Source")
        cell.source = f"#| code-fold: {fold}\n#| code-summary: {summary}\n{cell.source}"


def _still(output: dict) -> dict:
    """Without the parts that need a kernel or a script from elsewhere."""
    if "data" not in output:
        return output
    return output | {"data": {k: v for k, v in output["data"].items() if k in _STATIC}}


def notebook_page(
    file: Path, path: str, addresses: Mapping[str, str], outputs: list[list[dict]] | None = None
) -> Page:
    """With `outputs` for its code cells or, by default, with those that it was saved with."""
    notebook = read_nb(file)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    for cell, shown in zip(code, outputs or [cell.outputs for cell in code], strict=True):
        cell.outputs = [_still(output) for output in shown]
    first = notebook.cells[0]
    title, description, first.source = _split_head(first.source, path)
    prose = [cell for cell in notebook.cells if cell.cell_type == "markdown"]
    for cell in prose:
        cell.source = linked(cell.source, path, addresses)
    text = "\n".join(cell.source for cell in prose)
    NBProcessor(nb=notebook, procs=[hide_line, hide_, _fold_source]).process()
    # The source of a module would crowd the manual and the reference out of the search's results.
    is_module = any("default_exp" in cell.directives_ for cell in code)
    head = _front_matter(title=title, description=description, search=not is_module)
    notebook.cells.insert(0, mk_cell(head, "raw", id="front-matter"))
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    notebook["metadata"] = {"kernelspec": kernel}
    return Page(path, title, description, nb2str(notebook), text)
