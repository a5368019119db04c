"""The reference, as Markdown made from the docstrings and the command line's parser.

docs/api.md says which names and members are public, and under which topic each stands.
"""

import argparse
import doctest
import inspect
import re
import textwrap
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import imgtoolkit as itk
from imgtoolkit import cli

INDEX = Path(__file__).resolve().parents[2] / "docs/api.md"
COMMAND_LINE = "Command line"
# A value has no docstring of its own.
VALUES = {
    "__version__": "The installed release, as text.",
    "imagenet_stats": "ImageNet's `(mean, std)`, on a 0–1 scale.",
    "short_names": "A dict from a layer's class to the name that `to_graph` and diagrams give it.",
}


def topics() -> dict[str, list[str]]:
    """The names under each heading of the index. A member is written `Class.member`."""
    found: dict[str, list[str]] = {}
    for section in INDEX.read_text().split("\n## ")[1:]:
        title, _, body = section.partition("\n")
        if title != COMMAND_LINE:
            found[title], owner = [], ""
            for dot, name in re.findall(r"`(\.?)(\w+)`", body):
                owner = owner if dot else name
                found[title].append(f"{owner}.{name}" if dot else name)
    return found


def page_of(topic: str) -> str:
    return f"reference/{topic.lower().replace(' ', '-')}.md"


def addresses() -> dict[str, str]:
    """Where on the site each name is explained."""
    return {
        name: f"{page_of(topic)}#{anchor(name)}"
        for topic, names in topics().items()
        for name in names
    }


def anchor(name: str) -> str:
    """Case is kept, since `Diff` and `diff` are different names."""
    return f"itk-{name.replace('.', '-')}"


def lookup(name: str) -> Any:
    owner, _, member = name.partition(".")
    return getattr(getattr(itk, owner), member) if member else getattr(itk, owner)


@dataclass
class Docstring:
    """The parts of a docstring. `arguments` has a key such as `"a, b"` for each entry."""

    prose: str
    arguments: dict[str, str]
    example: str

    @classmethod
    def of(cls, thing: Any) -> "Docstring":
        text, _, example = (inspect.getdoc(thing) or "").partition("\nExample:\n")
        prose, _, rest = text.partition("\nArgs:\n")
        entries, _, after = rest.partition("\n\n")
        pairs = re.findall(r"^ {4}(\S[^:\n]*):(.*(?:\n {5}.*)*)", entries, re.M)
        arguments = {names: " ".join(meaning.split()) for names, meaning in pairs}
        return cls(f"{prose}\n{after}".strip(), arguments, textwrap.dedent(example))

    def code(self) -> str:
        """The example without its prompts, so that it can be pasted. Results become comments."""
        lines = []
        for example in doctest.DocTestParser().get_examples(self.example):
            lines.append(re.sub(r" *# doctest:.*", "", example.source))
            lines.append(textwrap.indent(example.want, "# "))
        return "".join(lines)


def parameters(thing: Any) -> list[inspect.Parameter]:
    return [p for p in inspect.signature(thing).parameters.values() if p.name != "self"]


class _Text(str):
    def __repr__(self) -> str:
        return str(self)


def _default(value: Any) -> Any:
    if value is inspect.Parameter.empty:
        return value
    if isinstance(value, str):
        return _Text(f'"{value}"')
    return _Text(getattr(value, "__name__", None) or re.sub(r" at 0x\w+", "", repr(value)))


def signature(name: str, thing: Any) -> str:
    """The call with its defaults. Types are left to the explanations, which say more."""
    shown = [p.replace(annotation=p.empty, default=_default(p.default)) for p in parameters(thing)]
    call = f"{name}{inspect.Signature(shown)}"
    return textwrap.fill(call, 80, subsequent_indent="    ", break_on_hyphens=False)


def _definitions(entries: dict[str, str]) -> str:
    rows = (f"| {key} | {meaning.replace('|', '&#124;')} |" for key, meaning in entries.items())
    return "\n".join(["::: arguments", "| Argument | Meaning |", "|-|---|", *rows, ":::"])


def entry(name: str) -> str:
    """The section of one name. Each is of the second level, which the search lists separately."""
    thing, is_member = lookup(name), "." in name
    parts = [f"## `{name}` {{#{anchor(name)}{' .member' * is_member}}}"]
    if name in VALUES:
        return f"{parts[0]}\n\n{VALUES[name]}"
    text = Docstring.of(thing)
    if isinstance(thing, type):
        # A class that has no arguments to explain and no example is made by the toolkit.
        if text.arguments or f"itk.{name}(" in text.example:
            parts.append(f"```python\n{signature(name, thing)}\n```")
        bases = [base for base in thing.__mro__[1:] if _is_known(base)]
        text.prose += "".join(f"\n\nA subclass of `{base.__name__}`." for base in bases[:1])
    elif not isinstance(thing, property | cached_property):
        parts.append(f"```python\n{signature(name, thing)}\n```")
    parts.append(text.prose)
    if text.arguments:
        quoted = {re.sub(r"([^, ]+)", r"`\1`", key): v for key, v in text.arguments.items()}
        parts.append(_definitions(quoted))
    if text.example:
        parts.append(f'```{{.python filename="Example"}}\n{text.code()}```')
    return "\n\n".join(parts)


def _is_known(base: type) -> bool:
    """Whether a base class is public here, or is Python's or torch's."""
    foreign = base.__module__.startswith(("builtins", "torch")) and base is not object
    return foreign or base.__name__ in itk.__all__


def command_line() -> str:
    """A section for each command, as its `--help` gives it."""
    (commands,) = (a for a in cli._parser()._actions if isinstance(a, argparse._SubParsersAction))
    parts = [f"# {COMMAND_LINE}"]
    for choice in commands._choices_actions:
        parser = commands.choices[choice.dest]
        options = {
            f"`{', '.join(action.option_strings) or action.dest}`": action.help or ""
            for action in parser._actions
            if action.dest != "help"
        }
        parts += [
            f"## `imgtoolkit {choice.dest}`",
            f"{choice.help[0].upper()}{choice.help[1:]}.",
            f"```text\n{parser.format_usage()}```",
            *[_definitions(options)] * bool(options),
        ]
    return "\n\n".join(parts)


def pages() -> dict[str, str]:
    """The Markdown of each page, by its path on the site."""
    given = (
        "Each name is reached through `import imgtoolkit as itk`. In the examples, `data` is an "
        "`ImageData`, `model` is a module that fits it, and `learn` is their `Learner`."
    )
    made = {
        page_of(topic): "\n\n".join([f"# {topic}", given, *map(entry, names)])
        for topic, names in topics().items()
    }
    return made | {page_of(COMMAND_LINE): command_line()}
