import gzip
import struct

import numpy as np
import pytest

import onert_train as ot
from onert_train.data import load_data, load_validation
from onert_train.ir import FLOAT32, INT32, Graph, Operand, TensorType
from onert_train.ir.errors import DataError, OptionError
from onert_train.model.model import Model
from onert_train.ops.movement import Transpose

X = np.random.default_rng(0).integers(0, 256, (10, 4, 5), np.uint8)
Y = np.arange(10, dtype=np.uint8) % 3


def model_of(inputs, outputs, dtype=FLOAT32):
    """Readers look only at a model's inputs and outputs, given here as names and sample shapes."""
    operands = [Operand(TensorType(dtype, (1, *shape)), name=name) for name, shape in inputs.items()]
    operands += [Operand(TensorType(FLOAT32, (1, *shape)), name=name) for name, shape in outputs.items()]
    indices = tuple(range(len(operands)))
    return Model(
        "model", Graph(tuple(operands), (), indices[: len(inputs)], indices[len(inputs) :]), (), None
    )


MODEL = model_of({"serving_default_pixels:0": (4, 5, 1)}, {"scores": (3,)})


@pytest.fixture
def npz(tmp_path):
    def npz(**arrays):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.npz"
        np.savez(path, **arrays)
        return path

    return npz


def write_idx(path, array):
    content = struct.pack(f">2xBB{array.ndim}I", 8, array.ndim, *array.shape) + array.tobytes()
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)


def assert_holds(dataset, x, y):
    np.testing.assert_array_equal(dataset.x[0][:], x[..., None].astype(np.float32), strict=True)
    np.testing.assert_array_equal(dataset.y[0][:], y.astype(np.int32), strict=True)


@pytest.mark.parametrize(
    "keys",
    [
        "x y",
        "X Y",
        "images labels",
        "data target",
        "x_data y_data",
        "x0 y0",
        "arr_0 arr_1",
        "x_test y_test",
        "pixels scores",
        "serving_default_pixels:0 y",
    ],
)
def test_keys_that_people_use(npz, keys):
    train, test = load_data(npz(**dict(zip(keys.split(), (X, Y), strict=True))), MODEL)
    assert_holds(train, X, Y)
    assert test is None


@pytest.mark.parametrize(
    "keys",
    [
        "x_train y_train x_test y_test",
        "train_images train_labels val_images val_labels",
        "x y x_val y_val",
        "trainX trainY testX testY",
        "pixels_train scores_train pixels_test scores_test",
    ],
)
def test_a_test_set_in_the_same_file(npz, keys):
    path = npz(**dict(zip(keys.split(), (X[:7], Y[:7], X[7:], Y[7:]), strict=True)))
    train, test = load_data(path, MODEL)
    assert_holds(train, X[:7], Y[:7])
    assert_holds(test, X[7:], Y[7:])
    assert_holds(load_validation(path, MODEL), X[7:], Y[7:])


def test_unrelated_arrays_are_never_read(npz):
    train, _ = load_data(npz(x=X, y=Y, x_mean=X[0], label_names=np.array([{}, {}])), MODEL)
    assert_holds(train, X, Y)


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_mnist_file_names(tmp_path, suffix):
    for part, rows in (("train", slice(7)), ("t10k", slice(7, None))):
        write_idx(tmp_path / f"{part}-images-idx3-ubyte{suffix}", X[rows])
        write_idx(tmp_path / f"{part}-labels-idx1-ubyte{suffix}", Y[rows])
    write_idx(tmp_path / "train-labels-idx1-ubyte.gz", Y[:7])
    (tmp_path / "train-labels.txt").write_text("notes")
    images, labels = (
        tmp_path / f"train-images-idx3-ubyte{suffix}",
        tmp_path / f"train-labels-idx1-ubyte{suffix}",
    )
    for path, given in ((tmp_path, None), (images, None), (images, labels)):
        train, test = load_data(path, MODEL, labels=given)
        assert_holds(train, X[:7], Y[:7])
        assert_holds(test, X[7:], Y[7:])

    train, test = load_data(tmp_path / f"t10k-images-idx3-ubyte{suffix}", MODEL)
    assert_holds(train, X[7:], Y[7:])
    assert test is None

    np.save(tmp_path / "other.npy", 2 - Y[:7])
    train, test = load_data(images, MODEL, labels=tmp_path / "other.npy")
    assert_holds(train, X[:7], 2 - Y[:7])
    assert test is None


def test_two_data_sets_in_a_folder_are_kept_apart(tmp_path):
    for family, y in (("digits", Y), ("letters", 2 - Y)):
        np.save(tmp_path / f"{family}-images.npy", X)
        np.save(tmp_path / f"{family}-labels.npy", y)
    assert_holds(load_data(tmp_path / "letters-images.npy", MODEL)[0], X, 2 - Y)
    with pytest.raises(DataError, match="cannot tell which"):
        load_data(tmp_path, MODEL)


def test_labels_from_another_file(tmp_path, npz):
    np.save(tmp_path / "photos.npy", X)
    np.save(tmp_path / "labels.npy", Y)
    with pytest.raises(DataError, match="`labels"):
        load_data(tmp_path / "photos.npy", MODEL)
    for labels in (tmp_path / "labels.npy", npz(anything=Y), npz(y=Y, notes=X)):
        assert_holds(load_data(tmp_path / "photos.npy", MODEL, labels=labels)[0], X, Y)


