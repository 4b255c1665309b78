"""Drives the real onert through its C API, in a process of its own because it can crash."""

import ctypes
import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np

_ONERT = find_spec("onert")
IS_INSTALLED = _ONERT is not None
MSE, CROSSENTROPY = MEAN, SUM = SGD, ADAM = 1, 2


class Settings(ctypes.Structure):
    _fields_ = (
        ("learning_rate", ctypes.c_float),
        *((name, ctypes.c_int) for name in ("batch_size", "loss", "reduction", "optimizer", "last")),
    )


def run(folder, *jobs):
    """Each job is the arguments of `_do`, with names of files in `folder`. Gives each one's results."""
    done = subprocess.run(
        [sys.executable, __file__], input=json.dumps(jobs), cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def _do(library, model, actions, settings=None, data="data.npz"):
    session = ctypes.c_void_p()

    def call(name, *arguments):
        assert getattr(library, name)(session, *arguments) == 0, f"{name} failed on {model}"

    def address(array):
        return ctypes.c_void_p(array.ctypes.data)

    assert library.nnfw_create_session(ctypes.byref(session)) == 0
    call("nnfw_load_model_from_file", model.encode())
    with np.load(data) as arrays:
        *inputs, expected = arrays.values()
    output = np.zeros_like(expected)
    if actions == "infer":
        call("nnfw_set_available_backends", b"cpu")
        call("nnfw_prepare")
        for sample, row in enumerate(output):
            for at, x in enumerate(inputs):
                call("nnfw_set_input", at, 0, address(x[sample]), ctypes.c_size_t(x[sample].nbytes))
            call("nnfw_set_output", 0, 0, address(row), ctypes.c_size_t(row.nbytes))
            call("nnfw_run")
        return output.tolist()

    call("nnfw_set_available_backends", b"train")
    info, loss = Settings(*settings or ()), ctypes.c_float()
    call("nnfw_train_set_traininfo" if settings else "nnfw_train_get_traininfo", ctypes.byref(info))
    results = [] if settings else [[getattr(info, name) for name, _ in info._fields_]]
    call("nnfw_train_prepare")
    for at, x in enumerate(inputs):
        call("nnfw_train_set_input", at, address(x), None)
    call("nnfw_train_set_expected", 0, address(expected), None)
    call("nnfw_train_set_output", 0, 0, address(output), ctypes.c_size_t(output.nbytes))
    for verb, _, path in (action.partition(" ") for action in actions):
        if verb in ("step", "evaluate"):
            call("nnfw_train", ctypes.c_bool(verb == "step"))
            call("nnfw_train_get_loss", 0, ctypes.byref(loss))
            results.append(loss.value)
        elif verb == "export_circleplus":  # Declared without extern "C".
            call("_Z28nnfw_train_export_circleplusP12nnfw_sessionPKc", path.encode())
        else:
            call(f"nnfw_train_{verb}", path.encode())
    call("nnfw_close_session")
    return results


if __name__ == "__main__":
    onert = ctypes.CDLL(str(Path(_ONERT.origin).parent / "native/libonert.so"))
    print("\n" + json.dumps([_do(onert, **job) for job in json.load(sys.stdin)]))
