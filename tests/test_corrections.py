"""Decisions about images are applied as written, move nothing else, and are never misread."""

import json
import os
import re
import shutil
import subprocess
import sys
import threading
import warnings
from contextlib import suppress
from pathlib import Path

import pandas as pd
import pytest
from helpers import noisy_folder, save, tiny_cnn
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import imgtoolkit as itk
from imgtoolkit.data.corrections import Corrections, Decision
from imgtoolkit.data.sources.listing import Listing

NAME, SAMPLE = "imgtoolkit-corrections.csv", Path(__file__).parent / "formats/corrections-v1.csv"
SMALL = {"size": 8, "backend": "torch", "cache": False}


@pytest.fixture
def root(photos, tmp_path):
    return shutil.copytree(photos, tmp_path / "photos")


def opened(root, make=itk.ImageData.from_folder, /, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", itk.DataWarning)
        return make(root, **SMALL | options)


def rows(data):
    return {path: (label, split) for path, label, split, _ in data.manifest.to_numpy()}


def write(root, *lines):
    (root / NAME).write_text("\n".join(["path,decision,label,was", *lines]))


def audit(data, **options):
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, len(data.classes)))
    return itk.audit(data, model=model, progress=False, **options)


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.encode(),
        lambda text: ("Checked in May;;\n\n" + text.replace(",", ";") + ";;;;\n").encode("utf-16"),
        lambda text: text.upper().replace("/", "\\").replace(",", " , ").encode(),
    ],
)
def test_version_1_as_people_save_it(photos, tmp_path, resave):
    (file := tmp_path / "mine.csv").write_bytes(resave(SAMPLE.read_text("utf-8-sig")))
    expected = rows(opened(photos))
    expected["red/1.jpg"] = ("blue", expected["red/1.jpg"][1])
    del expected["green/2.jpg"]
    assert rows(data := opened(photos, corrections=file)) == expected
    assert data.warnings == data.notes and "1 relabelled, 1 dropped, 1 kept" in data.notes[0]
    assert rows(opened(photos, corrections=SAMPLE)) == expected


@settings(max_examples=12)
@given(st.dictionaries(st.integers(0, 41), st.sampled_from(["red", "green", "blue", None])))
def test_no_image_changes_sides(photos, tmp_path_factory, changes):
    before, file = rows(opened(photos)), tmp_path_factory.mktemp("c") / "c.csv"
    changes = {list(before)[i]: new for i, new in changes.items()}
    lines = [f"{path},{'relabel' if new else 'drop'},{new or ''}" for path, new in changes.items()]
    file.write_text("\n".join(["path,decision,label", *lines]))
    after = {path: (changes.get(path, label), side) for path, (label, side) in before.items()}
    data = opened(photos, corrections=file)
    assert rows(data) == {path: row for path, row in after.items() if row[0]}
    assert list(data.valid.paths) == list(data.frame.query("split == 'valid'")["path"])


def test_every_constructor_and_the_test_set(root):
    plain = opened(root).manifest
    plain.loc[plain["path"].isin(["red/1.jpg", "red/2.jpg", "red/3.jpg"]), "split"] = "test"
    plain.to_csv(root / "labels.csv", index=False)
    for side in ("train", "valid"):
        (root / side).write_text("\n".join(plain["path"][plain["split"] == side]))
    write(root, "red/1.jpg,relabel,blue,red", "red/2.jpg,drop", "blue/0.jpg,relabel,red,blue")
    tables = [
        opened(root / "labels.csv", itk.ImageData.from_csv),
        opened(plain, itk.ImageData.from_dataframe, root=root),
    ]
    lists = opened(root, itk.ImageData.from_split_files, train=root / "train", valid=root / "valid")
    assert [rows(data)["blue/0.jpg"][0] for data in [*tables, lists]] == ["red"] * 3
    assert [list(data.test_frame["label"]) for data in tables] == [["blue", "red"]] * 2
    assert rows(opened(root, corrections=False))["blue/0.jpg"][0] == "blue"


def test_a_dropped_file_may_be_broken_and_a_folder_to_score_is_corrected_too(root):
    (root / "red/1.jpg").write_bytes(b"")
    write(root, "red/1.jpg,drop")
    data = opened(root, on_bad_file="raise")
    assert data.skipped.empty and len(data.frame) == 41
    assert data.loader_for(root).paths == data.frame["path"].tolist()


