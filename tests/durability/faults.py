"""Makes the n-th file operation in a folder fail, in this process."""

import errno
import os
import sys
from pathlib import Path

MODES = ("error", "full disk", "crash")
DIED = 98

_AUDITED = {"open", "os.rename", "os.link", "os.mkdir", "os.remove", "os.rmdir", "os.listdir", "os.chmod"}
_NEED_ROOM = {"open for writing", "write", "fsync", "os.link", "os.mkdir"}


class Faults:
    """An error is that operation's alone, a full disk stays full, and a crash ends the process there."""

    def __init__(self, folder, mode=None, at=None):
        self.count, self._folder, self._mode, self._at = 0, str(folder), mode, at

    def install(self):
        fsync, open_path, faults = os.fsync, Path.open, self

        class File:
            def __init__(self, file):
                self._file = file

            def write(self, data):
                data = bytes(data)
                self._file.write(data[: len(data) // 2])
                self._file.flush()
                faults.operation("write")
                self._file.write(data[len(data) // 2 :])

            def __getattr__(self, name):
                return getattr(self._file, name)

            def __enter__(self):
                return self

            def __exit__(self, *details):
                self._file.close()

        def opened(path, mode="r", *rest, **keywords):
            file = open_path(path, mode, *rest, **keywords)
            return File(file) if mode[0] != "r" and str(path).startswith(self._folder) else file

        def audit(event, arguments):
            if event in _AUDITED and str(arguments[0]).startswith(self._folder):
                self.operation("open for writing" if event == "open" and arguments[2] & os.O_CREAT else event)

        sys.addaudithook(audit)
        Path.open, os.fsync = opened, lambda descriptor: (self.operation("fsync"), fsync(descriptor))

    def operation(self, kind):
        self.count += 1
        if self._mode == "crash" and self.count == self._at:
            os._exit(DIED)
        if self._mode == "error" and self.count == self._at:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        if self._mode == "full disk" and self.count >= self._at and kind in _NEED_ROOM:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
