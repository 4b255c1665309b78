"""Tables in other files than one CSV: workbooks, Parquet, JSON, DataFrames, folders and zips."""

import datetime
import gc
import json
import sys
import tempfile
import zipfile
from dataclasses import replace

import numpy as np
import openpyxl
import pandas as pd
import pytest

import onert_train as ot
from onert_train.data import find_classes, load_data, load_inputs, load_validation
from tests.data.test_classes import model_of
from tests.data.test_images import Image
from tests.data.test_images import model_of as image_model

X = [[0.5, -2], [1.25, 4], [5, 6], [7, 1]]
NAMES = ["walk fast", "run", "sit", "run"]
FRAME = pd.DataFrame(X, columns=["a", "b"]).assign(label=NAMES)
MODEL = model_of(classes=("sit", "walk fast", "run"))
PAIRS = list(zip(X, [1, 2, 0, 2], strict=True))


def pairs(data):
    return list(zip(data.x[0][:].tolist(), data.y[0][:].tolist(), strict=True))


@pytest.fixture
def folder(tmp_path):
    def folder(files):
        for name, content in files.items():
            path = tmp_path / "data" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(content if isinstance(content, str) else content.to_csv(index=False))
        return tmp_path / "data"

    return folder


def workbook(path, **sheets):
    book = openpyxl.Workbook()  # Its first sheet stays empty.
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def dated_workbook(path):
    rows = [[datetime.datetime(2024, 3, 1, 9, at), *row] for at, row in enumerate(FRAME.to_numpy().tolist())]
    workbook(path, About=[["Recorded in", 2024]], Log=[["Run 7"], [], ["when", *FRAME], *rows])


def shuffled_keys(path):
    rows = [{"p": {"a": a, "b": b}, "label": name} for (a, b), name in zip(X, NAMES, strict=True)]
    rows[2] = {"label": "sit", "p": {"b": 6, "a": 5}}
    path.write_text("\n\n".join(map(json.dumps, rows)))


