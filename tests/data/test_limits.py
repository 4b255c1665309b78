"""Files that would fill the disk or the memory, never end, or be misread."""

import gzip
import logging
import os
import shutil
import struct
import tracemalloc
import warnings
import zipfile
import zlib
from types import SimpleNamespace

import numpy as np
import pytest

import onert_train as ot
from onert_train.data import find_classes, load_data, load_inputs
from onert_train.data.arrays.files import list_arrays
from onert_train.data.images import decoding as images
from onert_train.data.tables import read_table, text
from tests.data.test_array_files import idx, npy_claiming, saved, zipped
from tests.data.test_images import PIXELS, Image, model_of


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
        return tmp_path / name

    return write


@pytest.fixture
def small_disk(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=1 << 30, free=1 << 20))


def read_array(path):
    return next(iter(list_arrays(path).values())).read()


def picture(format, pixels=PIXELS, **options):
    return saved(lambda file: Image.fromarray(pixels).save(file, format, **options))


def png_claiming(width, height):
    content = picture("PNG")
    chunk = b"IHDR" + struct.pack(">2I", width, height) + content[24:29]
    return content[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + content[33:]


def tiff_claiming(width, height):
    content = picture("TIFF")
    for tag, old, new in ((256, 6, width), (257, 4, height)):
        content = content.replace(*(struct.pack("<2H2I", tag, 4, 1, size) for size in (old, new)))
    return content


def jpeg_claiming(width, height):
    content = picture("JPEG")
    at = content.index(b"\xff\xc0") + 5
    return content[:at] + struct.pack(">2H", height, width) + content[at + 4 :]


@pytest.mark.parametrize("contain", [gzip.compress, lambda content: zipped(content, zipfile.ZIP_DEFLATED)])
def test_an_array_is_refused_by_its_declared_size(write, small_disk, contain):
    with pytest.raises(ot.Error, match=r"needs 8,388,608 bytes to unpack, .* room for 943,718.*TMPDIR"):
        read_array(write("x", contain(npy_claiming((1 << 21,)))))


def test_images_are_refused_before_any_is_decoded(write, small_disk):
    with pytest.raises(ot.Error, match="needs 3,000,000 bytes"):
        load_inputs(write("a.png", b""), model_of((1000, 1000, 3)))


def test_a_table_stops_before_the_disk_is_full(write, small_disk):
    with pytest.raises(ot.Error, match="the table, so far, needs"):
        read_table(write("t.csv", (b"1," * 99 + b"1\n") * 6000), has_labels=False)


@pytest.mark.parametrize("method", [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_compression_that_cannot_be_bounded(write, method):
    with pytest.raises(ot.Error, match="not by deflate"):
        read_array(write("x.npz", zipped(saved(np.save, PIXELS), method)))


def test_too_many_axes(write):
    with pytest.raises(ot.Error, match="200 axes, and the limit is 16"):
        read_array(write("x", idx(PIXELS, shape=(1,) * 200)))


@pytest.mark.parametrize("offset", [46, 32], ids=["renamed", "hidden in a comment"])
def test_damage_in_a_zips_directory_does_not_change_the_parts(write, offset):
    content = bytearray(saved(np.savez, x_train=PIXELS, x_test=PIXELS))
    content[content.index(b"PK\x01\x02") + offset] ^= 0x40
    with pytest.raises(ot.Error, match=r"damaged.*directory"):
        list_arrays(write("data.npz", content))


def test_odd_headers_and_values_are_read_in_silence(write):
    old = saved(np.save, np.full((2, 3), 1e300)).replace(b"(2, 3), }  ", b"(2L, 3L), }")
    large = saved(np.save, np.full((2, 3), 1e38, np.float32))
    with warnings.catch_warnings(action="error"):
        for content in (old, large):
            assert np.isinf(load_inputs(write("x.npy", content), model_of((3,)), scale=100)[0][:]).all()


@pytest.mark.parametrize("claiming", [png_claiming, tiff_claiming, jpeg_claiming])
@pytest.mark.parametrize("size", [(60_000, 60_000), (17_000, 17_000)])
def test_a_picture_is_refused_by_its_declared_size(write, claiming, size):
    with pytest.raises(ot.Error, match="larger than the limit of 134,217,728 pixels"):
        load_inputs(write("a.png", claiming(*size)), model_of())


@pytest.mark.parametrize("size", [(12_000, 12_000), (70_000, 1)])
def test_the_limits_hold_below_pillows_own(write, size):
    with pytest.raises(ot.Error, match="larger than the limit"):
        load_inputs(write("a.png", png_claiming(*size)), model_of())


def test_a_photograph_beyond_pillows_limit_is_read(write, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 4)
    assert len(load_inputs(write("a.jpg", picture("JPEG")), model_of())[0]) == 1


def test_a_picture_that_memory_cannot_hold_is_named(write, monkeypatch):
    monkeypatch.setattr(images, "resized", lambda *_, **__: bytearray(1 << 62))
    with pytest.raises(ot.Error, match=r"a\.png: it is too large for the memory"):
        load_inputs(write("a.png", picture("PNG")), model_of())


def test_a_pngs_pixels_are_held_to_their_checksum(write):
    whole, other = (picture("PNG", pixels, compress_level=0) for pixels in (PIXELS, ~PIXELS))
    with pytest.raises(ot.Error, match="checksum"):
        load_inputs(write("a.png", other[:-16] + whole[-16:]), model_of())


def test_a_damaged_tiff_is_reported_once(write, capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    packed = picture("TIFF", compression="tiff_lzw")
    channels = (struct.pack("<2H2I", 277, 3, 1, count) for count in (3, 999))
    for content in (packed[:8] + b"\xff" * 16 + packed[24:], picture("TIFF").replace(*channels)):
        with pytest.raises(ot.Error, match=r"a\.tif: "):
            load_inputs(write("a.tif", content), model_of())
    assert capsys.readouterr().err == ""


def test_pipes_and_links_in_a_class(write, tmp_path):
    for name in ("photos/a/1.png", "photos/b/1.png", "elsewhere/1.png"):
        write(name, picture("PNG"))
    folder = tmp_path / "photos/a"
    os.mkfifo(folder / "pipe.png")
    for name, target in {"self": "self", "up": "../..", "pipe too.png": "pipe.png"}.items():
        (folder / name).symlink_to(target)
    assert load_data(tmp_path / "photos", model_of())[0].size == 2
    for path in (folder / "pipe.png", folder / "self", folder / ("long" * 100)):
        with pytest.raises(ot.Error, match=r"not a regular file|cannot read"):
            load_data(path, model_of())


def test_links_that_multiply(tmp_path):
    for level in range(30):
        (tmp_path / str(level)).mkdir()
        for name in "ab":
            (tmp_path / str(level) / name).symlink_to(tmp_path / str(level + 1))
    with pytest.raises(ot.Error, match="in more than 100 ways"):
        find_classes(tmp_path / "0")


def test_folders_nested_too_deeply(write, tmp_path):
    write("a/" * 70 + "1.png", picture("PNG"))
    with pytest.raises(ot.Error, match="more than 64 folders deep"):
        find_classes(tmp_path)


def test_a_line_of_gigabytes(write):
    path = write("t.csv", b"a,label\n" * 20)
    os.truncate(path, 4 << 30)
    tracemalloc.start()
    try:
        with pytest.raises(ot.Error, match="line 21: the row is longer than the limit of 16,777,216"):
            read_table(path)
        assert tracemalloc.get_traced_memory()[1] < 200 << 20
    finally:
        tracemalloc.stop()


def test_a_row_that_never_ends_inside_quotes(write, monkeypatch):
    monkeypatch.setattr(text, "MAX_ROW_CHARACTERS", 1000)
    with pytest.raises(ot.Error, match="longer than the limit"):
        read_table(write("t.csv", b'a,label\n"' + b'1\n","' * 40_000), delimiter=",")


def test_too_many_columns(write):
    with pytest.raises(ot.Error, match="line 1: the row has more than 1,048,576 cells"):
        read_table(write("t.csv", b"1," * text._MAX_COLUMNS + b"1\n"))


def test_a_gzip_bomb_of_empty_lines(write):
    with pytest.raises(ot.Error, match=r"more than 500 times its size.*gunzip"):
        read_table(write("t.csv.gz", gzip.compress(b"\n" * (1 << 23))))


def test_damage_in_a_gzipped_table_is_not_blamed_on_a_cell(write):
    content = gzip.compress(b"a,label\n" + b"1,0\n" * 50_000, 0).replace(b"1,0\n1,0", b"1,0\n1,,", 1)
    with pytest.raises(ot.Error, match="damaged or cut short"):
        read_table(write("t.csv.gz", content))
