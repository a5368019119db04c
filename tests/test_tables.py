"""Label tables as people and spreadsheets write them."""

import warnings
from pathlib import Path

import pandas as pd
import pytest
from helpers import touch_pictures
from hypothesis import given
from hypothesis import strategies as st

import imgtoolkit as itk

CLEAN = "path,label,is_valid\nin/a.jpg,café,False\nin/b.png,007,False\nin/c.jpg,café,True\n"
EXPECTED = [("a.jpg", "café", "train"), ("b.png", "007", "train"), ("c.jpg", "café", "valid")]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return touch_pictures(tmp_path_factory.mktemp("table"), "in/a.jpg", "in/b.png", "in/c.jpg")


def load(root, content, **options):
    (root / "labels.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return itk.ImageData.from_csv(root / "labels.csv", size=8, **options)


def rows(data):
    return [(Path(path).name, *rest) for path, *rest, _ in data.frame.to_numpy()]


@given(
    sep=st.sampled_from([",", ";", "\t", " , ", "|"]),
    newline=st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]),
    above=st.sampled_from(["", "My labels\n", "Labels of May,,\n,,\n"]),
    flags=st.sampled_from([("0", "1"), ("train", "val"), ("FALSE", "TRUE"), ("no", "Yes")]),
    slash=st.sampled_from("/\\"),
    bare=st.booleans(),
)
def test_any_way_of_saving_gives_the_same(root, sep, newline, encoding, above, flags, slash, bare):
    text = above + CLEAN.replace("False", flags[0]).replace("True", flags[1]) + ",,\n"
    text = text.replace(".jpg", "").replace(".png", "") if bare else text
    text = text.replace(",", sep).replace("\n", newline).replace("/", slash)
    with warnings.catch_warnings(action="ignore"):
        assert rows(load(root, text.encode(encoding))) == EXPECTED


@given(
    st.lists(st.text('ab ,;"é<=', min_size=1).map(str.strip).filter(bool), min_size=3, max_size=3)
)
def test_labels_survive_pandas_own_writer(root, labels):
    frame = pd.DataFrame({"file": ["in/a.jpg", "in/b.png", "in/c.jpg"], "class": labels})
    assert load(root, frame.to_csv(index=False), label_sep=False).frame["label"].tolist() == labels


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("True", "perhaps"), "line 4: 'perhaps'"),
        (CLEAN + "in/a.jpg,dog,False", "labelled both"),
        (CLEAN + "in/a.jpg,café,True", "both training and validation"),
        (CLEAN.replace("007", "cat,dog"), "line 3 has more cells"),
        (CLEAN.partition("\n")[2], "no header"),
        (CLEAN.replace("in/", "out/"), "and root="),
        ("path,colour,size\nin/a.jpg,red,big", "Pass label_column="),
        (CLEAN.replace("café", "ねこ、").encode("shift_jis"), "encoding="),
        (CLEAN.replace("007", "0\x0007"), "line 3, has a NUL"),
        (CLEAN.replace("007", "\0" * 41), "line 3, has a NUL"),
        (CLEAN + "\n" * 300 + "in/b.png,007\0,False", "line 305, has a NUL"),
        (b"PK\x03\x04rest", "Save it as CSV"),
        ("", "needs a column"),
    ],
)
def test_a_doubtful_table_names_the_cause(root, content, message):
    with pytest.raises(ValueError, match=message):
        load(root, content)


def test_missing_files_and_labels_are_listed(root):
    with pytest.warns(UserWarning, match="Skipped 2 of 4"):
        data = load(root, CLEAN.replace("007", "") + "in/z.jpg,cat,0")
    assert [reason[:12] for reason in data.skipped["reason"]] == ["it has no la", "there is no "]


def test_several_labels_from_text_or_lists(root):
    text = load(root, "id,tags,split\nin/a,sun sea,train\nin/b,,val\nin/c,sea,val", label_sep=" ")
    lists = itk.ImageData.from_dataframe(text.frame, size=8)
    for data in (text, lists):
        assert data.classes == ["sea", "sun"]
        assert [y.tolist() for _, y in [*data.train, *data.valid]] == [[[1, 1]], [[0, 0], [1, 0]]]
        assert next(iter(data.train))[1].is_floating_point()


def test_a_no_break_space_makes_no_new_class_and_hides_no_file(tmp_path):
    touch_pictures(tmp_path, "my\xa0shots/9\u202fAM.png", "b.png")
    text = "path,label\nmy\xa0shots/9\u202fAM.png,sea\xa0lion\nb.png,sea lion\n"
    data = load(tmp_path, text, valid_fraction=0)
    assert data.classes == ["sea lion"] and len(data.frame) == 2
