import pytest

import onert_train as ot
from onert_train.data import find_classes, load_data
from onert_train.data.source import open_source
from tests.data.test_images import Image, model_of, shades

PETS = ("cat", "dog")


@pytest.fixture
def photos(tmp_path):
    def photos(names, **tables):
        """Each image is of one shade: its position among the names. A folder's name stands for one image."""
        for shade, name in enumerate(names.split()):
            path = tmp_path / "photos" / (name if "." in name else f"{name}/1.png")
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.new("L", (2, 2), shade).save(path, "PNG")
        for name, text in tables.items():
            (tmp_path / "photos" / f"{name}.csv").write_text(text)
        return tmp_path / "photos"

    return photos


def read(root, **options):
    """Returns each part as {shade: class}."""
    parts = load_data(root, model_of(), **options)
    return [
        part and dict(zip(shades(part), [part.classes[y] for y in part.y[0][:]], strict=True))
        for part in parts
    ]


@pytest.mark.parametrize(
    "names",
    [
        "training_set/cat training_set/dog test_set/dog single_prediction",
        "seg_train/seg_train/cat seg_train/seg_train/dog seg_test/seg_test/dog seg_pred/seg_pred",
        "pets/v2/train2017/cat pets/v2/train2017/dog pets/v2/val2017/Dog __MACOSX/pets/cat",
        "TrainImages/cat TrainImages/dog devset/dog/2024 testdata/cat",
        "train/cat train/dog test/dog val/images",
        "train/cat train/dog eval/dog train_augmented/cat copy/train/cat",
        "cat/train dog/train dog/test",
        "cat dog val/dog",
    ],
)
def test_splits(photos, names):
    assert read(photos(names)) == [{0: "cat", 1: "dog"}, {2: "dog"}]


@pytest.mark.parametrize("rest", ["test1", "test/unknown", "test1/test1", "unlabelled"])
def test_unlabelled_images_are_not_held_out(photos, rest):
    assert read(photos(f"train/cat train/dog {rest}")) == [{0: "cat", 1: "dog"}, None]


@pytest.mark.parametrize(
    ("names", "classes"),
    [
        ("bus/2023 car train/steam train/diesel", ("bus", "car", "train")),
        ("bullet_train/a freight_train/a test_tube", ("bullet_train", "freight_train", "test_tube")),
        ("negative_test positive_test", ("negative_test", "positive_test")),
        (
            "cooking reading resting testing training",
            ("cooking", "reading", "resting", "testing", "training"),
        ),
        ("pets/cat pets/dog cover.png", PETS),
        ("cat dog pets/cat pets/dog", PETS),
        ("cat/2023", ("cat",)),
        ("train/cat", ("cat",)),
        ("Cat cat/1.png cat/2.png dog", PETS),
        ("caf\u00e9 cafe\u0301 tea", ("caf\u00e9", "tea")),
        ("A a", ("A", "a")),
    ],
)
def test_classes(photos, names, classes):
    assert find_classes(photos(names)) == classes


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("train test", "no classes"),
        ("images masks", "no classes"),
        ("train_cat train_dog test_cat test_dog", "several folders to train on"),
        ("train/cat train/dog later/cat later/dog", "`validation"),
    ],
)
def test_a_doubtful_layout_is_refused(photos, names, message):
    with pytest.raises(ot.Error, match=message):
        find_classes(photos(names))


@pytest.mark.parametrize(
    "text",
    [
        "file,label\n001.jpg,cat\n002.jpg,dog\n",
        "002.JPG;dog\n001.png;cat\n",
        "My pets\n\nid\tkind\n1\tcat\n2\tdog\n",
        ",path,width,Class\n1,C:\\photos\\all\\002.jpg,2,dog\n2,./all/001.jpg,2,cat\n",
        "filename, cat, dog\n001.jpg, 1, 0\n002.jpg, 0, 1\n",
        "By,Ann\nfile,label,width\n,,cm\n001.jpg,cat,2\n002.jpg,dog,3\n",
        "cat 001\ndog 002\ndog 002\n",
    ],
)
def test_a_table_of_labels_is_given_or_found(photos, text):
    root, wanted = (
        photos("all/001.jpg all/002.jpg all/unlisted.jpg", labels=text),
        [{0: "cat", 1: "dog"}, None],
    )
    assert read(root) == read(root / "all") == read(root, labels=root / "labels.csv") == wanted


def test_tables_for_splits(photos):
    train, test = "id,label\n0,cat\n1,dog\n", "id,label\n0,dog\n"
    root = photos("train/0.png train/1.png test/0.png", train=train, test="id\n0\n", sample_submission=test)
    assert read(root) == [{0: "cat", 1: "dog"}, None]
    (root / "test/_classes.csv").write_text(test)
    assert read(root) == [{0: "cat", 1: "dog"}, {2: "dog"}]


def test_columns_of_splits_and_groups(photos):
    root = photos("a.png b.png c.png", all="a,cat,train,x\nb,dog,train,x\nc,dog,val,y\n")
    with pytest.raises(ot.Error, match="`label_column"):
        read(root)
    assert read(root, labels=root / "all.csv", label_column=1) == [{0: "cat", 1: "dog"}, {2: "dog"}]
    source = open_source(root, model_of(), {"group_column": 3}, labels=root / "all.csv")
    assert source.main.inputs(model_of(), source.preprocessing).groups.tolist() == [0, 0]


@pytest.mark.parametrize(
    ("row", "message"), [("z.png,cat", "line 1: there is no image"), ("c.png,", "no label")]
)
def test_a_bad_row_stops_the_run_or_is_skipped(photos, row, message):
    root = photos("a.png b.png c.png", labels=f"{row}\na.png,cat\nb.png,dog\n")
    with pytest.raises(ot.Error, match=f"(?s)`skip_bad.*{message}"):
        read(root)
    assert read(root, skip_bad=True) == [{0: "cat", 1: "dog"}, None]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x/a.png,cat\nx/a.png,dog\n", "'cat' on line 1"),
        ("a.png,cat\n", "could be"),
        ("b,cat\n", "no column"),
    ],
)
def test_a_doubtful_table_is_refused(photos, text, message):
    root = photos("x/a.png y/a.png", labels=text)
    with pytest.raises(ot.Error, match=message):
        read(root, labels=root / "labels.csv")


def test_folders_are_classes_unless_a_table_contradicts_them(photos):
    root = photos("cat/a.png cat/b.png dog/c.png", labels="a,0\nb,0\nc,1\n")
    assert find_classes(root) == PETS
    with pytest.raises(ot.Error, match="add `labels"):
        find_classes(photos("", labels="a,0\nb,1\nc,1\n"))


def test_what_is_left_out_is_not_among_the_cautions(photos):
    root = photos("cat dog dog/private.pdf dog/broken.png loose.png")
    (root / "dog/broken.png").write_text("")
    source = open_source(root, model_of(), {"skip_bad": True})
    inputs = source.main.inputs(model_of(), source.preprocessing)
    assert all(name in "".join(inputs.skipped) for name in ("private.pdf", "broken.png", "loose.png"))
    assert (inputs.cautions, inputs.x[0].origin) == ([], "photos")