def test_a_classifier_scores_a_folder_as_corrected_from_above(root, tmp_path):
    learn = itk.Learner(tiny_cnn(), opened(root), progress=False)
    classifier = itk.load_classifier(
        learn.export(tmp_path / "m.safetensors", force=True), learn.model
    )
    write(tmp_path, "photos/red/1.jpg,relabel,blue", "photos/red/2.jpg,drop")
    labels = classifier.evaluate(root).frame.set_index("path")["label"]
    assert labels[str(root / "red/1.jpg")] == "blue" and str(root / "red/2.jpg") not in labels


RECORD = """
import sys
from pathlib import Path
from imgtoolkit.data.corrections import Corrections, Decision
from imgtoolkit.data.sources.folders import list_folder

listing = list_folder(root := Path(sys.argv[1]))
(root / f".{sys.argv[2]}").touch()
while len([*root.glob(".[01]")]) < 2:
    pass
for path in listing.paths[int(sys.argv[2]) :: 2]:
    Corrections(listing, None).in_file(True).record({path: Decision("drop", ())})
"""


def test_two_processes_keep_each_others_decisions(root):
    both = [subprocess.Popen([sys.executable, "-c", RECORD, root, turn]) for turn in "01"]
    assert [process.wait(120) for process in both] == [0, 0]
    assert (root / NAME).read_text("utf-8-sig").count(",drop,") == 42
    assert not [*root.glob("*.lock")]


@pytest.mark.parametrize("note", ["проверено", "geprüft", "ок"])
def test_a_decision_never_garbles_a_file_in_a_code_page(root, note):
    data, file = opened(root), root / NAME
    row = f"red/1.jpg,drop,,red,1,{note}".encode("cp1252" if "ü" in note else "cp1251")
    file.write_bytes(saved := b"path,decision,label,was,imgtoolkit_version,note\r\n" + row)
    with warnings.catch_warnings(action="ignore"), suppress(ValueError):
        data.corrections.record({str(root / "red/2.jpg"): Decision("drop", ())})
        assert b"red/2.jpg,drop" in file.read_bytes()
    assert file.read_bytes().startswith(saved)


def test_copies_with_different_labels_are_not_dropped_in_bulk(root):
    shutil.copy(root / "red/1.jpg", root / "red/1 copy.jpg")
    shutil.copy(root / "red/2.jpg", root / "green/stray.jpg")
    found = itk.audit(
        opened(root), model=nn.Sequential(nn.Flatten(), nn.Linear(192, 3)), progress=False
    )
    repeats = found.frame.query("issue != 'label'")
    issues = {Path(row.path).name: row.issue for row in repeats.itertuples()}
    assert issues == {"1 copy.jpg": "copy", "stray.jpg": "conflict"}
    with pytest.warns(itk.DataWarning, match="stray.jpg"):
        found.drop(repeats["path"])
    assert found.decisions["path"].tolist() == [str(root / "red/1 copy.jpg")]
    found.drop("green/stray.jpg")
    assert len(found.decisions) == 2


def test_rows_that_do_not_fit_are_named_and_not_applied(root):
    before = rows(opened(root))
    write(root, "red/1.jpg,drop,,green", "red/2.jpg,relabel,bleu", "red/99.jpg,drop")
    with pytest.warns(itk.DataWarning) as caught:
        assert rows(itk.ImageData.from_folder(root, **SMALL)) == before
    for part in ["red/1.jpg (line 2, was green, is red)", "(line 3, 'bleu')", "red/99.jpg (line 4"]:
        assert part in str(caught[0].message)
    assert "no file" in opened(root, corrections=root / "typo.csv").warnings[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,decision\nred/1.jpg,delete", "line 2, has the decision 'delete'"),
        ("path,decision\nred/1.jpg,relabel", "has no label"),
        ("path,decision,label\nred/1.jpg,,blue", "has the decision ''"),
        ("path,decision\nred/1.jpg,drop\nred/1.jpg,keep", "lines 2 and 3, disagree"),
        ('path,decision,note\nred/1.jpg,drop,"5\nred/2.jpg,drop', "line 2, has an unclosed"),
        ("path,decision,imgtoolkit_version\nred/1.jpg,drop,2", "Upgrade"),
        ("path,label\nred/1.jpg,blue", "not a corrections file"),
    ],
)
def test_a_file_that_could_be_misread_is_refused(photos, tmp_path, text, message):
    (tmp_path / NAME).write_text(text)
    with pytest.raises(ValueError, match=message):
        opened(photos, corrections=tmp_path / NAME)


