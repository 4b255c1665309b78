import struct
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import onert_train as ot
from onert_train.data import find_classes, load_data, load_inputs, load_validation
from onert_train.ir import FLOAT32, Graph, Operand, TensorType
from onert_train.ir.errors import DataError, FileError, OptionError
from onert_train.ir.quantization import Quantization
from onert_train.ir.types import UNKNOWN

Image = pytest.importorskip("PIL.Image")

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
GREY = PIXELS[..., 0]


def model_of(shape=(4, 6, 3), dtype=FLOAT32, quantization=None, **fields):
    x = Operand(TensorType(np.dtype(dtype), (1, *shape)), name="x", quantization=quantization)
    graph = Graph((x, Operand(TensorType(FLOAT32, (1, 2)), name="y")), (), (0,), (1,))
    return ot.Model("model", graph, (), None, **fields)


@pytest.fixture
def read(tmp_path):
    def read(image, model=None, name="a.png", saving=None, **reading):
        image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
        image.save(tmp_path / name, **saving or {})
        return load_inputs(tmp_path / name, model or model_of(), **reading)[0][:][0]

    return read


@pytest.fixture
def folder(tmp_path):
    def folder(*names):
        """Each picture is of one shade: its position among the names."""
        for shade, name in enumerate(names):
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            Image.new("L", (5 + shade, 5), shade).save(tmp_path / name, "PNG")
        return tmp_path

    return folder


def shades(data):
    return data.x[0][:][:, 0, 0, 0].tolist()


@pytest.mark.parametrize(
    ("orientation", "stored"),
    [
        (1, PIXELS),
        (2, PIXELS[:, ::-1]),
        (3, PIXELS[::-1, ::-1]),
        (4, PIXELS[::-1]),
        (5, PIXELS.transpose(1, 0, 2)),
        (6, np.rot90(PIXELS)),
        (7, PIXELS[::-1, ::-1].transpose(1, 0, 2)),
        (8, np.rot90(PIXELS, -1)),
    ],
)
def test_exif_orientation(read, orientation, stored):
    exif = Image.Exif()
    exif[0x0112] = orientation
    for name in "a.png", "a.tif":
        np.testing.assert_array_equal(read(stored, name=name, saving={"exif": exif}), PIXELS)
    np.testing.assert_array_equal(read(stored[..., 0], name="a.tif", saving={"exif": exif})[..., 0], GREY)


def test_orientation_among_damaged_tags(read):
    entries = struct.pack("<HHIIHHI4s", 0x112, 3, 1, 8, 0x11A, 2, 4, b"300")  # A resolution as text.
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)
    np.testing.assert_array_equal(read(np.rot90(PIXELS, -1), saving={"exif": exif}), PIXELS)
    np.testing.assert_array_equal(read(PIXELS, saving={"exif": b"Exif\0\0nonsense"}), PIXELS)


def test_sensor_values_in_16_bits(read, tmp_path):
    values, grey = GREY.astype(np.uint16) * 4 + 1, model_of((4, 6))
    with pytest.raises(DataError, match=r"16-bit.*`bit_depth=10"):
        read(values, grey, scale=1 / 255)
    for reading in {"bit_depth": 10, "scale": 1 / 255}, {"scale": 1 / 1023}:
        np.testing.assert_allclose(read(values, grey, **reading), values / 1023, rtol=1e-6)
    thermal = values + 7000
    np.testing.assert_allclose(read(thermal, grey, mean=7500, std=100), (thermal - 7500.0) / 100, rtol=1e-6)
    as_bytes = read(values, model_of((4, 6), np.uint8), bit_depth=10)
    np.testing.assert_array_equal(as_bytes, np.rint(values / 1023 * 255))
    with pytest.raises(FileError, match="more than `bit_depth=9"):
        read(values, grey, bit_depth=9)
    (tmp_path / "a.pgm").write_bytes(b"P5 6 4 1023\n" + values.astype(">u2").tobytes())
    np.testing.assert_allclose(load_inputs(tmp_path / "a.pgm", grey)[0][:][0], values / 1023 * 255, rtol=1e-6)


def test_a_dark_frame_is_read_at_the_training_images_depth(read, folder):
    root, dark = folder("a/1.png", "b/1.png"), GREY.astype(np.uint16)
    Image.fromarray(dark * 257).save(root / "b/2.png")
    train, _ = load_data(root, model_of())
    np.testing.assert_allclose(train.x[0][:][1:, ..., 2], [np.ones_like(GREY), GREY], rtol=1e-6)
    np.testing.assert_allclose(read(dark, model_of(preprocessing=train.preprocessing))[..., 0], dark / 257)


