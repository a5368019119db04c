"""Run the code blocks of a Markdown page as a reader would, in order and in the current folder.

The code is the page's own. Only the work is made small: see `reader_files`, `small_models`
and `run_command`.
"""

import functools
import re
import runpy
import shlex
import shutil
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
from markdown_it import MarkdownIt
from PIL import Image

import imgtoolkit as itk
from imgtoolkit.cli import main

# Shell lines and Python blocks that are not run, by a pattern that they contain, and why.
CANNOT_RUN = {
    r"^make \w+": "It installs packages, and `make test` is this very run.",
    r"pip install ": "It would replace the packages under test.",
    r"^torchrun --nnodes": "It needs two launches; test_distributed makes those.",
}
NOT_CODE = {"text", "html"}
PRETRAINED = ("facebook/dinov2-small", "resnet18.a1_in1k")


def steps(text):
    """Each Python block and each shell line of a page, as (language, code, line number)."""
    for token in MarkdownIt().parse(text):
        if token.type not in ("fence", "code_block") or token.info in NOT_CODE:
            continue
        line = token.map[0] + 2
        if token.info == "python":
            yield "python", token.content, line
        elif token.info == "sh":
            for command in token.content.replace("\\\n", " ").splitlines():
                if words := shlex.split(command, comments=True):
                    yield "sh", shlex.join(words), line
        else:
            raise ValueError(f"Mark the block at line {line} as python, sh or text.")


def reader_files(text):
    """The images, tables and pretrained weights that the page `text` takes its reader to have."""
    rng = np.random.default_rng(0)

    def save(path, label):
        pixels = rng.integers(0, 128, (16, 16, 3), np.uint8)
        pixels[..., int(label == "dogs")] += 127
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)

    images = [(label, i) for label in ("cats", "dogs") for i in range(16)]
    for label, i in images:
        save(f"photos/{label}/{i}.jpg", label)
        if i < 2:
            save(f"test-photos/{label}/{i}.jpg", label)
            save(f"new-photos/{label}{i}.jpg", label)
        if i < 6:
            save(f"survey/{2022 + i // 2}/{label}/{i}.jpg", label)
            save(f"pets/{label}_{i}.jpg", label)
    save("photo.jpg", "cats")

    files = pd.DataFrame({"path": [f"{label}/{i}.jpg" for label, i in images]})
    labels, numbers = zip(*images, strict=True)
    labelled, numbers = files.assign(label=labels), np.array(numbers)
    labelled.assign(path="photos/" + files["path"]).to_csv("labels.csv", index=False)
    labelled.assign(patient_id=numbers // 2).to_csv("visits.csv", index=False)
    files.assign(tags=[f"{label} pet" for label in labels]).to_csv(
        "tags.tsv", sep="\t", index=False
    )
    if "tags.xlsx" in text:
        files.assign(indoor=numbers % 2, asleep=numbers // 8).to_excel("tags.xlsx", index=False)

    if "from_shards" in text:
        from source_helpers import hub_dataset, write_shards

        rows = [(Path("photos", p).read_bytes(), int("dog" in p)) for p in files["path"]]
        Path("shards").mkdir()
        for name, part in [("train", rows[::2]), ("val", rows[1::2])]:
            write_shards(f"shards/{name}-%02d.tar", [{"jpg": x, "cls": y} for x, y in part])
        hub_dataset(rows, ["cats", "dogs"]).to_parquet("hub-download/data/train-0.parquet")
        shutil.make_archive("photos", "zip", "photos")

    # A folder of the same name comes before a download.
    if re.search("fine_tune|pretrained|audit", text):
        import timm

        model = timm.create_model("test_resnet")
        model.pretrained_cfg |= {"input_size": (3, 32, 32)}
        for name in PRETRAINED:
            timm.models.save_for_hf(model, Path(name), safe_serialization=True)


@contextmanager
def small_models():
    """Make the XResNets narrow, and the search for a learning rate short."""
    lr_find = itk.Learner.lr_find

    def short_lr_find(learn, **options):
        return lr_find(learn, **options | {"start": 1e-4, "steps": 25})

    with ExitStack() as stack:
        stack.enter_context(patch.object(itk.Learner, "lr_find", short_lr_find))
        for name in [name for name in itk.__all__ if name.startswith("xresnet")]:
            narrow = functools.partial(getattr(itk, name), widths=(8,) * 4, stem_stride=8)
            stack.enter_context(patch.object(itk, name, narrow))
        yield


def run_command(command):
    """Run a shell line in this process. torchrun's program runs once; test_distributed runs two."""
    program, *arguments = shlex.split(command)
    if program == "torchrun":
        from torch.distributed.run import parse_args

        given = parse_args(arguments)
        program, arguments = given.training_script, given.training_script_args
        if not given.module:
            with patch.object(sys, "argv", [program, *arguments]):
                runpy.run_path(program, run_name="__main__")
            return
    assert program == "imgtoolkit", f"Cannot run `{command}`. Give the reason in CANNOT_RUN."
    if arguments[0] == "doctor":
        arguments += ["--size=32", "--batch-size=2", "--seconds=0"]
    assert main(arguments) == 0, f"`{command}` failed"


def run_page(page):
    """Run all of `page` that can run here, starting with no names."""
    text, names = page.read_text(), {"__name__": "__main__"}
    to_run = [step for step in steps(text) if not any(re.search(p, step[1]) for p in CANNOT_RUN)]
    reader_files("\n".join(code for _, code, _ in to_run))
    with small_models():
        for language, code, line in to_run:
            if language == "sh":
                run_command(code)
            elif script := re.fullmatch(r"%%writefile (\S+)\n(.*)", code, re.S):
                Path(script[1]).write_text(script[2])
            else:  # the blank lines make a traceback point into the page
                exec(compile("\n" * (line - 1) + code, page, "exec"), names)


if __name__ == "__main__":
    run_page(Path(sys.argv[1]))