WRITERS = {
    "a.xlsx": FRAME.to_excel,
    "dated.XLSX": dated_workbook,
    "text.xlsx": lambda path: FRAME.assign(a=["0,5", 1.25, 5, 7]).to_excel(path),
    "a.parquet": FRAME.set_index(pd.Index([9, 3, 4, 1])).to_parquet,
    "lists.parquet": pd.DataFrame({"x": X, "label": NAMES}).to_parquet,
    "a.jsonl": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "a.jsonl.gz": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "a.json": lambda path: FRAME.to_json(path, orient="records", indent=1),
    "nested.ndjson": shuffled_keys,
    "a.dat": FRAME.to_csv,
    "log": FRAME.to_csv,
    "a.csv.zip": FRAME.to_csv,
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_kind_of_file_gives_the_same_samples(tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert pairs(load_data(str(tmp_path / name), MODEL)[0]) == PAIRS


def test_several_sheets_need_a_choice(tmp_path):
    rows = [list(FRAME), *FRAME.to_numpy().tolist()]
    path = workbook(tmp_path / "a.xlsx", Old=[*rows, [1, None, "run"]], New=rows)
    assert pairs(load_data(path, MODEL, sheet="new")[0]) == PAIRS
    for sheet, message in (None, "'Old', 'New'.*`sheet"), ("Old", "row 6: column 1"), ("x", "no sheet 'x'"):
        with pytest.raises(ot.Error, match=message):
            load_data(path, MODEL, sheet=sheet)


@pytest.mark.parametrize("name", ["a.xlsx", "a.parquet", "a.csv.zip"])
def test_a_file_that_is_cut_short(tmp_path, name):
    WRITERS[name](path := tmp_path / name)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(ot.Error, match="damaged"):
        load_data(path, MODEL)


def test_parquet_names_its_extra(tmp_path, monkeypatch):
    FRAME.to_parquet(tmp_path / "a.parquet")
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(ot.Error, match=r"pip install 'onert-train\[parquet\]'"):
        load_data(tmp_path / "a.parquet", MODEL)


def test_a_broken_record_is_a_bad_row(folder):
    path = folder({"a.jsonl": FRAME.to_json(orient="records", lines=True) + '{"a": 1, "b'}) / "a.jsonl"
    with pytest.raises(ot.Error, match=r"row 5: .*invalid JSON.*`skip_bad"):
        load_data(path, MODEL)
    assert pairs(load_data(path, MODEL, skip_bad=True)[0]) == PAIRS


def test_a_data_frame_is_a_table():
    model = replace(MODEL, preprocessing={"columns": ["a", "b"]})
    assert pairs(load_data(FRAME[["label", "b", "a"]], model)[0]) == PAIRS
    for labels in FRAME.label, NAMES, np.array([1, 2, 0, 2]):
        assert pairs(load_data(FRAME[["b", "a"]], model, labels=labels)[0]) == PAIRS
    with pytest.raises(ot.Error, match=r"row 4: column 0 .*'nan'"):
        load_inputs(FRAME.replace(7, np.nan), model)


LABELS = {
    "named": "label\n" + "\n".join(NAMES),
    "bare": "\n".join(NAMES),
    "unnamed Series": "0\n1\n2\n0\n2\n",
    "with an index": FRAME.label.to_csv(),
    "one-hot": pd.get_dummies(FRAME.label).to_csv(index=False),
    "by id": "id,kind\n40,run\n10,walk fast\n30,sit\n20,run\n",
}


@pytest.mark.parametrize("kind", LABELS)
def test_labels_in_a_table_of_their_own(folder, kind):
    root = folder({"X.csv": FRAME[["a", "b"]].assign(id=[10, 20, 30, 40]), "y.csv": LABELS[kind]})
    assert pairs(load_data(root / "X.csv", MODEL, labels=root / "y.csv", ignore_columns=["id"])[0]) == PAIRS
    assert pairs(load_data(root, MODEL, ignore_columns=["id"])[0]) == PAIRS


def test_labels_of_their_own_stay_with_their_rows(folder):
    root = folder({"X.csv": "a,b\n1,2\n3,\n5,6\n", "y.csv": "sit\nsit\nrun\n", "more.csv": "1\n2\n1\n2\n"})
    data, _ = load_data(root / "X.csv", MODEL, labels=root / "y.csv", skip_bad=True)
    assert pairs(data) == [([1, 2], 0), ([5, 6], 2)]
    np.save(root / "x.npy", X[:3])
    assert load_data(root / "x.npy", MODEL, labels=root / "y.csv")[0].y[0][:].tolist() == [0, 0, 2]
    with pytest.raises(ot.Error, match=r"3 samples, but .* 4 rows"):
        load_data(root / "x.npy", MODEL, labels=root / "more.csv")


def rows_of(name, columns="ab"):
    return FRAME[FRAME.label == name][list(columns)]


FOLDERS = {
    "by class": {f"{name}.csv": rows_of(name, "ba" if name == "sit" else "ab") for name in NAMES},
    "numbered": {f"{name}_{at}.csv": FRAME[at : at + 1][["a", "b"]] for at, name in enumerate(NAMES)},
    "folders": {f"logs/{name}/{at}.csv": FRAME[at : at + 1][["a", "b"]] for at, name in enumerate(NAMES)},
    "days": {"monday.csv": FRAME[:2], "tuesday.csv": FRAME[2:], "about.txt": "Rate 100"},
    "competition": {"train.csv": FRAME, "test.csv": FRAME[["a", "b"]], "submission.csv": "id,label\n1,0"},
}


@pytest.mark.parametrize("kind", FOLDERS)
def test_a_folder_of_tables(folder, kind):
    train, held_out = load_data(folder(FOLDERS[kind]), MODEL)
    assert (sorted(pairs(train)), held_out) == (sorted(PAIRS), None)


@pytest.mark.parametrize(
    "files",
    [
        {"train.csv": FRAME, "val.csv": FRAME[1:2][["b", "label", "a"]]},
        {f"train/{name}.csv": rows_of(name) for name in NAMES} | {"test/Run.csv": rows_of("run")[:1]},
        {f"{name}_train.csv": rows_of(name) for name in NAMES} | {"run_test.csv": rows_of("run")[:1]},
        {"X_train.csv": FRAME[["a", "b"]], "y_train.csv": FRAME.label}
        | {"X_test.csv": FRAME[1:2][["a", "b"]], "y_test.csv": FRAME.label[1:2]},
    ],
)
def test_tables_for_training_and_testing(folder, files):
    train, held_out = load_data(folder(files), MODEL)
    assert (sorted(pairs(train)), pairs(held_out)) == (sorted(PAIRS), PAIRS[1:2])


def test_file_names_that_leave_the_classes_open(folder):
    with pytest.raises(ot.Error, match="folder of its name"):
        find_classes(folder(FOLDERS["numbered"]))


def test_tables_with_other_columns_are_not_joined(folder):
    with pytest.raises(ot.Error, match=r"sit\.csv has other columns"):
        load_data(folder({"run.csv": "a,b\n1,2\n", "sit.csv": "c,d\n1,2\n"}), MODEL)


def test_a_saved_encoding_is_only_for_tables_that_need_it(tmp_path):
    for encoding in "cp1252", "utf-8":
        (tmp_path / f"{encoding}.csv").write_text("a,b,label\n1,2,café\n3,4,thé\n", encoding)
    train, _ = load_data(tmp_path / "cp1252.csv", model_of(2), encoding="cp1252")
    model = model_of(2, classes=train.classes, preprocessing=train.preprocessing)
    for name, given in ("cp1252.csv", None), ("utf-8.csv", None), ("utf-8.csv", "cp1252"):
        assert pairs(load_validation(tmp_path / name, model, encoding=given)) == pairs(train)


@pytest.fixture
def zipped(tmp_path, monkeypatch):
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))

    def zipped(files):
        with zipfile.ZipFile(tmp_path / "data.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in files.items():
                archive.writestr(name, content)
        return tmp_path / "data.zip"

    return zipped


def test_a_zip_of_photos_leaves_nothing_behind(zipped, tmp_path):
    Image.new("RGB", (6, 4), "red").save(tmp_path / "red.png")
    red = (tmp_path / "red.png").read_bytes()
    path = zipped({"pets/cat/1.png": red, "pets\\dög\\1.png": red, "__MACOSX/pets/._cat": b"."})
    data, _ = load_data(path, image_model())
    assert data.classes == ("cat", "dög")
    gc.collect()
    assert not list((tmp_path / "scratch").iterdir())
    assert data.x[0][:].reshape(-1, 3).tolist() == [[255, 0, 0]] * 48


def test_a_zip_is_unpacked_within_bounds(zipped, tmp_path):
    assert pairs(load_data(zipped({"../../a.csv": FRAME.to_csv()}), MODEL)[0]) == PAIRS
    assert not (tmp_path / "a.csv").exists()
    with pytest.raises(ot.Error, match="500 times its size"):
        load_data(zipped({"a.csv": bytes(1 << 23)}), MODEL)
    with pytest.raises(ot.Error, match=r"data\.zip/a\.csv, line 3"):
        load_data(zipped({"a.csv": "a,b,label\n1,2,run\n1,,run\n"}), MODEL)


def test_notes_do_not_hide_a_zips_only_file(zipped, tmp_path):
    np.savez(tmp_path / "set.npz", x=X, y=NAMES)
    files = {"README.md": "Hello", "a/LICENSE": "Free", "a/b/set.npz": (tmp_path / "set.npz").read_bytes()}
    assert pairs(load_data(zipped(files), MODEL)[0]) == PAIRS


@pytest.mark.parametrize("above", ["", "Labels for March\n\n", "Made by,me\nVersion,2\n"])
def test_labels_below_a_title_are_matched_by_id_however_it_is_spelled(folder, above):
    labels = above + "id,label\n" + "".join(f"{at}.0,{NAMES[at]}\n" for at in (3, 1, 0, 2))
    root = folder({"a.csv": FRAME.assign(id=range(4))[["id", "a", "b"]], "b.csv": labels})
    assert pairs(load_data(root / "a.csv", MODEL, labels=root / "b.csv", ignore_columns=["id"])[0]) == PAIRS


def test_ids_are_no_labels(folder):
    root = folder({"a.csv": FRAME[["a", "b"]], "b.csv": "id\n0\n1\n2\n3\n"})
    with pytest.raises(ot.Error, match="only ids"):
        find_classes(root / "a.csv", labels=root / "b.csv")