def test_a_tiff_whose_zero_is_white(tmp_path):
    Image.fromarray(~(GREY.astype(np.uint16) * 257)).save(path := tmp_path / "a.tif")
    black, white = (struct.pack("<2H2I", 262, 3, 1, polarity) for polarity in (1, 0))
    path.write_bytes(path.read_bytes().replace(black, white))
    np.testing.assert_array_equal(load_inputs(path, model_of((4, 6)))[0][:][0], GREY)


def test_avif_and_heic(read, tmp_path, monkeypatch):
    orange = Image.new("RGB", (64, 64), (250, 120, 10))
    np.testing.assert_allclose(read(orange, name="a.avif")[0, 0], [250, 120, 10], atol=4)
    pytest.importorskip("pillow_heif").from_pillow(orange).save(tmp_path / "b.HEIC")
    np.testing.assert_allclose(
        load_inputs(tmp_path / "b.HEIC", model_of())[0][:][0, 0, 0], [250, 120, 10], atol=4
    )
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(ot.Error, match=r"b.HEIC.*onert-train\[heic\]"):
        load_inputs(tmp_path, model_of(), skip_bad=True)


def test_white_strokes_lie_on_black(read):
    strokes = np.dstack([np.full_like(PIXELS, 255), GREY])
    np.testing.assert_array_equal(read(strokes, model_of((4, 6))), GREY)


def test_bgr_has_its_mean_in_that_order(read):
    got = read(PIXELS, model_of((3, 4, 6)), channel_order="bgr", mean=[1, 2, 3])
    np.testing.assert_array_equal(got.transpose(1, 2, 0), PIXELS[..., ::-1] - np.array([1, 2, 3]))


def test_a_large_jpeg_on_its_side(read):
    upright = np.zeros((400, 600, 3), np.uint8)
    upright[:200, :300] = 200, 100, 50
    exif = Image.Exif()
    exif[0x0112] = 6
    small = read(np.rot90(upright), name="a.JPG", saving={"exif": exif})
    np.testing.assert_allclose(small[[0, 0, 3], [0, 5, 0]], [[200, 100, 50], [0] * 3, [0] * 3], atol=4)


def test_colour_modes(read):
    np.testing.assert_array_equal(read(GREY), np.dstack([GREY] * 3))
    np.testing.assert_array_equal(read(GREY.astype(np.uint16) * 257)[..., 0], GREY)
    np.testing.assert_array_equal(read(GREY > 127)[..., 0], 255 * (GREY > 127))
    np.testing.assert_allclose(read(PIXELS, model_of((4, 6))), PIXELS @ [0.299, 0.587, 0.114], atol=0.51)
    np.testing.assert_allclose(
        read(Image.new("CMYK", (9, 9), (255, 0, 0, 0)), name="a.jpg")[0, 0], [0, 255, 255], atol=2
    )


def test_transparency_lies_on_white(read):
    alpha = GREY[..., None] / 255
    np.testing.assert_allclose(read(np.dstack([PIXELS, GREY])), PIXELS * alpha + 255 * (1 - alpha), atol=1)
    palette = Image.frombytes("P", (6, 4), bytes([0, 1] * 12))
    palette.putpalette([1, 2, 3, 40, 50, 60])
    assert read(palette)[0, :2].tolist() == [[1, 2, 3], [40, 50, 60]]
    assert read(palette, saving={"transparency": 0})[0, :2].tolist() == [[255] * 3, [40, 50, 60]]


def test_resizing(read):
    thirds, square = np.tile(np.repeat(np.uint8([50, 100, 200]), 60), (60, 1)), model_of((6, 6))
    assert read(thirds, square)[0, [0, 5]].tolist() == [50, 200]
    np.testing.assert_allclose(read(thirds, square, resize="crop")[:, 1:5], 100)
    assert read(thirds, square, resize="pad")[:, 0].tolist() == [0, 0, 50, 50, 0, 0]
    bilinear = Image.fromarray(PIXELS).resize((3, 7), Image.Resampling.BILINEAR)
    np.testing.assert_array_equal(read(PIXELS, model_of((7, 3, 3))), bilinear)


