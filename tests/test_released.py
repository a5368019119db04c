"""The names and the flags that a release's manual showed are still there.

`released.json` is a record of the releases. Add to it after each one.
"""

import json
from operator import attrgetter

import pytest
from helpers import TESTS

import imgtoolkit as itk
from imgtoolkit.cli import main

RELEASED = json.loads((TESTS / "released.json").read_text())


@pytest.mark.parametrize("name", RELEASED["names"])
def test_a_released_name_is_still_there(name):
    assert attrgetter(name)(itk) is not None


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_a_released_command_keeps_its_flags(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    offered = capsys.readouterr().out.replace(",", " ").replace("[", " ").replace("]", " ").split()
    assert set(RELEASED["flags"][command]) <= set(offered)
