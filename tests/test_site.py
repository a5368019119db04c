"""The site's pages are made correctly. Quarto, which renders them, is not needed."""

import json
import re
from itertools import takewhile

import pytest
from lab import NBS
from website import assembly, reference

import imgtoolkit as itk

NAMES = [name for names in reference.topics().values() for name in names]


def test_the_index_lists_every_public_name_once():
    assert sorted(name for name in NAMES if "." not in name) == sorted(itk.__all__)
    for owner in (itk.ImageData, itk.Learner):
        methods = [name for name in vars(owner) if callable(getattr(owner, name))]
        assert {f"{owner.__name__}.{name}" for name in methods if name[0] != "_"} <= set(NAMES)


def test_each_entry_explains_exactly_the_arguments_that_its_call_takes():
    for name in set(NAMES) - set(reference.VALUES):
        thing = reference.lookup(name)
        text, entry = reference.Docstring.of(thing), reference.entry(name)
        assert text.prose and text.prose in entry, f"{name} has no docstring"
        if text.arguments:
            explained = [word.lstrip("*") for key in text.arguments for word in key.split(", ")]
            assert sorted(explained) == sorted(p.name for p in reference.parameters(thing)), name
            assert all(meaning and meaning in entry for meaning in text.arguments.values()), name
        compile(text.code(), name, "exec")


@pytest.mark.parametrize(
    ("page", "parts"),
    [
        ("training", ["## `Learner.fit`", 'optimizer="ranger"', "| `cutmix` | The alpha"]),
        ("data", ["ImageData.from_folder(root, *,", "# ['bag', 'coat']", "of `ValueError`"]),
        ("command-line", ["## `imgtoolkit train`", "| `--run-dir` |", "| `-o, --output` |"]),
    ],
)
def test_the_reference_has_signatures_arguments_examples_and_commands(page, parts):
    text = reference.pages()[f"reference/{page}.md"]
    assert [part for part in parts if part not in text] == []
    assert not any(leftover in text for leftover in (">>>", "Args:", "doctest", " at 0x"))


def test_each_module_notebook_opens_with_its_purpose_and_an_example():
    def defines_nothing(cell):
        return not re.match(r"#\| export.*^(def|class) ", "".join(cell["source"]), re.S | re.M)

    for path in assembly.notebooks(NBS.parent)[1]:
        cells = takewhile(defines_nothing, json.loads(path.read_text())["cells"])
        opening = [(cell["cell_type"], "".join(cell["source"])) for cell in cells]
        assert re.fullmatch(r"# .+\n\n> .+", opening[0][1], re.S), path
        assert [kind for kind, _ in opening].count("markdown") >= 2, path
        assert any(kind == "code" and not text.startswith("#|") for kind, text in opening), path