def test_layouts_and_normalisation(read):
    mean, std = [0.4, 0.5, 0.6], [0.1, 0.2, 0.3]
    expected, normal = (PIXELS / 255 - mean) / std, {"scale": 1 / 255, "mean": mean, "std": std}
    np.testing.assert_allclose(read(PIXELS, **normal), expected, atol=1e-5)
    np.testing.assert_allclose(
        read(PIXELS, model_of((3, 4, 6)), **normal), expected.transpose(2, 0, 1), atol=1e-5
    )
    np.testing.assert_array_equal(read(GREY, model_of((1, 4, 6))), GREY[None])
    np.testing.assert_array_equal(read(GREY[:, :4], model_of((16,))), GREY[:, :4].ravel())
    np.testing.assert_array_equal(read(GREY, model_of((24,)), size=(4, 6)), GREY.ravel())


def test_open_sizes(read):
    source = SimpleNamespace(trace=lambda shapes: model_of(shapes[0][1:]).graph)
    model = replace(model_of((3, 9, 9)), source=source, dynamic_shapes=((1, 3, UNKNOWN, UNKNOWN),))
    np.testing.assert_array_equal(read(PIXELS, model, size=(4, 6)), PIXELS.transpose(2, 0, 1))
    with pytest.raises(OptionError, match="`size"):
        read(PIXELS, model)


def test_integer_and_quantized_inputs(read):
    np.testing.assert_array_equal(read(PIXELS, model_of(dtype=np.uint8)), PIXELS, strict=True)
    np.testing.assert_array_equal(read(PIXELS, model_of(dtype=np.int8)), PIXELS.astype(int) - 128)
    for dtype, zero_point in (np.int8, -1), (np.uint8, 127):
        model = model_of(
            quantization=Quantization(np.dtype(dtype), np.float32(1 / 128), np.float32(zero_point))
        )
        np.testing.assert_allclose(read(PIXELS, model), (PIXELS - 127.0) / 128)
        np.testing.assert_array_equal(read(PIXELS, model, scale=1), PIXELS)


@pytest.mark.parametrize(
    ("shape", "reading", "message"),
    [
        ((48,), {}, "order of the values is unknown"),
        ((4, 6, 5), {}, "not images"),
        ((4, 6, 3), {"size": 8}, r"not \[8, 8\]"),
        ((4, 6, 3), {"mean": [1, 2]}, "mean has 2 values"),
        ((4, 6, 3), {"std": 0}, "other than 0"),
        ((4, 6, 3), {"resize": "fit"}, "stretch, crop, pad"),
        ((4, 6, 3), {"label_column": 0}, "applies to tables"),
        ((4, 6, 3), {"sacle": 2}, "no option 'sacle'"),
    ],
)
def test_refusals_name_the_cause(read, shape, reading, message):
    with pytest.raises(ot.Error, match=message):
        read(PIXELS, model_of(shape), **reading)


def test_saved_preprocessing_is_the_default(read, folder):
    train, _ = load_data(folder("a/1.png", "b/1.png"), model_of(), scale=0.5, offset=1, resize="pad")
    assert train.preprocessing == {"resize": "pad", "size": [4, 6], "channels": 3, "scale": 0.5, "offset": 1}
    model = model_of(preprocessing={**train.preprocessing, "from a later version": 1})
    np.testing.assert_array_equal(read(PIXELS, model), PIXELS / 2 + 1)
    np.testing.assert_array_equal(read(PIXELS, model, scale=1), PIXELS)
    for damaged in {"scale": "2"}, {"size": [10**9, 1]}, {"mean": [[1]]}, {"resize": []}, {"offset": 10**400}:
        with pytest.raises(FileError, match="saved with the model"):
            read(PIXELS, model_of(preprocessing=damaged))


def test_a_folder_with_clutter(folder):
    root = folder(
        "c10/b.png",
        "c2/deep/er/a.PNG",
        "c2/z.png",
        "c2/._z.png",
        "c2/Thumbs.db",
        "__MACOSX/c2/z.png",
        "image.png",
    )
    (root / "empty").mkdir()
    (root / "c2/loop").symlink_to(root)
    train, held_out = load_data(root, model_of())
    assert (shades(train), train.y[0][:].tolist(), held_out) == ([2, 1, 0], [0, 0, 1], None)
    assert train.classes == find_classes(root) == ("c2", "c10")


def test_parts_share_the_training_classes(folder):
    root = folder("train/a/1.png", "train/b/1.png", "Valid/b/1.png", "test/a/1.png")
    for data in load_data(root, model_of())[1], load_validation(root, model_of(classes=("a", "b"))):
        assert (shades(data), data.y[0][:].tolist()) == ([2], [1])
    with pytest.raises(DataError, match=r"Valid/c/1.png has the class 'c'.*training data lacks"):
        load_data(folder("Valid/c/1.png"), model_of())