@pytest.mark.parametrize("keys", ["x0 x1 y0 y1", "y x b a"])
def test_several_inputs_and_outputs(npz, keys):
    model = model_of({"y": (20,), "x": (1,)}, {"b": (3,), "a": (1,)})
    real = np.linspace(0, 1, 10)
    train, _ = load_data(
        npz(**dict(zip(keys.split(), (X, real, Y, -real), strict=True))), model, scale=0.5, offset=-1
    )
    expected = [X.reshape(10, 20) * 0.5 - 1, real[:, None], Y, -real[:, None]]
    for samples, values in zip(train.x + train.y, expected, strict=True):
        assert samples.shape == values.shape
        np.testing.assert_allclose(samples[:], values, rtol=1e-6)


def test_batches_are_converted_and_the_file_is_not(npz):
    stored = np.asfortranarray(X[:, None].astype(">i2"))
    train, _ = load_data(npz(x=stored, y=Y[:, None].astype(float)), MODEL, scale=1 / 255)
    batch = train.x[0][np.array([7, 2, 2])]
    np.testing.assert_allclose(batch, X[[7, 2, 2], ..., None] / 255, rtol=1e-6)
    assert (batch.dtype, batch.flags.c_contiguous) == (np.float32, True)
    assert train.x[0].stored.dtype == stored.dtype
    np.testing.assert_array_equal(train.y[0][2:5], Y[2:5].astype(np.int32), strict=True)


def test_integer_inputs_stay_integers(npz):
    model, path = model_of({"tokens": (4, 5)}, {"scores": (3,)}, INT32), npz(x=X.astype(">i4"), y=Y)
    np.testing.assert_array_equal(load_data(path, model)[0].x[0][:], X.astype(np.int32), strict=True)
    with pytest.raises(OptionError, match="float inputs"):
        load_data(path, model, scale=2)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": X, "b": Y}, "cannot find the inputs .* 'a', 'b'"),
        ({"x_train": X, "y_test": Y}, "cannot find the labels"),
        ({"x": X, "images": X, "y": Y}, "cannot tell which"),
        ({"x0": X, "x1": X, "y": Y}, "only 1 input"),
        ({"x": X, "y": Y[:9]}, "10 samples, but y in .* has 9"),
        ({"x": X.transpose(0, 2, 1), "y": Y}, "another order"),
        ({"x": X.reshape(10, 20), "y": Y}, "order of the values is unknown"),
        ({"x": X[0], "y": Y}, "single sample"),
        ({"x": X, "y": np.eye(4)[Y]}, r"needs values of shape \[3\]"),
        ({"x": X, "y": Y + 1}, "sample 2 has label 3.* count from 1"),
        ({"x": X, "y": Y - 1.0}, "label -1"),
        ({"x": X, "y": Y / 2}, "label 0.5"),
        ({"x": X, "y": Y * np.nan}, "label nan"),
        ({"x": X, "y": Y.astype(np.int64) + 2**32}, "3 classes"),
    ],
)
def test_refusals_name_the_cause(npz, arrays, message):
    with pytest.raises(DataError, match=message):
        load_data(npz(**arrays), MODEL)


def test_one_hot_labels_have_class_numbers(npz):
    assert load_data(npz(x=X, y=np.eye(3)[Y]), MODEL)[0].class_numbers().tolist() == Y.tolist()
    assert load_data(npz(x=X, y=1 - np.eye(3)[Y]), MODEL)[0].class_numbers() is None


def test_class_maps_for_an_output_with_its_channels_first(npz):
    net = ot.Builder()
    model = net.finish(net.conv2d(net.input([1, 4, 5, 1]), 3, 1).apply(Transpose((0, 3, 1, 2))))
    np.testing.assert_array_equal(load_data(npz(x=X, y=X % 3), model)[0].y[0][:], X % 3)
    with pytest.raises(DataError, match="has 3 classes"):
        load_data(npz(x=X, y=X % 4), model)


def test_channels_first_is_refused(npz):
    model = model_of({"image": (8, 8, 3)}, {"scores": (3,)})
    with pytest.raises(DataError, match=r"\[3, 8, 8\].*\[8, 8, 3\].*channels first"):
        load_data(npz(x=np.zeros((10, 3, 8, 8)), y=Y), model)


def test_a_split_is_seeded_disjoint_and_keeps_pairs(npz):
    numbers = np.arange(50.0)
    data, _ = load_data(npz(x=numbers, y=-numbers), model_of({"a": (1,)}, {"b": (1,)}))
    train, held = data.split(0.2, seed=1)
    assert 4 <= held.size <= 16
    assert sorted([*train.x[0][:].flat, *held.x[0][:].flat]) == list(numbers)
    np.testing.assert_array_equal(held.y[0][:], -held.x[0][:])
    np.testing.assert_array_equal(data.split(0.2, seed=1)[1].x[0][:], held.x[0][:])
    assert not np.array_equal(data.split(0.2, seed=2)[1].x[0][:], held.x[0][:])
    assert set(held.split(0.5)[0].x[0][:].flat) < set(held.x[0][:].flat)
    with pytest.raises(OptionError, match="cannot hold out"):
        data.split(0.999)
