"""A program written against a release keeps working: its names, arguments, defaults and flags.

`released.json` is a record of the releases. Add to it after each one, and never change an entry.
"""

import inspect
import json
from operator import attrgetter

import pytest
from helpers import TESTS

import imgtoolkit as itk
from imgtoolkit.cli import main

RELEASED = json.loads((TESTS / "released.json").read_text())
CHANGED = {("PipelineOptions", "flip"): "'auto'"}  # each has its upgrade step in the changelog


def default_of(parameter):
    if parameter.default is parameter.empty:
        return "required"
    return getattr(parameter.default, "__name__", None) or repr(parameter.default)


@pytest.mark.parametrize("name", RELEASED["calls"])
def test_a_released_call_still_binds(name):
    released = RELEASED["calls"][name]
    signature = inspect.signature(attrgetter(name)(itk))
    positional, keywords = released["positional"], released["keywords"]
    signature.bind(*positional, **keywords)
    now = signature.parameters
    assert list(now)[: len(positional)] == list(positional) or "args" in now
    for argument, default in (positional | keywords).items():
        if default not in ("required", "forwarded") and argument in now:
            assert default_of(now[argument]) == CHANGED.get((name, argument), default), argument
    added = [p for argument, p in now.items() if argument not in positional | keywords]
    assert all(
        p.default is not p.empty or p.kind in (p.VAR_KEYWORD, p.VAR_POSITIONAL) for p in added
    )


@pytest.mark.parametrize("name", RELEASED["values"])
def test_a_released_value_is_still_there(name):
    assert attrgetter(name)(itk) is not None


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_a_released_command_keeps_its_flags(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    offered = capsys.readouterr().out.replace(",", " ").replace("[", " ").replace("]", " ").split()
    assert set(RELEASED["flags"][command]) <= set(offered)
