"""Each kind of table that people save is read as they meant it, or refused with its line and a fix."""

import gzip
import os
import tempfile
import tracemalloc

import numpy as np
import pytest

from onert_train.data import rows
from onert_train.data.tables import is_table, read_table, text
from onert_train.files.pages import mapping_of
from onert_train.ir.errors import DataError, FileError, OptionError

HEADER = "a,b,label\n"
ROWS = "0.5,-2,walk\n1234.5,4,run\n5,6,walk\n"
PLAIN = HEADER + ROWS
EUROPEAN = PLAIN.replace(",", ";").replace(".", ",")
FEATURES = [[0.5, -2], [1234.5, 4], [5, 6]]


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "table.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, **options)

    return read


def labels_of(table):
    return [table.label_names[code] for code in table.labels]


SAME = {
    "plain": PLAIN,
    "no header": ROWS,
    "label first": "walk,0.5,-2\nrun,1234.5,4\nwalk,5,6",
    "tabs": PLAIN.replace(",", "\t"),
    "aligned with spaces": "  0.5  -2 walk\n1234.5  4 run \n  5  6 walk\n",
    "spaces and quotes": 'a, b, label\n0.5, -2, "walk"\n"1234.5", 4 , run \n5, 6, " walk"\n',
    "decimal commas": EUROPEAN,
    "quoted decimal commas": HEADER + '"0,5",-2,walk\n"1234,5",4,run\n5,6,walk\n',
    "thousands commas": PLAIN.replace("1234.5", '"1,234.5"'),
    "thousands points": EUROPEAN.replace("1234", "1.234"),
    "thousands spaces": EUROPEAN.replace("1234", "1\u202f234"),
    "typographic minus": PLAIN.replace("-", "\u2212"),
    "brackets": PLAIN.replace("-2", "(2)"),
    "trailing minus": PLAIN.replace("-2", "2-"),
    "full-width digits": PLAIN.replace("0.5", "\uff10\uff0e\uff15"),
    "byte order mark": "\ufeff" + ROWS,
    "utf-16": PLAIN.encode("utf-16"),
    "unmarked utf-16": PLAIN.encode("utf-16-le"),
    "utf-32": PLAIN.encode("utf-32"),
    "gzip": gzip.compress(PLAIN.encode()),
    "crlf": PLAIN.replace("\n", "\r\n"),
    "cr": PLAIN.replace("\n", "\r"),
    "sep line": "sep=;\n" + EUROPEAN,
    "titles": "Run 7, March\n\nRate:,100\nSensors,2,\n" + PLAIN,
    "title without header": "Run 7,,\n" + ROWS,
    "units": HEADER + "m/s,kg,\n" + ROWS,
    "group names": "motion,motion,\n" + PLAIN,
    "empty rows": PLAIN.replace("\n", "\n,,\n \n\n"),
    "empty columns": "".join(f",{line},,\n" for line in PLAIN.splitlines()),
    "comments": '# a 5," disk\n' + PLAIN.replace("5,6", "#7,8,run\n# later\n5,6"),
    "savetxt header": "# " + PLAIN,
    "pandas index": ",a,b,label\n0,0.5,-2,walk\n1,1234.5,4,run\n2,5,6,walk\n",
    "pandas index, read back": "Unnamed: 0,a,b,label\n7,0.5,-2,walk\n1,1234.5,4,run\n2,5,6,walk\n",
    "pandas numbers": "0,1,2\n" + ROWS,
    "numbers for names": "400,410,class\n" + ROWS,
    "R row names": HEADER + "1,0.5,-2,walk\n2,1234.5,4,run\n3,5,6,walk\n",
    "footer": PLAIN + "Total,8,\n\nExported on 3 May\n",
    "total as a label": PLAIN + "1240,8,Total\n",
    "joined files": PLAIN.replace("5,6", "\ufeff" + HEADER + "5,6"),
    "label case": PLAIN.replace("-2,walk", "-2,Walk"),
    "label period": PLAIN.replace("6,walk", "6,walk."),
    "remarks": "a,b,kind,Remarks\n0.5,-2,walk,ok\n1234.5,4,run\n5,6,walk,\n",
    "times": "time,a,b,kind\n" + "".join(f"2024-05-01 09:00:00.5,{row}\n" for row in ROWS.split()),
    "total under times": "at,a,b,move\n"
    + "".join(f"9:00,{row}\n" for row in ROWS.split())
    + "Total,1240,8\n",
    "named months": "date,a,b,move\n" + "".join(f"1 March 2024,{row}\n" for row in ROWS.split()),
    "long preamble": "# gain 2, 4\n" * 250 + EUROPEAN,
    "code fence": f"```csv\n{PLAIN}```\n",
}


