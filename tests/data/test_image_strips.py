"""Images and masks that are read in strips have the pixels that Pillow gives for the whole."""

import io
import struct
import zlib
from itertools import product

import numpy as np
import pytest
from PIL import Image, ImageOps

from onert_train.data.images import file as files
from onert_train.data.images import png
from onert_train.data.images.decoding import Decoding, read_images
from onert_train.data.images.file import open_image, read_frame
from onert_train.data.masks.decoding import COLOUR, Coding, Mask
from onert_train.data.view import ImageLayout

RANDOM = np.random.default_rng(0)
PIXELS = RANDOM.integers(0, 256, (37, 53, 4), np.uint8)
# Colour types, with their channels and depths.
KINDS = {0: (1, (1, 2, 4, 8, 16)), 2: (3, (8, 16)), 3: (1, (1, 2, 4, 8)), 4: (2, (8, 16)), 6: (4, (8, 16))}
ADAM7 = (0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2), (1, 0, 2, 1)


@pytest.fixture(autouse=True)
def small_strips(monkeypatch):
    monkeypatch.setattr(files, "_STRIP_PIXELS", 1)
    monkeypatch.setattr(files, "_STREAMED_PIXELS", 0)


def chunk(kind, data=b""):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def random_png(height, width, colour, depth, is_interlaced, late=b"", short_by=0):
    """Any bytes make a valid row under any of the five filters."""
    rows = [
        bytes([RANDOM.integers(5)])
        + RANDOM.bytes(-(-len(range(left, width, across)) * depth * KINDS[colour][0] // 8))
        for top, left, down, across in (ADAM7 if is_interlaced else [(0, 0, 1, 1)])
        for _ in range(top, height, down)
        if left < width
    ]
    data = zlib.compress(b"".join(rows[: len(rows) - short_by]))
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, is_interlaced))
    palette = chunk(b"PLTE", RANDOM.bytes(3 << depth)) + chunk(b"tRNS", b"\0\x80") if colour == 3 else b""
    pixels = b"".join(chunk(b"IDAT", data[at : at + 97]) + chunk(b"IDAT") for at in range(0, len(data), 97))
    return b"\x89PNG\r\n\x1a\n" + header + palette + pixels + late + chunk(b"IEND")


def turned(orientation):
    exif = Image.Exif()
    exif[0x112] = orientation
    return exif


def fitted(image, size, resize, method, ground):
    if resize == "stretch":
        return image.resize(size, method)
    return (
        ImageOps.fit(image, size, method) if resize == "crop" else ImageOps.pad(image, size, method, ground)
    )


@pytest.mark.parametrize("colour", KINDS)
def test_every_kind_of_png(tmp_path, colour):
    for depth, is_interlaced, size in product(KINDS[colour][1], (0, 1), [(1, 1), (3, 2), (21, 13), (16, 40)]):
        (path := tmp_path / "a.png").write_bytes(random_png(*size, colour, depth, is_interlaced))
        with open_image(path) as image, Image.open(path) as whole:
            strips = [strip for _, strip in image.strips()]
            assert image.file.tile, "Pillow loaded it"
            for view in np.asarray, lambda x: np.asarray(x.convert("RGBA")):
                np.testing.assert_array_equal(np.concatenate([*map(view, strips)]), view(whole), strict=True)


def test_an_orientation_behind_the_pixels_is_found_without_decoding_them(tmp_path):
    late = chunk(b"eXIf", turned(6).tobytes().removeprefix(b"Exif\0\0"))
    (path := tmp_path / "a.png").write_bytes(random_png(20, 30, 2, 8, 0, late, short_by=5))
    assert read_frame(str(path)) == (30, 20, 6)


def test_the_header_need_not_come_first_but_must_be_the_only_one(tmp_path):
    good, other = random_png(20, 30, 2, 8, 0), random_png(20, 15, 2, 16, 0)
    contents = good, good[:8] + chunk(b"tEXt", b"Title\0first") + good[8:], other[:33] + good[8:]
    paths = [tmp_path / f"{at}.png" for at in range(3)]
    for path, content in zip(paths, contents, strict=True):
        path.write_bytes(content)
    rows, found = read_images(paths, Decoding(ImageLayout(8, 8, 3), "crop"), "")
    np.testing.assert_array_equal(*rows[:])
    assert "headers disagree" in found.faults[2]


def test_damaged_pngs_are_named(tmp_path):
    good = random_png(20, 30, 2, 8, 1)
    contents = (
        good[:-200],
        good[:99] + bytes([good[99] ^ 1]) + good[100:],
        random_png(20, 30, 2, 8, 1, short_by=1),
    )
    for content, fault in zip(contents, ("truncated", "checksum", "truncated"), strict=True):
        (path := tmp_path / "a.png").write_bytes(content)
        assert fault in read_images([path], Decoding(ImageLayout(8, 8, 3), "crop"), "")[1].faults[0]


@pytest.mark.parametrize("resize", ["stretch", "crop", "pad"])
def test_turning_compositing_and_resizing(tmp_path, resize):
    for orientation, size in product(range(1, 9), [(16, 16), (9, 70)]):
        Image.fromarray(PIXELS).save(path := tmp_path / "a.png", exif=turned(orientation))
        whole = ImageOps.exif_transpose(Image.open(path))
        whole = Image.alpha_composite(Image.new("RGBA", whole.size, "white"), whole).convert("RGB")
        rows, _ = read_images([path], Decoding(ImageLayout(*size[::-1], 3), resize), "")
        np.testing.assert_array_equal(rows[:][0], fitted(whole, size, resize, Image.Resampling.BILINEAR, 0))


@pytest.mark.parametrize("resize", ["stretch", "crop", "pad"])
def test_masks_follow_their_images(tmp_path, resize):
    for orientation, size in product(range(1, 9), [(16, 16), (9, 70)]):
        Image.fromarray(PIXELS[..., 0] % 5).save(path := tmp_path / "a.png", exif=turned(orientation))
        whole = fitted(ImageOps.exif_transpose(Image.open(path)), size, resize, Image.Resampling.NEAREST, 255)
        labels = Coding([*range(5)], False, False).labels(path, range(5), ImageLayout(*size[::-1], 5), resize)
        np.testing.assert_array_equal(labels, whole)


def test_the_last_strip_decides_what_transparency_means(tmp_path):
    pixels = np.zeros((30, 4, 4), np.uint8)
    pixels[:10, :, 3] = 200
    for last, counts in (0, {200: 40, 0: 80}), ((9, 0, 0, 255), {0: 119, COLOUR + 0x090000: 1}):
        pixels[-1, -1] = last
        Image.fromarray(pixels).save(tmp_path / "a.png")
        with open_image(tmp_path / "a.png") as image:
            assert Mask.read(image).counts == counts


def test_pillow_reads_what_is_written():
    for pixels in PIXELS[..., :3], PIXELS[..., 0], PIXELS[..., 0].astype(np.uint16) * 201:
        np.testing.assert_array_equal(Image.open(io.BytesIO(png.encoded(pixels))), pixels)
    palette = RANDOM.integers(0, 256, (256, 3))
    indexed = Image.open(io.BytesIO(png.encoded(PIXELS[..., 0], palette)))
    np.testing.assert_array_equal(indexed.convert("RGB"), palette[PIXELS[..., 0]])
