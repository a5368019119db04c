"""Label tables in the formats and with the conventions that data sets ship with."""

import json
import re
import shutil
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from data_helpers import heard, quietly, refusal, write
from hypothesis import given
from hypothesis import strategies as st

import imgtoolkit as itk
from imgtoolkit.data.sources.names import ImageIndex

N = 12
FILES = [f"{i}.jpg" for i in range(N)]
PETS = ["cat", "dog", "sea lion"] * 4
TAGS = [["sea"], ["sea", "sky's"], [], ["sky's"]] * 3
from_csv, from_dataframe = itk.ImageData.from_csv, itk.ImageData.from_dataframe


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write(tmp_path_factory.mktemp("labelled"), *FILES)


def load(root, columns, **options):
    """The data and its doubts, from a CSV file of `FILES` and these columns."""
    pd.DataFrame({"file": FILES, **columns}).to_csv(root / "table.csv", index=False)
    return heard(from_csv, root / "table.csv", **options)


def hot(labels, names, yes=1, no=0):
    return {name: [yes if name in own else no for own in labels] for name in names}


WRITERS = {
    "jsonl": lambda frame, file: frame.to_json(file, orient="records", lines=True),
    "json": lambda frame, file: frame.to_json(file, orient="records", indent=2),
    "map.json": lambda frame, file: file.write_text(json.dumps(dict(frame.to_numpy().tolist()))),
    "parquet": lambda frame, file: frame.set_index("file").to_parquet(file),
    "xlsx": lambda frame, file: frame.to_excel(file, index=False, startrow=2),
    "txt": lambda frame, file: file.write_text("".join(f"{a}  {b}\n" for a, b in frame.to_numpy())),
    "stems.txt": lambda frame, file: file.write_text(
        "".join(f"{a[:-4]} {b}\n" for a, b in frame.to_numpy())
    ),
    "spaces.txt": lambda frame, file: frame.assign(n=7).to_csv(file, sep=" ", index=False),
    "bare.csv": lambda frame, file: frame.to_csv(file, header=False, index=False),
    "bare.tsv": lambda frame, file: frame.to_csv(file, header=False, index=False, sep="\t"),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_every_format_gives_the_same(root, tmp_path, kind):
    WRITERS[kind](pd.DataFrame({"file": FILES, "label": PETS}), file := tmp_path / f"labels.{kind}")
    data = quietly(from_csv, file, root=root)
    assert data.manifest[["path", "label"]].to_dict("list") == {"path": FILES, "label": PETS}
    assert itk.ImageData.from_origin(data.origin).frame.equals(data.frame)


def test_more_columns_without_a_header_are_chosen_by_place(root):
    (file := root / "boxes.txt").write_text(
        "".join(f"{f}\t{p}\t3\t4\n" for f, p in zip(FILES, PETS, strict=True))
    )
    with pytest.raises(ValueError, match="label_column=1"):
        from_csv(file)
    assert quietly(from_csv, file, label_column=1).frame["label"].tolist() == PETS


@pytest.mark.parametrize("label", ["niño", "Größe", "crème brûlée", "blåbær", "苹果", "🐈"])
def test_unicode_is_silent_and_another_encoding_is_named(root, label):
    text = "file,label\n" + "".join(f"{name},{label}{i % 2}\n" for i, name in enumerate(FILES))
    for encoding in ["utf-8", "utf-16-le", "utf-32", *["cp1252"] * (label < "Ā")]:
        (root / "text.csv").write_bytes(text.encode(encoding))
        data, said = heard(from_csv, root / "text.csv")
        assert data.classes[0] == f"{label}0" and ("cp1252" in said) == (encoding == "cp1252")


@pytest.mark.parametrize(
    ("labels", "encoding"),
    [
        (["кошка", "собака"], "cp1251"),
        (["고양이", "강아지"], "cp949"),
        (["猫", "狗"], "utf-8"),
        (["maçã", "limão"], "cp1252"),
    ],
)
def test_text_is_read_as_typed_or_refused(root, labels, encoding):
    rows = "".join(f"{name},{labels[i % 2]}\n" for i, name in enumerate(FILES))
    (file := root / "text.csv").write_bytes(f"file,label\n{rows}".encode(encoding))
    try:
        data = heard(from_csv, file)[0]
    except ValueError as error:
        assert "encoding=" in str(error)
        data = quietly(from_csv, file, encoding=encoding)
    assert data.classes == sorted(labels)


def test_a_misread_encoding_is_shown_with_its_remedy(root):
    (file := root / "text.csv").write_bytes("file,label\n0.jpg,кошка".encode("cp1251"))
    said = heard(from_csv, file)[1]
    assert "êîøêà" in said and "encoding=" in said
    assert heard(from_csv, file, encoding="windows-1251")[0].classes == ["кошка"]


@pytest.mark.parametrize(
    ("yes", "no"), [(1, 0), (1.0, 0.0), (True, False), (1, None), (1, -1), ("1.0e+00", "NaN")]
)
def test_one_hot_and_multi_hot_columns(root, yes, no):
    data, said = load(root, hot(PETS, ["dog", "cat", "sea lion"], yes, no))
    assert data.frame["label"].tolist() == PETS and not data.multi_label and not said
    columns = hot(TAGS, ["sea", "sky's"], yes, no) | {"year": 2020}
    with pytest.raises(ValueError, match=r"a list such as \['sea'"):
        load(root, columns)
    assert load(root, columns, label_column=["sea", "sky's"])[0].frame["label"].tolist() == TAGS


def test_uncertain_and_odd_indicators_are_pointed_out(root):
    columns = {"a": [1, 0, -1, 1] * 3, "b": [1, 1, 1, 0] * 3}
    with pytest.raises(ValueError, match="minus_one='absent'"):
        load(root, columns)
    for meaning, labels in [("absent", ["b"]), ("present", ["a", "b"])]:
        data, said = load(root, columns, minus_one=meaning)
        assert data.frame["label"][2] == labels and not said
        assert itk.ImageData.from_origin(data.origin).frame.equals(data.frame)
    with pytest.raises(ValueError, match="classes="):
        load(root, {"label": [1, 0, -1] * 4})
    assert len(load(root, {"label": [1, 0, -1] * 4}, classes=[0, 1])[0].frame) == 8
    with pytest.raises(ValueError, match=r"line 3: '0\.5' in column 'a'"):
        load(root, {"a": [1, 0.5] * 6, "b": 0}, label_column=["a", "b"])


def test_a_total_row_or_a_stray_nul_changes_no_label(root):
    frame = pd.DataFrame({"file": FILES, **hot(PETS, PETS), "is_valid": [0, 1] * 6})
    frame.loc[N] = ["Total", 4, 4, 4, None]
    data, said = heard(from_dataframe, frame, root=root)
    assert data.frame["label"].tolist() == PETS and "Skipped 1 of 13" in said
    frame = pd.DataFrame({"file": FILES, "label": ["cat\0", *PETS[1:]]})
    assert quietly(from_dataframe, frame, root=root).frame["label"].tolist() == PETS


def test_many_files_of_one_name_are_told_apart_quickly():
    paths = [f"/set/images/patient{i}/scan.png" for i in range(20_000)]
    index = ImageIndex(Path("/set"), paths)
    assert [index.find(f"/old/v1/patient{i}/scan.png") for i in range(20_000)] == paths


def test_an_indicator_called_train_is_a_class_or_the_split(root):
    vehicles = ["bus", "car", "train"] * 4
    assert load(root, hot(vehicles, vehicles))[0].frame["label"].tolist() == vehicles
    data, _ = load(root, hot(PETS, PETS) | {"train": [1] * 9 + [0] * 3})
    assert len(data.classes) == 3 and data.frame["split"].tolist()[8:10] == ["train", "valid"]
    with pytest.raises(ValueError, match="a class or the split"):
        load(root, hot(TAGS, ["sea", "sky's"]) | {"train": [1, 0] * 6})


@pytest.mark.parametrize(
    "saved", [str, json.dumps, lambda own: str(np.array(own)), lambda own: str(tuple(own))]
)
def test_lists_and_vectors_saved_as_text(root, saved):
    assert load(root, {"label": map(saved, TAGS)})[0].frame["label"].tolist() == TAGS
    vectors = [saved([float(name in own) for name in ("sea", "sky's")]) for own in TAGS]
    data, _ = load(root, {"label": vectors}, classes=["sea", "sky's"])
    assert data.frame["label"].tolist() == TAGS


def test_vectors_are_told_from_lists_of_class_numbers(root):
    def labels(cells, **options):
        frame = pd.DataFrame({"file": FILES, "label": cells * 6})
        return heard(from_dataframe, frame, root=root, **options)[0].frame["label"].tolist()[:2]

    assert labels([[0, 0, 1], [1, 0, 0]]) == labels(["0 0 1", "1 0 0"]) == ["2", "0"]
    assert labels(["0 1 1", "1 0 0"], label_sep=" ") == [["1", "2"], ["0"]]
    assert labels([[0, 1], [1]]) == [["0", "1"], ["1"]]
    assert labels(["1,0", "0,0"]) == ["1,0", "0,0"]


@pytest.mark.parametrize(
    ("cells", "classes"),
    [
        (["1", "1.0", "2.00"], ["1", "2"]),
        (["1.0", "2.0"], ["1.0", "2.0"]),
        (["7", "007"], ["007", "7"]),
    ],
)
def test_one_number_is_one_class(root, cells, classes):
    assert load(root, {"label": (cells * 6)[:N]})[0].classes == classes


@pytest.mark.parametrize(
    ("cells", "doubt"),
    [
        (["scab", "rust", "scab rust"], "label_sep=' '"),
        (["a|b", "a|c", "d"], "label_sep='|'"),
        (["a,b", "a,c", "b,c"], "label_sep=','"),
        (["16 0", "7 2", "5"], "label_sep=' '"),
        ([7 * i for i in range(N)], "continuous"),
        (["red, old", "red", "old"], "label_sep=','"),
        ([20 + 1.37 * i for i in range(N)], "continuous"),
        (["sea lion", "sea eagle", "lion"], ""),
        (["T-shirt/top", "coat", "ankle boot"], ""),
        ([0.5, 1.0, 1.5], ""),
    ],
)
def test_labels_that_may_be_no_classes_are_refused(root, cells, doubt):
    columns = {"label": (cells * 4)[:N]}
    with pytest.raises(ValueError, match=re.escape(doubt)) if doubt else nullcontext():
        assert not load(root, columns)[1]
    assert len(load(root, columns, classes=cells)[0].frame) == N


def test_labels_joined_by_a_bar_are_several(root):
    data, said = load(root, {"label": ["Mass", "Edema|Mass", "Edema"] * 4})
    assert data.multi_label and data.frame["label"][1] == ["Edema", "Mass"] and not said
    assert (
        len(load(root, {"label": ["Mass", "Edema|Mass", "Edema"] * 4}, label_sep=False)[0].classes)
        == 3
    )


def test_a_sheet_or_a_table_for_each_split(tmp_path):
    parts = {"train": slice(0, 6), "valid": slice(6, 9), "test": slice(9, 12)}
    frame = pd.DataFrame({"filename": FILES, **hot(PETS, PETS)})
    with pd.ExcelWriter(book := write(tmp_path / "book", *FILES) / "labels.xlsx") as writer:
        pd.DataFrame({"About": ["Pets"]}).to_excel(writer, sheet_name="Notes")
        for split, rows in parts.items():
            frame[rows].to_excel(writer, sheet_name=split.title(), index=False)
            frame[rows].to_csv(write(tmp_path / split, *FILES[rows]) / "_classes.csv", index=False)
    for file in (book, tmp_path / "train/_classes.csv"):
        data = quietly(from_csv, file)
        assert data.frame["split"].tolist() == ["train"] * 6 + ["valid"] * 3
        assert [*data.frame["label"], *data.test_frame["label"]] == PETS
        assert itk.ImageData.from_origin(data.origin).frame.equals(data.frame)
        alone = quietly(from_csv, file, valid_column=False)
        assert alone.frame["label"].tolist() == PETS[:6] and alone.test is None
    assert "_classes.csv has their labels" in refusal(
        itk.ImageData.from_folder, shutil.move(book.parent, tmp_path / ".book").parent
    )


FIRST = [1] * 9 + [0] * 3
LAST = [1 - flag for flag in FIRST]


@pytest.mark.parametrize(
    "columns",
    [
        *(
            {name: FIRST}
            for name in ["is_training_image", "inTrainSet", "use for training", "not_valid"]
        ),
        *({name: LAST} for name in ["is_val_image", "validation_set", "not_train", "split"]),
        {"is_train": FIRST, "is_valid": LAST},
        {"stage": ["Train"] * 9 + ["dev"] * 3},
    ],
    ids=lambda columns: "+".join(columns),
)
def test_a_flag_is_read_as_its_name_says(root, columns):
    for options in ({}, {"valid_column": next(iter(columns))}):
        data, said = load(root, {"label": PETS} | columns, **options)
        assert (data.frame["split"] == "train").tolist() == FIRST and not said


def test_an_unclear_flag_is_neither_used_nor_ignored(root):
    columns = {"label": PETS, "has_train": FIRST}
    assert not load(root, columns, valid_column=False)[1]
    for columns, message in [
        ({"has_train": FIRST}, "valid_column='has_train'"),
        ({"split": FIRST}, "is_train"),
        ({"train_test": FIRST}, "unclear"),
        ({"train": FIRST, "val": FIRST}, "valid_column="),
    ]:
        with pytest.raises(ValueError, match=message):
            load(root, {"label": PETS} | columns)


def test_test_rows_become_the_test_set(root):
    data, said = load(root, {"label": PETS, "is_test": LAST})
    assert data.test_frame["label"].tolist() == PETS[9:] and len(data.valid.paths) == 3 and not said
    columns = {"label": PETS[:9] + [None] * 3, "split": ["train"] * 9 + ["test"] * 3}
    assert "valid_fraction=0.2" in load(root, columns)[1]
    data, said = load(root, columns, valid_fraction=0.2)
    assert (len(data.valid.paths), len(data.test.paths), data.test.classes, said) == (
        3,
        3,
        None,
        "",
    )


@pytest.mark.parametrize(
    "written",
    [
        "{}",
        "{}.JPG",
        "in/{}.jpg",
        "/home/ann/set/in/{}.jpg",
        "D:\\photos\\{}.jpg",
        "old/{part}/in/{}.jpg",
    ],
)
def test_images_are_found_below_the_root(tmp_path, written):
    paths = [f"part{i % 2}/in/{i}.jpg" for i in range(N)]
    names = [written.format(i, part=f"part{i % 2}") for i in range(N)]
    frame = pd.DataFrame({"image_id": names, "label": PETS})
    assert (
        quietly(from_dataframe, frame, root=write(tmp_path, *paths)).manifest["path"].tolist()
        == paths
    )


def test_a_missing_image_is_not_replaced_by_a_namesake(tmp_path):
    write(tmp_path, "cat/1.jpg", "cat/2.jpg", "dog/1.jpg", "dog/3.jpg", "thumbs/cat/3.jpg")
    for prefix in ("", "/old/"):
        frame = pd.DataFrame({"file": [f"{prefix}dog/{i}.jpg" for i in (1, 2, 3)], "label": "dog"})
        data, said = heard(from_dataframe, frame, root=tmp_path)
        assert data.manifest["path"].tolist() == ["dog/1.jpg", "dog/3.jpg"] and "dog/2.jpg" in said
    with pytest.raises(ValueError, match=r"could mean .*root="):
        from_dataframe(pd.DataFrame({"file": ["1.jpg"], "label": "cat"}), root=tmp_path)


@given(
    st.lists(
        st.lists(
            st.text("ab ,'\"[]é\\", min_size=1).map(str.strip).filter(bool),
            min_size=1,
            max_size=3,
            unique=True,
        ),
        min_size=N,
        max_size=N,
    )
)
def test_any_list_survives_pandas_own_writer(root, labels):
    assert load(root, {"label": labels})[0].frame["label"].tolist() == labels


@pytest.mark.parametrize("labels", [{"breed": PETS}, hot(PETS, PETS)])
@pytest.mark.parametrize("index", [None, "Unnamed: 0"])
def test_row_numbers_are_passed_over_and_ids_are_known_by_their_files(root, labels, index):
    frame = pd.DataFrame({"code": range(N), **labels}, index=range(100, 100 + N))
    frame.to_csv(file := root / "numbered.csv", index_label=index)
    assert quietly(from_csv, file).frame["label"].tolist() == PETS


def test_spaced_columns_keep_their_meaning(root):
    lines = [f"{name} {(-1) ** i:2}  1 {(-1) ** (i // 6):2}" for i, name in enumerate(FILES)]
    (file := root / "attributes.txt").write_text("\n".join([str(N), "Bald Male Young ", *lines]))
    data = quietly(from_csv, file, label_column=["Bald", "Young"])
    assert data.frame["label"].tolist()[5:8] == [["Young"], ["Bald"], []]
    file.write_text("\n".join(f"{name} {i % 2 + 5} 2 {i % 2}" for i, name in enumerate(FILES)))
    assert "label_column=1" in refusal(from_csv, file)
    assert quietly(from_csv, file, label_column=1).classes == ["5", "6"]
    assert quietly(from_csv, file, sep=" ", label_column=1).classes == ["5", "6"]


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize(("sep", "joiner"), [(",", ";"), (";", ","), (",", "|"), ("\t", ",")])
def test_the_separator_inside_labels_is_not_the_tables(root, header, sep, joiner):
    tags = [list("123456"), list("234567")] * 6
    frame = pd.DataFrame({"file": FILES, "tags": map(joiner.join, tags)})
    frame.to_csv(file := root / "joined.csv", sep=sep, header=header, index=False)
    assert quietly(from_csv, file, label_sep=joiner).frame["label"].tolist() == tags


def test_odd_names_and_labels_stay_as_written(tmp_path):
    files = [f"scan.jpg copy {i}.jpg" for i in range(N)]
    frame = pd.DataFrame({"file": files, "label": ["[old]", "[new]"] * 6})
    frame.to_csv(file := write(tmp_path, *files) / "labels.csv", index=False)
    assert quietly(from_csv, file).frame["label"].tolist() == frame["label"].tolist()