def test_train_can_be_a_class(folder):
    assert find_classes(folder("bus/1.png", "train/steam/1.png")) == ("bus", "train")


def test_every_damaged_file_is_named_at_once(folder):
    root = folder("a/1.png", "a/2.png", "b/3.png")
    Image.fromarray(PIXELS).save(root / "a/2.png")
    (root / "a/2.png").write_bytes((root / "a/2.png").read_bytes()[:70])
    (root / "b/4.jpg").touch()
    with pytest.raises(FileError, match=r"(?s)2 of 4 .*a/2.png: .*[Tt]runcated.*b/4.jpg: it is empty"):
        load_data(root, model_of())


def test_bad_files_are_skipped_with_their_labels(folder):
    root = folder("a/1.png", "a/2.png", "b/3.png", "b/4.png")
    (root / "a/1.png").write_text("<html>")
    with pytest.raises(FileError, match="`skip_bad"):
        load_data(root, model_of())
    train, _ = load_data(root, model_of(), skip_bad=True)
    assert (shades(train), train.y[0][:].tolist()) == ([1, 2, 3], [0, 1, 1])
    (root / "a/2.png").unlink()
    with pytest.raises(FileError, match="no image of the class 'a'"):
        load_data(root, model_of(), skip_bad=True)


def test_a_class_in_an_unread_format_is_not_lost(folder):
    root = folder("a/1.png", "a/1.CR2", "b/1.png", "notes/read.txt")
    assert load_data(root, model_of())[0].size == 2
    with pytest.raises(FileError, match=r"c: .*'1.DNG'"):
        load_data(folder("c/1.DNG"), model_of())


@pytest.mark.parametrize(("step", "scale"), [(1, 1 / 255), (1 / 255, 1), (1 / 255, 1 / 58)])
def test_a_scaling_must_suit_a_quantized_input(folder, step, scale):
    root = folder("a/1.png", "b/1.png")
    Image.fromarray(PIXELS).save(root / "a/1.png")
    model = model_of(quantization=Quantization(np.dtype(np.int8), np.float32(step), np.float32(-128)))
    assert load_data(root, model, scale=step)[0].size == 2
    with pytest.raises(OptionError, match="quantized from 0 to"):
        load_data(root, model, scale=scale)


def test_images_need_class_folders(folder):
    with pytest.raises(DataError, match="each class in a folder"):
        load_data(folder("1.png"), model_of())


def test_augmentation_depends_on_seed_epoch_and_sample_alone(tmp_path):
    x = np.random.default_rng(0).integers(0, 256, (10, 3, 12, 16), np.uint8)
    np.savez(tmp_path / "x.npz", x=x, y=np.arange(10) % 2)
    model = model_of((3, 12, 16))
    for kinds in "flip", "shift", "crop", "rotate", "brightness", "color", "flip,shift,crop,rotate,colour":
        data, _ = load_data(tmp_path / "x.npz", model, augment=kinds)
        [view], rows = data.x, np.array([7, 2])
        first = view.for_epoch(1, 0)[:]
        np.testing.assert_array_equal(view[:], x)
        np.testing.assert_array_equal(view.subset(rows).for_epoch(1, 0)[:], first[rows])
        for other in x, view.for_epoch(1, 1)[:], view.for_epoch(2, 0)[:]:
            assert not np.array_equal(first, other)
    train, held = data.split(0.2)
    assert (train.x[0].is_repeatable, held.x[0].is_repeatable) == (False, True)
    np.testing.assert_array_equal(held.x[0].for_epoch(1, 0)[:], held.x[0][:])
    flipped = load_data(tmp_path / "x.npz", model, augment=["flip"])[0].x[0].for_epoch(0, 0)[:]
    assert all(
        (got == own).all() or (got == own[..., ::-1]).all() for got, own in zip(flipped, x, strict=True)
    )
    with pytest.raises(OptionError, match="no augmentation 'blur'"):
        load_data(tmp_path / "x.npz", model, augment="blur")


def test_rotation_keeps_distances_from_the_middle(tmp_path):
    radius = np.hypot(*np.mgrid[-10:11, -15:16])
    np.savez(tmp_path / "x.npz", x=np.stack([radius] * 4), y=[0, 1, 0, 1])
    [view] = load_data(tmp_path / "x.npz", model_of(radius.shape), augment="rotate")[0].x
    assert np.abs(view.for_epoch(0, 0)[:] - radius)[:, (radius > 2) & (radius < 10)].max() < 0.06