@pytest.mark.parametrize("kind", SAME)
def test_reads_the_same_table(read, kind):
    table = read(SAME[kind])
    assert table.features.dtype == np.float32
    assert table.features.tolist() == FEATURES
    assert labels_of(table) == ["walk", "run", "walk"]


REFUSED = [
    ("", "is empty"),
    (HEADER, "no rows of numbers"),
    (PLAIN + "1,2,run,4\n", "line 5: .* 4 value.* 3 columns"),
    (PLAIN + "1\n", "line 5: column 1 .* has no value"),
    (PLAIN + "1,2\n", "line 5: the label in column 2 .* is missing"),
    (PLAIN + "1,2,NaN\n", "line 5: .*'NaN', which marks a missing value"),
    (PLAIN + "1,,run\n", r"line 5: column 1 \('b'\) has no value"),
    (PLAIN + "1,nan,run\n", "line 5: column 1 .*'nan'"),
    (PLAIN + "#N/A,1,run\n", "line 5: column 0 .*'#N/A'"),
    (PLAIN + "1,1e39,run\n", "line 5: .*too large for float32"),
    (PLAIN + "1,1_0,run\n", "line 5: .*'1_0', which is not a number"),
    (PLAIN + "1,12%,run\n", "line 5: .*ignore_columns=.1"),
    (PLAIN + '1,2,"run\n3,4,run\n', "line 5: a quote is opened"),
    (PLAIN + "Second day\n" + ROWS, "line 5: .*'Second day'"),
    (EUROPEAN + "1.5;2;run\n", "line 5: .*'1.5', but the decimal mark is a comma"),
    ("1.234;walk\n2;run\n", "line 1: '1.234' could be 1.234 or 1234.*`decimal"),
    ('1,walk\n"1,234",run\n', "line 2: '1,234' could be 1234 or 1.234"),
    ("0.5,2o,jump\n" + ROWS, "line 1: '2o' .*`header.*header=False"),
    ("0.5,2o,run\n" + ROWS, "line 1: column 1 holds '2o'"),
    ("n/a,n/a,jump\n" + ROWS, "line 1: column 0 holds 'n/a'"),
    ("0.5,2\n" + ROWS, "line 1: the label .* is missing"),
    ("0,1,2\n1,0,1\n0,0,1\n", "line 1: .*numbers of the columns.*header=False"),
    ("400,410,kind\n" + ROWS * 5, "line 1: .*'kind', as in no other row.*`header"),
    (HEADER + "0,5,2,5,walk\n1,5,3,5,run\n", "line 1: the header names 3 columns.* 5"),
    ("a,price,label\n1,$2.50,walk\n", "line 2: column 1 .*not a number"),
    ("1,2,0\n3,4,1\n", "which column .* `label_column`. .* 0 to 2"),
    ("x,y,z,kind\n1,2,3,0\n", "`label_column`. Give one of 'x', 'y', 'z', 'kind'"),
    ("2024-05-01,1,0\n2024-05-02,2,1\n", "`label_column"),
    ("ann,1,walk\nbob,2,run\n", "could be column 0 or column 2"),
    ("a,label\n1,0\n2,1\n3,l\n4,0\n", "line 4: .*'l', but the other labels are numbers"),
    ("walk,1\n#walk,2\nrun,3\n", "line 2: .*a class or a comment"),
    ("1,,walk\n" * 300 + "1,2,run\n", "line 301: column 1 holds '2', but is empty in the first rows"),
]