def test_classes_are_merged_started_entered_and_left(root):
    before = rows(opened(root, classes=["red", "blue"]))
    write(root, *(f"green/{i}.jpg,relabel,blue" for i in range(14)))
    assert opened(root).classes == ["blue", "red"]
    write(root, "green/1.jpg,relabel,red", "red/1.jpg,relabel,green", "red/2.jpg,relabel,pink")
    before |= {"green/1.jpg": ("red", "train"), "red/2.jpg": ("pink", before["red/2.jpg"][1])}
    del before["red/1.jpg"]
    assert rows(opened(root, classes=["red", "blue", "pink"])) == before


_TEXT = st.text("ab7 0|[],;'\"=é\n", min_size=1, max_size=4).filter(lambda s: s == s.strip())


@given(st.lists(_TEXT, min_size=3, max_size=3, unique=True), st.booleans(), st.integers(0, 2))
def test_any_names_come_back_as_they_were_recorded(tmp_path_factory, names, multi_label, count):
    listing = Listing(folder := tmp_path_factory.mktemp("c"), multi_label=multi_label)
    for name in names:
        listing.add([f"{folder}/{name}.jpg"], (name,), None)
    corrections, (one, two, three) = Corrections(listing, folder / NAME), listing.paths
    new = Decision("relabel", tuple(names[1 : 1 + (count if multi_label else 1)]))
    corrections.record({one: Decision("drop", ()), two: Decision("keep", (names[1],))})
    corrections.record({one: new, two: None, three: Decision("drop", ())})
    assert corrections.read() == {one: new, three: Decision("drop", (names[2],))}


def test_a_run_and_its_origin_see_the_change(root, tmp_path):
    def fit():
        learn = itk.Learner(tiny_cnn(), opened(root), run_dir=tmp_path / "run", progress=False)
        learn.fit(1, resume=True)
        return json.loads(json.dumps(learn.data.origin))

    origin = fit()
    write(root, "red/1.jpg,keep")
    assert fit() == origin
    write(root, "red/1.jpg,relabel,blue")
    with pytest.raises(ValueError, match=r"1 relabelled \(red/1.jpg\)"):
        fit()
    with pytest.warns(itk.DataWarning, match="corrections .* have changed"):
        changed = itk.ImageData.from_origin(origin).origin
    assert changed != origin and itk.ImageData.from_origin(changed).origin == changed


def test_an_audit_records_decisions_and_the_next_respects_them(tmp_path):
    root = noisy_folder(tmp_path, 25)
    for i in range(3):
        (root / f"red/{i}.jpg").rename(root / f"blue/r{i}.jpg")
    files = {path: path.read_bytes() for path in root.rglob("*.jpg")}
    found = audit(opened(root))
    assert sorted(Path(path).name for path in found.frame["path"]) == ["r0.jpg", "r1.jpg", "r2.jpg"]
    found.drop(found.frame["path"])
    found.relabel("blue/r0.jpg")
    found.keep(root / "blue/r1.jpg")
    found.undo(["blue/r2.jpg"])
    assert sorted(found.decisions["decision"]) == ["keep", "relabel"]
    for wrong in [("blue/r2.jpg", "pink"), ("blue/1.jpg",), ("blue/none.jpg", "red")]:
        with pytest.raises(ValueError, match=r"not a class|Nothing is suggested|not an audited"):
            found.relabel(*wrong)
    second = audit(data := opened(root))
    assert rows(data)["blue/r0.jpg"][0] == "red"
    assert list(second.frame["path"]) == [str(root / "blue/r2.jpg")]
    second.keep("blue/r0.jpg")  # as it is now: red
    assert rows(opened(root)) == rows(data)
    assert {path: path.read_bytes() for path in root.rglob("*.jpg")} == files


def test_several_labels_and_those_that_classes_hides(root):
    frame = opened(root).frame
    frame["label"] = [[name, "noise"] for name in frame["label"]]
    options = {"root": root, "classes": ["red", "green", "blue"]}
    found = audit(opened(frame, itk.ImageData.from_dataframe, **options))
    found.relabel("red/1.jpg", ["green", "blue"])
    found.relabel("red/2.jpg", [])
    labels = rows(opened(frame, itk.ImageData.from_dataframe, root=root))
    assert [labels[f"red/{i}.jpg"][0] for i in (1, 2)] == [["green", "blue", "noise"], ["noise"]]


