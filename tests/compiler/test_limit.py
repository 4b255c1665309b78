"""A limit on the whole process. Peaks are those of a child process, as the kernel counts them."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import onert_train as ot
from onert_train.files import resident
from onert_train.ir.errors import OptionError

MIB = 2**20
PEAK = """
import atexit, pathlib, re
atexit.register(lambda: print(re.search(r"VmHWM:\\s+(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]))
"""
COMMAND = "from onert_train.cli import main; raise SystemExit(main())"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the count comes from /proc")


def child(folder, script, *words):
    run = subprocess.run(
        [sys.executable, "-c", PEAK + script, *map(str, words)], cwd=folder, capture_output=True, text=True
    )
    return run, 1024 * int(run.stdout.split()[-1])


def least_in(message):
    return int(re.search(r"The least that would do is \D+(\d+)MiB", message)[1])


def write_dense(path, shape, *widths):
    builder = ot.Builder()
    x = builder.flatten(builder.input((1, *shape)))
    for width in widths:
        x = builder.dense(x, width)
    builder.finish(x).write(path)


def test_the_least_limit_that_a_refusal_names_holds_through_the_guard_and_the_export(tmp_path):
    write_dense(tmp_path / "model.tflite", (1024,), 1024, 1024, 1024, 3)
    x = np.random.default_rng(0).normal(size=(40, 1024)).astype(np.float32)
    np.savez(tmp_path / "data.npz", x=x, y=np.arange(40) % 3)
    words = [
        "model.tflite",
        "--data",
        "data.npz",
        "--learning-rate",
        "1e-4",
        "--patience",
        "1",
        "--checkpoint",
        "run.ckpt",
        "--force",
    ]
    words += ["--export", "tuned.tflite", "--memory-limit"]
    refused, _ = child(tmp_path, COMMAND, *words, "10MiB")
    assert refused.returncode == 1
    assert "epoch" not in refused.stdout
    least = least_in(refused.stderr)
    run, peak = child(tmp_path, COMMAND, *words, f"{least}MiB")
    assert run.returncode == 0, run.stderr
    assert (tmp_path / "tuned.tflite").is_file()
    assert 0.85 * least * MIB < peak <= least * MIB


def test_a_script_counts_from_what_it_holds_and_gets_the_unlimited_result(tmp_path):
    write_dense(tmp_path / "model.tflite", (256,), 256, 4)
    script = """
import numpy as np, onert_train as ot
model, random = ot.load("model.tflite"), np.random.default_rng(0)
x, y = random.random((16, 256), np.float32), random.random((16, 4), np.float32)
def trained(**limit):
    trainer = ot.Trainer(model, loss="mse", optimizer=ot.optimizers.SGD(0.01), batch_size=8, **limit)
    trainer.fit(x, y, progress=False)
    trainer.export("tuned.tflite", validation=(x, y), force=True)  # The state waits on disk meanwhile.
    trainer.step(x, y)
    return trainer.predict(x)
np.testing.assert_allclose(trained(memory_limit="100MiB"), trained(), atol=1e-5)
held = np.ones(100 << 20, np.uint8)
try:
    ot.Session(model, memory_limit="100MiB").run([x])
except ot.BudgetError as error:
    print(error.smallest_bytes)
"""
    run, _ = child(tmp_path, script)
    assert run.returncode == 0, run.stderr
    assert 130 * MIB < int(run.stdout.split()[0]) < 180 * MIB


def test_an_image_that_cannot_be_decoded_within_the_limit_is_refused_before_it_is(tmp_path):
    image = pytest.importorskip("PIL.Image")
    write_dense(tmp_path / "model.tflite", (8, 8, 3), 2)
    image.new("RGB", (4000, 3000), "teal").save(tmp_path / "large.jpg", progressive=True, subsampling=0)
    words = "predict", "model.tflite", "--data", "large.jpg", "--scale", "1/255", "--memory-limit"
    refused, peak = child(tmp_path, COMMAND, *words, "64MiB")
    assert "large.jpg takes" in refused.stderr
    assert peak < 64 * MIB
    run, peak = child(tmp_path, COMMAND, *words, f"{least_in(refused.stderr)}MiB")
    assert run.returncode == 0, run.stderr
    assert 64 * MIB < peak <= least_in(refused.stderr) * MIB


def test_a_limit_is_refused_with_jax_loaded_or_without_a_unit(tmp_path, monkeypatch):
    write_dense(tmp_path / "model.tflite", (4,), 2)
    model = ot.load(tmp_path / "model.tflite")
    with pytest.raises(OptionError, match="memory_limit must be"):
        ot.Session(model, memory_limit="64")
    monkeypatch.setitem(sys.modules, "jax", sys)
    with pytest.raises(OptionError, match="JAX"):
        ot.Session(model, memory_limit="1GiB")


@pytest.mark.thorough
def test_plan_predicts_the_peak_of_a_chat_job_with_its_tokenizer():
    sweep = [sys.executable, "-m", "tests.memory_sweep", "--jobs", "chats", "--seeds", "3:4"]
    run = subprocess.run(sweep, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


def test_a_childs_peak_counts_beside_what_the_process_holds(monkeypatch):
    monkeypatch.setattr(resident, "_peaks_with_children", [])
    resident.note_child(2**40)
    assert 10 * MIB < resident.peak_resident_bytes() - 2**40 <= resident.resident_bytes()


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="it builds a library")
def test_evicting_code_spares_the_addresses_that_the_linker_wrote(tmp_path):
    (tmp_path / "tiny.c").write_text('int atoi(const char *); int seven(void) { return atoi("7"); }')
    # In so small a library, they are mapped from the file's first page.
    command = "cc -shared -fPIC -Wl,-z,noseparate-code,-z,relro,-z,now tiny.c -o tiny.so"
    subprocess.run(command.split(), cwd=tmp_path, check=True)
    program = """
import ctypes
from onert_train.files.resident import evict_finished_code
library = ctypes.CDLL("./tiny.so")
evict_finished_code()
print(library.seven())
"""
    assert child(tmp_path, program)[0].stdout.startswith("7\n")