@pytest.mark.parametrize(("content", "message"), REFUSED, ids=[message for _, message in REFUSED])
def test_refuses_with_the_cause(read, content, message):
    with pytest.raises(DataError, match=message):
        read(content)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ((PLAIN + "1,2,café\n").encode("cp1252"), "line 5: .*`encoding"),
        (gzip.compress(PLAIN.encode())[:-9], "cut short"),
    ],
    ids=["cp1252", "gzip"],
)
def test_refuses_what_it_cannot_decode(read, content, message):
    with pytest.raises(FileError, match=message):
        read(content)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"encoding": "hex"}, "`encoding"),
        ({"delimiter": "ab"}, "`delimiter"),
        ({"decimal": ";"}, "`decimal"),
        ({"label_column": "kind"}, "no column named 'kind'.*'a', 'b', 'label'"),
        ({"label_column": -4}, "no column -4"),
        ({"label_column": 2, "ignore_columns": ["label"]}, "take it out of `ignore_columns"),
        ({"ignore_columns": [0, 1]}, "no column left"),
        ({"header": False}, "line 1: column 0 holds 'a'"),
    ],
)
def test_refuses_options_that_do_not_fit(read, options, message):
    with pytest.raises((OptionError, DataError), match=message):
        read(PLAIN, **options)


def test_options_settle_what_the_file_leaves_open(read):
    assert read("1.234;a\n", decimal=",").features.tolist() == [[1234]]
    assert read("1,250;a\n", decimal="comma").features.tolist() == [[1.25]]
    assert read("1:a\n", delimiter=":").label_names == ("a",)
    assert read("1,é\n".encode("cp1252"), encoding="cp1252").label_names == ("é",)
    assert len(read("0,1,2\n1,0,1\n", header=False, label_column=-1).features) == 2
    assert read("7,8,9\n1,0,1\n", header=True, label_column=0).feature_names == ("8", "9")


def test_a_late_number_settles_the_decimal_mark(read):
    table = read("1,250;a\n" + "1;b\n" * 300 + "0,5;a\n")
    assert table.features[[0, -1], 0].tolist() == [1.25, 0.5]


@pytest.mark.parametrize("column", ["Kind", " kind", 2, "2", -2, "-2"])
def test_columns_go_by_name_or_position(read, column):
    table = read(
        "time,a,Kind,notes\n9:00,1,7,ok\n9:01,2,8\n", label_column=column, ignore_columns=["notes", 0]
    )
    assert (table.feature_names, table.numeric_labels.tolist()) == (("a",), [7, 8])


def test_finds_the_label_column(read):
    assert read("x,y,z,activity\n1,2,3,sit\n").label_names == ("sit",)
    assert read("x1,x2,Y\n1,2,0.5\n").numeric_labels.tolist() == [0.5]
    assert read("a,worn\n1,True\n2,False\n").label_names == ("False", "True")
    assert read("on,kind\nTRUE,sit\nfalse,run\n1,run\n").features.tolist() == [[1], [0], [1]]


def test_details_above_two_columns_are_not_data(read):
    assert read("Rate,100\nlabel,a\nsit,1\nrun,2\n").features.tolist() == [[1], [2]]


def test_rows_may_start_with_a_hash(read):
    assert read("id,a,label\n#1,2,sit\n#2,3,run\n", ignore_columns=["id"]).features.tolist() == [[2], [3]]
    assert read("#,a,label\n1,2,sit\n2,3,run\n").feature_names == ("a",)