def test_only_our_own_file_is_written_and_notes_in_it_stay(root, tmp_path):
    write(root, "red/1.jpg,drop")
    found, before = audit(opened(root)), (root / NAME).read_bytes()
    with pytest.raises(FileExistsError, match="did not write"):
        found.drop("red/2.jpg")
    assert (root / NAME).read_bytes() == before
    (root / NAME).write_text("why;path;decision;imgtoolkit_version\nblurred;red/2.jpg;drop\n")
    found.relabel(["red/2.jpg", "red/3.jpg"], "blue")
    table = pd.read_csv(root / NAME, sep=";", na_filter=False)
    assert list(table["why"]) == ["blurred", ""] and list(table["label"]) == ["blue"] * 2

    with pytest.raises(ValueError, match="corrections=False"):
        audit(opened(root, corrections=False)).keep("red/2.jpg")
    with pytest.raises(OSError, match=r"not saved.*corrections="):
        audit(opened(root), corrections=save(tmp_path / "a.png") / "c.csv").keep("red/2.jpg")


@pytest.mark.skipif(os.geteuid() == 0, reason="root can write anywhere")
def test_a_read_only_root_says_what_to_do(root, tmp_path):
    root.chmod(0o555)
    try:
        with pytest.raises(PermissionError, match="corrections="):
            audit(data := opened(root)).drop("red/1.jpg")
        audit(data, corrections=tmp_path / "c.csv").drop("red/1.jpg")
    finally:
        root.chmod(0o755)
    assert "red/1.jpg" not in rows(opened(root, corrections=tmp_path / "c.csv"))


def misfiled(root, multi_label=False):
    frame = opened(noisy_folder(root, 25)).frame
    frame.loc[frame["path"].str.contains(r"red/[012]\.jpg"), "label"] = "blue"
    if multi_label:
        frame["label"] = [[name] for name in frame["label"]]
    return opened(frame, itk.ImageData.from_dataframe, root=root)


def press(view, shortcut, times=1):
    key = re.search(rf'data-key="([^"]+)" aria-keyshortcuts="{shortcut}"', view.card.html)[1]
    for _ in range(times):
        view.card.receive({"key": key})


def test_a_review_owns_nothing_and_decides_only_what_it_showed(tmp_path):
    view = itk.review(found := audit(data := misfiled(tmp_path)))
    press(view, "D", times=3)  # before the next card has arrived
    assert list(found.decisions["path"]) == [found.frame["path"][0]]
    found.keep(found.frame["path"][1])
    view.sync()
    assert "1 dropped, 1 kept" in view.summary.value and "To train" in view.outcome.value
    again = itk.review(found)
    assert "3 of 3" in again.card.html

    text = (tmp_path / NAME).read_bytes()
    (tmp_path / NAME).write_bytes(text.replace(b"drop", b"dorp"))
    view.sync()
    assert "line 2" in view.summary.value and not view.card.html
    (tmp_path / NAME).write_bytes(text)
    locked = itk.review(audit(data, corrections=found.frame["path"][0] + "/c.csv"))
    press(locked, "K")
    assert "not saved" in locked.message.value and "1 of 3" in locked.card.html
    for each in (view, again, locked):
        each.close()


def test_a_review_adds_and_removes_labels(tmp_path):
    view = itk.review(found := audit(misfiled(tmp_path, multi_label=True)))
    press(view, "2")
    press(view, "1")
    assert found.decisions["label"].tolist() == [["green"]]
    press(view, "R")
    assert found.decisions["label"].tolist() == [["red"]] and "2 of" in view.card.html
    view.close()


def test_an_audit_waits_to_be_asked_and_can_be_stopped(tmp_path):
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3))
    reached, go_on = threading.Event(), threading.Event()

    def pause(*_):
        reached.set()
        go_on.wait(60)

    model[0].register_forward_hook(pause)
    view = itk.review(misfiled(tmp_path), model=model)
    assert not reached.is_set()
    view.job.start_button.click()
    assert reached.wait(60)
    view.job.stop_button.click()
    go_on.set()
    view.job.wait()
    assert view.result is None and view.job.error is None
    view.job.start_button.click()
    view.job.wait()
    assert len(view.result.frame) == 3
    view.close()


def test_mistakes_that_all_go_one_way_are_found():
    frame = itk.sample_data(classes=["pullover", "sneaker", "trouser"]).frame.copy()
    wrong = frame.index[frame["label"] == "pullover"][::10]
    frame.loc[wrong, "label"] = "trouser"
    data = opened(frame, itk.ImageData.from_dataframe, size=12)
    found = itk.audit(data, model=nn.Sequential(nn.Flatten(), nn.Linear(432, 3)), progress=False)
    is_right = found.frame.query("issue == 'label'")["path"].isin(frame["path"][wrong])
    assert is_right.sum() >= 30 and is_right.mean() > 0.8
