"""The README and the manual say what is true: their code runs, and their names and links exist."""

import ast
import inspect
import json
import re
from functools import cache
from urllib.parse import unquote

import pytest
from helpers import TESTS, python, tiny_cnn
from manual import CANNOT_RUN, run_page, steps
from markdown_it import MarkdownIt

import imgtoolkit as itk
from imgtoolkit.cli import main

ROOT = TESTS.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
NOTEBOOKS = sorted(path for path in ROOT.glob("nbs/**/*.ipynb") if "checkpoints" not in str(path))


@cache
def tokens(path):
    """The Markdown of a page or a notebook, parsed."""
    text = path.read_text()
    if path.suffix == ".ipynb":
        cells = [cell for cell in json.loads(text)["cells"] if cell["cell_type"] == "markdown"]
        text = "\n\n".join("".join(cell["source"]) for cell in cells)
    return MarkdownIt().enable("table").parse(text)


def inline(path, *kinds):
    return [part for token in tokens(path) for part in token.children or () if part.type in kinds]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(steps(page.read_text()))], ids=lambda page: page.stem
)
def test_the_code_runs_as_written(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    if "from fastai" in page.read_text():  # which patches torch for the rest of the process
        python(TESTS / "manual.py", page)
    else:
        run_page(page)


@pytest.mark.parametrize(
    ("block", "error"),
    [
        ("python\nitk.cosine(1)", "'itk' is not defined"),
        ("python\nimport imgtoolkit as itk\nitk.xresnet18(n_out=2)", "n_out"),
        ("sh\nimgtoolkit predict none.safetensors photo.jpg", "failed"),
        ("sh\ntorchrun --nproc-per-node 2 none.py", "none.py"),
        ("sh\nls", "CANNOT_RUN"),
        ("\nimport imgtoolkit", "Mark the block at line 2"),
    ],
)
def test_a_wrong_block_fails(block, error, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (page := tmp_path / "page.md").write_text(f"```{block}\n```\n")
    with pytest.raises(Exception, match=error):
        run_page(page)


def test_each_excuse_is_needed():
    written = [code for page in PAGES for _, code, _ in steps(page.read_text())]
    assert [p for p in CANNOT_RUN if not any(re.search(p, code) for code in written)] == []


@pytest.fixture(scope="module")
def things(photos):
    """What the manual's usual variables stand for."""
    data = itk.ImageData.from_folder(photos, size=16, device="cpu")
    public = {name: getattr(itk, name) for name in itk.__all__}
    return public | {"itk": itk, "data": data, "learn": itk.Learner(tiny_cnn(), data)}


def unknown_names(code, things):
    """The attributes and keywords in a piece of inline code that the toolkit does not have."""

    def resolve(node):
        if isinstance(node, ast.Attribute):
            return getattr(resolve(node.value), node.attr, None)
        return things.get(node.id) if isinstance(node, ast.Name) else None

    try:
        nodes = list(ast.walk(ast.parse(code)))
    except SyntaxError:
        return
    for node in nodes:
        if isinstance(node, ast.Attribute):
            owner = resolve(node.value)
            has_members = owner is not None and not inspect.isfunction(owner)
            if has_members and node.attr not in dir(owner):
                yield node.attr
        elif isinstance(node, ast.Call) and callable(call := resolve(node.func)):
            takes = inspect.signature(call).parameters
            if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in takes.values()):
                yield from (word.arg for word in node.keywords if word.arg not in (*takes, None))


def test_the_names_and_keywords_in_sentences_exist(things):
    assert list(unknown_names("itk.draw(learn.modle, colour=1)", things)) == ["colour", "modle"]
    found = {
        (page.name, name)
        for page in PAGES
        for span in inline(page, "code_inline")
        for name in unknown_names(span.content, things)
    }
    fastais_own = {("from-fastai.md", "n_out"), ("from-fastai.md", "opt_func")}
    assert found == fastais_own


def test_the_commands_and_flags_in_sentences_exist(capsys):
    spans = {span.content for page in PAGES for span in inline(page, "code_inline")}
    commands = [found for span in spans if (found := re.match(r"imgtoolkit ([a-z]+)(.*)", span))]
    assert len(commands) > 2
    for command in commands:
        with pytest.raises(SystemExit, match="0"):
            main([command[1], "--help"])
        known = re.findall(r"--[\w-]+", capsys.readouterr().out)
        assert set(re.findall(r"--[\w-]+", command[2])) <= set(known), command[0]


def anchors(path):
    """Those that GitHub and the site give to the headings."""
    parsed = tokens(path)
    titles = [parsed[i + 1].content for i, t in enumerate(parsed) if t.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def broken_links(path):
    for link in inline(path, "link_open", "image"):
        address = unquote(link.attrs.get("href") or link.attrs["src"])
        file, _, anchor = address.partition("#")
        target = (path.parent / file).resolve() if file else path
        if ":" not in file and not (target.exists() and (not anchor or anchor in anchors(target))):
            yield address


def test_links_lead_to_files_and_headings(tmp_path):
    (page := tmp_path / "a.md").write_text("# A, `b`\n[1](#a-b) [2](a.md#c) ![3](b.png)")
    assert list(broken_links(page)) == ["a.md#c", "b.png"]
    broken = [(str(p.relative_to(ROOT)), to) for p in PAGES + NOTEBOOKS for to in broken_links(p)]
    assert broken == []