def test_reads_without_labels(read):
    table = read("level\n1.5\n2\n", has_labels=False)
    assert (table.features.tolist(), table.labels, table.label_names) == ([[1.5], [2]], None, ())
    assert read(PLAIN, has_labels=False, label_column="label").features.tolist() == FEATURES


@pytest.mark.parametrize(
    ("labels", "names"),
    [
        (["10", "1.0", "2", "1", "-1"], ("-1", "1", "2", "10")),
        (["c10", "c2", "B", "a"], ("a", "B", "c2", "c10")),
        (["cafe\u0301", "café", "CAFÉ"], ("café",)),
        (["a", "A", "0", "a", "A"], ("0", "A", "a")),
        (["a\u00a0b", "a b", "\x1b[32ma b\x1b[0m"], ("a b",)),
        (["None", "fist"], ("fist", "None")),
        (["good", "average", "good", "average"], ("average", "good")),
        (["#f00", "#0f0"], ("#0f0", "#f00")),
    ],
)
def test_names_the_classes(read, labels, names):
    table = read("label,a\n" + "".join(f"{label},1\n" for label in labels))
    assert (table.label_names, len(table.labels)) == (names, len(labels))


def test_describes_what_it_found_and_keeps_lines(read):
    table = read("Run 7\n" + EUROPEAN + '\n1;2;"Run"\n3;4;"sit\nstill"\n5;6;run\nTotal;9\n')
    assert [table.line_of(row) for row in range(6)] == [3, 4, 5, 7, 8, 10]
    assert table.description == (
        "semicolon-separated, decimal comma, header on line 2; labels in column 2 ('label'), by its name; "
        "skipped lines 1, 11; label 'Run' (line 7) read as 'run'"
    )


def test_knows_tables_by_name(tmp_path):
    assert all(is_table(tmp_path / name) for name in ("a.CSV", "a.tsv.gz", "a.txt"))
    assert not any(is_table(tmp_path / name) for name in ("a.npy", "a.gz", "csv"))
    with pytest.raises(FileError, match=r"cannot read .*a\.csv"):
        read_table(tmp_path / "a.csv")


def test_many_distinct_numbers_get_no_names(read, monkeypatch):
    monkeypatch.setattr(text, "_BLOCK_CHARACTERS", 100)
    monkeypatch.setattr("onert_train.data.tables.labels._MOST_NAMED_NUMBERS", 20)
    content = "a,target\n" + "".join(f"1,{at / 4}\n" for at in range(100))
    table = read(content)
    assert (table.labels, table.label_names) == (None, ())
    assert table.numeric_labels.tolist() == [at / 4 for at in range(100)]
    with pytest.raises(DataError, match=r"line 102: .*'high'"):
        read(content + "1,high\n")


def test_memory_does_not_grow_with_the_rows(read, monkeypatch):
    monkeypatch.setattr(text, "_BLOCK_CHARACTERS", 1 << 12)
    monkeypatch.setattr(rows, "SMALL_BYTES", 1 << 11)
    monkeypatch.setattr(rows, "_CHUNK_ELEMENTS", 1 << 8)
    peaks = []
    for repeats in (500, 5000):
        content = (ROWS * repeats).encode()
        tracemalloc.start()
        table = read(content)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert mapping_of(table.features) is not None
        assert (table.features[-3:].tolist(), table.line_of(3 * repeats - 1)) == (FEATURES, 3 * repeats)
    assert peaks[1] < peaks[0] + 50_000


def test_a_full_disk_names_a_way_forward(read, monkeypatch):
    def full(**_):
        raise OSError(28, os.strerror(28))

    monkeypatch.setattr(rows, "SMALL_BYTES", 16)
    monkeypatch.setattr(tempfile, "TemporaryFile", full)
    with pytest.raises(FileError, match=r"No space left.*TMPDIR"):
        read(PLAIN)
