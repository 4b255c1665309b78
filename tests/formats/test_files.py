import os
import stat

import pytest

from onert_train.files.atomic import replacing
from onert_train.files.snapshots import map_file
from onert_train.ir.errors import FileError


def test_mapping_is_read_only_and_outlives_the_file(tmp_path):
    path = tmp_path / "data"
    path.write_bytes(b"abc")
    data = map_file(path)
    path.unlink()
    assert data.tobytes() == b"abc"
    assert not data.flags.writeable


@pytest.mark.parametrize(
    ("name", "message"),
    [("absent", "does not exist"), (".", "folder"), ("empty", "is empty"), ("pipe", "not a regular file")],
)
def test_unreadable_paths(tmp_path, name, message):
    (tmp_path / "empty").touch()
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(FileError, match=message):
        map_file(tmp_path / name)


def test_replacing_keeps_links_and_permissions(tmp_path):
    target, link, plain, new = (tmp_path / name for name in ("target", "link", "plain", "new"))
    target.touch(0o600)
    link.symlink_to(target)
    plain.touch()
    for path in (link, new):
        with replacing(path) as file:
            file.write(b"new")
    assert link.is_symlink()
    assert target.read_bytes() == b"new"
    assert target.stat().st_mode & 0o777 == 0o600
    assert new.stat().st_mode == plain.stat().st_mode


@pytest.mark.parametrize(("raised", "seen"), [(OSError(28, "No space"), FileError), (KeyError(), KeyError)])
def test_failure_leaves_the_old_file_and_no_litter(tmp_path, raised, seen):
    path = tmp_path / "data"
    path.write_bytes(b"old")
    with pytest.raises(seen), replacing(path) as file:
        file.write(b"half")
        raise raised
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == b"old"


@pytest.mark.parametrize("name", [".", "absent/file"])
def test_unwritable_paths(tmp_path, name):
    with pytest.raises(FileError, match="cannot write"), replacing(tmp_path / name):
        pass


def test_the_file_is_synced_before_the_rename_and_its_folder_after(tmp_path, monkeypatch):
    path, synced = tmp_path / "file", []
    monkeypatch.setattr(
        os, "fsync", lambda fd: synced.append((stat.S_ISDIR(os.fstat(fd).st_mode), path.exists()))
    )
    with replacing(path) as file:
        file.write(b"new")
    assert synced == [(False, False), (True, True)]


def test_what_a_killed_writer_left_is_removed_and_a_living_ones_is_not(tmp_path):
    path, leftover = tmp_path / "file", tmp_path / ".file.0123456789ab.tmp"
    with replacing(path) as living:
        leftover.touch()
        for each in tmp_path.iterdir():
            os.utime(each, (0, 0))
        with replacing(path):
            assert not leftover.exists()
        living.write(b"last")
    assert path.read_bytes() == b"last"


@pytest.mark.parametrize("has_links", [True, False])
def test_the_old_file_can_be_kept(tmp_path, monkeypatch, has_links):
    def refuse(*paths):
        raise PermissionError

    if not has_links:
        monkeypatch.setattr(os, "link", refuse)
    for content in (b"1", b"2", b"3"):
        with replacing(tmp_path / "file", keeps=tmp_path / "old") as file:
            file.write(content)
    assert {each.name: each.read_bytes() for each in tmp_path.iterdir()} == {"file": b"3", "old": b"2"}
