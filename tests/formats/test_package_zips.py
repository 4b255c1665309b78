import json
import struct
import tempfile
import zipfile
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest

import onert_train as ot
from onert_train.files.pages import mapping_of
from onert_train.formats.nnpackage import members as package_files
from onert_train.formats.nnpackage.reader import MANIFEST, package_config
from tests.formats.tflite_files import constants, normal, small_network
from tests.support import assert_identical

MODEL = small_network().content()
LARGE = MODEL + bytes(2**21)
CONFIG = "\ufeff# Threads\r\n NUM_THREADS = 2 # two\r\n\r\nnonsense\r\nOP_BACKEND_MAP=0=cpu;1=ruy"
METHODS = [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED]


def members(model=MODEL, name="model.tflite", **manifest):
    manifest = {"models": [name], "configs": ["config.cfg"]} | manifest
    return {MANIFEST: json.dumps(manifest), "metadata/config.cfg": CONFIG, name: model}


def zipped(path, files, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return path


def with_last_entry(path, offset, code, value):
    """Changes a field in the list of members."""
    content = bytearray(path.read_bytes())
    struct.pack_into(code, content, content.rindex(b"PK\1\2") + offset, value)
    path.write_bytes(content)
    return path


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("top", ["", "./", "top/", "top\\"])
def test_a_zip_trains_like_its_model(tmp_path, method, top):
    files = {f"{top}{x}".replace("/", top[-1:] or "/"): data for x, data in members(LARGE).items()}
    files |= {"__MACOSX/top/metadata/._MANIFEST": "junk", "../escaped": "junk"}
    (tmp_path / "in").mkdir()
    path, weights = zipped(tmp_path / "in/download", files, method), []
    assert package_config(path) == {"NUM_THREADS": "2", "OP_BACKEND_MAP": "0=cpu;1=ruy"}
    for source in (path, small_network().save(tmp_path / "model.tflite")):
        model = ot.load(source)
        assert mapping_of(model.source.data) is not None
        trainer = ot.Trainer(model, loss="mse", optimizer=ot.optimizers.SGD(0.1), batch_size=2)
        trainer.step(normal(2, 4, 4, 1), normal(2, 3))
        trainer.export(tmp_path / "out.tflite")
        weights.append(constants(ot.load(tmp_path / "out.tflite")))
    assert_identical(*weights)
    assert {x.name for x in tmp_path.rglob("*")} == {"in", "download", "model.tflite", "out.tflite"}


def test_names_are_read_as_macos_writes_them(tmp_path):
    path = zipped(tmp_path / "p.zip", members(name="cafeXX.tflite", models=["caf\u00e9.tflite"]))
    path.write_bytes(path.read_bytes().replace(b"cafeXX", "cafe\u0301".encode()))
    assert ot.load(path).name == "caf\u00e9"


def test_a_folders_config(tmp_path):
    with zipfile.ZipFile(zipped(tmp_path / "p.zip", members())) as archive:
        archive.extractall(tmp_path)
    assert package_config(tmp_path) == package_config(tmp_path / "p.zip")
    assert package_config(tmp_path / "model.tflite") == {}
    (tmp_path / "metadata/config.cfg").write_bytes(b"")
    assert package_config(tmp_path) == {}
    (tmp_path / "metadata/config.cfg").unlink()
    assert package_config(tmp_path) == {}
    for name in ("../../outside.cfg", str(tmp_path / "p.zip")):
        (tmp_path / MANIFEST).write_text(members(configs=[name])[MANIFEST])
        with pytest.raises(ot.Error, match="inside the package"):
            package_config(tmp_path)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "is a zip, and no nnpackage"),
        (members(name="../model.tflite"), "inside the package"),
        (members(name="/model.tflite"), "inside the package"),
        (members(models=["absent.tflite"]), "does not exist"),
        (members(b""), "is empty"),
        (members(b"PK\3\4 and so on"), "is not a .tflite"),
        (members(models=["model.tflite"] * 1001), "limit is 1,000"),
        (members() | {"./model.tflite": MODEL}, "2 members named"),
        (members() | {MANIFEST: " " * 2**21}, "has over 1,048,576 bytes"),
        ({f"{top}/{MANIFEST}": "{}" for top in "ab"}, "several packages"),
    ],
)
def test_faults_are_named(tmp_path, files, message):
    with pytest.raises(ot.Error, match=message):
        ot.load(zipped(tmp_path / "p.zip", files))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("field", "message"),
    [
        ((8, "<H", 1), "encrypted"),
        ((10, "<H", zipfile.ZIP_BZIP2), "method 12"),
        ((16, "<I", 0), "CRC"),
        ((24, "<I", 100), "CRC"),
        ((24, "<I", 2**22), "damaged"),
        ((38, "<I", 0o120777 << 16), "a link"),
    ],
)
def test_what_a_member_declares_is_checked(tmp_path, method, field, message):
    with pytest.raises(ot.Error, match=message):
        ot.load(with_last_entry(zipped(tmp_path / "p.zip", members(), method), *field))


@pytest.mark.parametrize(
    ("limit", "value", "message"),
    [
        ("MAX_ARCHIVE_BYTES", 100, "bytes, and the limit for a zip is 100"),
        ("MAX_ARCHIVE_BYTES", 2**20, "unpacks to at least"),
        ("MAX_MEMBERS", 2, "has 3 members"),
    ],
)
def test_limits(tmp_path, monkeypatch, limit, value, message):
    monkeypatch.setattr(package_files, limit, value)
    with pytest.raises(ot.Error, match=message):
        ot.load(zipped(tmp_path / "p.zip", members(LARGE)))


def test_a_huge_list_of_members_is_not_parsed(tmp_path):
    long_names = {f"{number}{'x' * 60_000}": "" for number in range(80)}
    with pytest.raises(ot.Error, match="list of members"):
        ot.load(zipped(tmp_path / "p.zip", members() | long_names))


def test_unpacking_needs_room_and_leaves_no_name(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    model = ot.load(path := zipped(tmp_path / "p.zip", members(LARGE)))
    assert model.source.data.tobytes() == LARGE
    assert list(tmp_path.iterdir()) == [path]
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(total=2000, free=1000))
    with pytest.raises(ot.Error, match=r"has room for 900.*TMPDIR"):
        ot.load(path)


@pytest.mark.parametrize("method", METHODS)
def test_damage_never_changes_a_weight(tmp_path, method):
    path, random = zipped(tmp_path / "p.zip", members(), method), np.random.default_rng(0)
    content, wanted = path.read_bytes(), constants(ot.load(path))
    for number in range(200):
        damaged = bytearray(content)
        damaged[random.integers(len(content))] = random.integers(256)
        (path := tmp_path / str(number)).write_bytes(damaged[: None if number % 8 else number])
        with suppress(ot.Error):
            assert_identical(constants(ot.load(path)), wanted)
