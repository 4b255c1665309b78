"""Every file that the package writes appears whole or not at all, and a full disk is an `ot.Error`."""

import ast
import errno
import os
import re
from pathlib import Path

import numpy as np
import pytest

import onert_train as ot
from onert_train.cli import main
from onert_train.formats.state.exec_time import ExecTimes
from onert_train.observers import Dump, MinMax, Trace
from tests.support import classifier_data, classifier_trainer, small_classifier

PACKAGE = Path(ot.__file__).parent
ALLOWED = {
    "files/atomic.py",
    "files/snapshots.py:_snapshot",
    "observers/trace.py:_write_ending",  # A log grows in place, and is synced after each addition.
    "formats/nnpackage/members.py:_pack",  # Into a member of a zip that `replacing` holds.
    "formats/tflite/metadata/archive.py:zipped",  # In memory.
}
WRITERS = re.compile(
    r".*\.(write_text|write_bytes|tofile)|(np|numpy|onnx)\.save\w*|shutil\.(copy\w*|move|make_archive)"
    r"|(.*\.)?(save_file|mkstemp|NamedTemporaryFile|open_memmap|FileHandler|extractall)"
)
OPENERS = re.compile(r"(.*\.)?(open|fdopen|FileIO|GzipFile|ZipFile|memmap)")
WRITING_MODE = re.compile(r"'[rbt]*[wax+][bt+]*'|.*O_(WRONLY|RDWR|CREAT).*")


def writes(call):
    name, arguments = ast.unparse(call.func), [*call.args, *(each.value for each in call.keywords)]
    words = list(map(ast.unparse, arguments))
    # A variable called `file` or `archive` is one that is open already.
    if words[:1] in (["file"], ["os.devnull"]) or "'r'" in words or name.startswith("archive."):
        return False
    is_opened = OPENERS.fullmatch(name) and any(map(WRITING_MODE.fullmatch, words))
    return bool(is_opened or WRITERS.fullmatch(name))


def writing_calls(node, function=""):
    if isinstance(node, ast.Call) and writes(node):
        yield function, ast.unparse(node)
    for child in ast.iter_child_nodes(node):
        yield from writing_calls(child, node.name if isinstance(node, ast.FunctionDef) else function)


@pytest.mark.parametrize(
    "source", ["open(p, 'w')", "p.open(mode='r+b')", "p.write_text(t)", "np.savez(p)", "ZipFile(p, 'a')"]
)
def test_the_search_knows_the_ways_to_write(source):
    assert list(writing_calls(ast.parse(source)))


def test_the_package_writes_only_through_replacing():
    found = [
        f"{name}: {call}"
        for path in PACKAGE.rglob("*.py")
        if (name := path.relative_to(PACKAGE).as_posix()) not in ALLOWED
        for function, call in writing_calls(ast.parse(path.read_bytes()))
        if f"{name}:{function}" not in ALLOWED
    ]
    assert not found


@pytest.fixture
def fill_disk(monkeypatch):
    """File systems that allocate late report a full disk only when a file is synced."""

    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    return lambda: monkeypatch.setattr(os, "fsync", full)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("trace.json", Trace),
        ("minmax.bin", MinMax().save),
        ("minmax.h5", MinMax().save),
        ("exec_time.json", ExecTimes().write),
        ("dump", lambda path: ot.Session(small_classifier(), observers=[Dump(path.parent)]).run([X])),
    ],
)
def test_a_full_disk_leaves_the_old_file(tmp_path, fill_disk, name, write):
    if name.endswith(".h5"):
        pytest.importorskip("h5py")
    (tmp_path / name).write_bytes(b"old")
    fill_disk()
    with pytest.raises(ot.Error, match="no space left"):
        write(tmp_path / name)
    assert contents(tmp_path) == {tmp_path / name: b"old"}


X, Y = classifier_data(8)


@pytest.mark.parametrize(
    "words",
    [
        "predict model.tflite --data data.npz --out old.csv",
        "predict model.tflite --data data.npz --out old.npy",
        "plan model.tflite --picture old.svg",
        "train model.tflite --data data.npz --epochs 1 --report old.html",
    ],
)
def test_a_full_disk_ends_a_command_with_its_cause(tmp_path, monkeypatch, capsys, fill_disk, words):
    monkeypatch.chdir(tmp_path)
    classifier_trainer().export("model.tflite")
    np.savez("data.npz", x=X, y=Y)
    Path(words.split()[-1]).write_bytes(b"old")
    before = contents(tmp_path)
    fill_disk()
    assert main(words.split()) == 1
    assert "no space left" in capsys.readouterr().err
    assert contents(tmp_path) == before
