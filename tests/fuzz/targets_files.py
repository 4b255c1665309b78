"""Every file that is not a model: data, checkpoints, adapters, notes and measured times."""

import io
import json
import os
import warnings
from contextlib import redirect_stderr, redirect_stdout
from functools import cache, partial

import onert_train as ot
from onert_train.cli import main
from onert_train.data import load_data
from onert_train.formats.state.exec_time import ExecTimes
from onert_train.model.metadata import ENTRY
from tests.fuzz import fields, file_samples
from tests.fuzz.file_samples import FIT, LOSS, X, Y, trainer
from tests.fuzz.mutations import any_file, damage_file
from tests.fuzz.target import Target
from tests.support import small_classifier

_FORGED = "forged"  # Marks a case whose checksum was made right again.
_model = cache(small_classifier)


def _quiet(exercise, path):
    """A warning is a finding too, unless it is meant for the user, as is what a C library writes to the log."""
    before = os.fstat(2).st_size
    with warnings.catch_warnings(record=True, action="always") as caught:
        warnings.filterwarnings(
            "ignore", "the onert-train metadata in .* is ignored|the run goes on, but not as"
        )
        try:
            return exercise(path)
        finally:
            assert not caught, str(caught[0])
            assert os.fstat(2).st_size <= before, os.pread(2, 500, before)


def _damage(path, random):
    damage_file(path / "case", random)


def _damage_json(path, random):
    file = any_file(path / "case", random)
    if random.random() < 0.3:
        return damage_file(file, random)
    return file.write_text(json.dumps(fields.changed_json(json.loads(file.read_bytes()), random)))


def _forge(path, random):
    (path / _FORGED).touch()
    fields.rewrite(any_file(path / "case", random), partial(fields.change_field, random=random))


def _data_in(folder):
    first, *others = sorted(folder.iterdir())
    return folder if others else first


def _values(parts):
    return [each and [(x.shape, x[:].tobytes()) for x in (*each.x, *each.y)] for each in parts]


def _train(model, data):
    x, y = data.x[0][:4], data.y[0][:4]
    loss = LOSS if y.dtype.kind == "i" else "categorical_crossentropy"
    ot.Trainer(model, loss=loss, optimizer=ot.optimizers.SGD(0.01), batch_size=4, threads=1).step(x, y)


def data(path):
    model = ot.load(path / "model.tflite")
    parts = load_data(_data_in(path / "case"), model)
    if path.name.endswith(("zip", "png")):
        assert _values(parts) == _values(load_data(_data_in(path / "sound"), model)), "damage was misread"
    _train(model, parts[0])


def _command(*words):
    with redirect_stdout(io.StringIO()), redirect_stderr(errors := io.StringIO()):
        status = main(list(map(str, words)))
    assert status in (0, 1) and "Traceback" not in errors.getvalue(), errors.getvalue()
    return status


def _commands(model, data):
    out = model.with_name("tuned.tflite")
    predicted = _command("predict", model, "--data", data, "--out", model.with_name("out.csv"))
    trained = _command(model, "--data", data, "--epochs", 1, "--threads", 1, "--export", out, "--force")
    return f"predict exits {predicted}, train exits {trained}"


def commands(path):
    return _commands(path / "model.tflite", _data_in(path / "case"))


def _snapshot(trained, path):
    """Weights, optimizer state and counters."""
    trained.save_checkpoint(path / "snapshot")
    return (path / "snapshot").read_bytes()


def _restored(path, weights_only=False):
    model = ot.load(path / "model.circle") if (path / "model.circle").exists() else _model()
    trained = trainer(model, path.name)
    before = _snapshot(trained, path)
    try:
        trained.load_checkpoint(path / "case/run.ckpt", weights_only=weights_only)
    except ot.Error:
        assert _snapshot(trained, path) == before, "a refusal changed the trainer"
        raise
    return trained


def _require_same_bytes(path, name):
    is_same = (path / "case" / name).read_bytes() == (path / "sound" / name).read_bytes()
    assert is_same or (path / _FORGED).exists(), "damage was accepted"


def checkpoint(path):
    trained = _restored(path)
    _require_same_bytes(path, "run.ckpt")
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        settings = FIT | {"progress": True, "resume": path / "case/run.ckpt", "checkpoint": path / "next"}
        trained.fit(X, Y, epochs=2, **settings)
    _restored(path, weights_only=True).step(X[:4], Y[:4])


def onert_checkpoint(path):
    """These have no checksum."""
    trained = _restored(path)
    trained.step(X[:4], Y[:4])
    trained.save_checkpoint(path / "next", format="onert")


def adapter(path):
    model = ot.load_adapter(ot.load(path / "model.tflite"), path / "case/adapter")
    _require_same_bytes(path, "adapter")
    trained = trainer(model)
    trained.export(path / "merged.tflite")
    ot.load(path / "merged.tflite")
    trained.step(X[:4], Y[:4])
    trained.save_adapter(path / "next")


def notes(path):
    entry = {ENTRY: (path / "case/notes.json").read_bytes()}
    ot.load(path / "model.tflite").source.export({}, path / "noted.tflite", entry)
    assert _command("inspect", path / "noted.tflite") == 0
    return _commands(path / "noted.tflite", _data_in(path / "data/case"))


def exec_time(path):
    file, backends = path / "case/exec_time.json", ("native", "reference")
    ExecTimes.read(file).write(path / "again.json")
    placement = ot.schedule(_model(), file, backends=backends, loss=LOSS, threads=1)
    settings = {"optimizer": ot.optimizers.SGD(0.01), "batch_size": 1, "threads": 1}
    ot.Trainer(_model(), loss=LOSS, backends=backends, placement=placement, **settings).step(X[:1], Y[:1])


TARGETS = [
    Target(name, samples, partial(_quiet, exercise), damage, share=share)
    for name, samples, exercise, damage, share in (
        ("arrays", file_samples.arrays, data, _damage, 3),
        ("tables", file_samples.tables, data, _damage, 2),
        ("images", file_samples.images, data, _damage, 3),
        ("commands", file_samples.commands, commands, _damage, 1),
        ("checkpoints", file_samples.checkpoints, checkpoint, _damage, 2),
        ("forged-checkpoints", file_samples.checkpoints, checkpoint, _forge, 3),
        ("onert-checkpoints", file_samples.onert_checkpoints, onert_checkpoint, _damage, 2),
        ("adapters", file_samples.adapters, adapter, _damage, 1),
        ("forged-adapters", file_samples.adapters, adapter, _forge, 2),
        ("notes", file_samples.notes, notes, _damage_json, 1),
        ("exec-times", file_samples.exec_times, exec_time, _damage_json, 1),
    )
]
