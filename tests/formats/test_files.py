import os

import pytest

from onert_train.formats.files import map_file, replacing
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
