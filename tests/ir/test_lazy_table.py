import subprocess
import sys

import onert_train as ot

# Run apart, since other tests have imported every module by now.
WHOLE = """
from importlib import import_module
from pkgutil import iter_modules
from onert_train.ir.lazy_table import LazyTable

def enter_once(table, key, entry):
    assert key not in table._entries, f"which entry {key} gets would depend on the order of imports"
    table._entries[key] = entry

LazyTable.__setitem__ = enter_once
for folder, name in [("formats.tflite.operators", "OPERATORS"), ("formats.onnx.operators", "OPERATORS"),
                     ("backends.reference", "KERNELS")]:
    table = getattr(import_module(f"onert_train.{folder}.registry"), name)
    listed = set(table)
    for each in iter_modules(import_module(f"onert_train.{folder}").__path__):
        import_module(f"onert_train.{folder}.{each.name}")
    assert set(table) == listed, set(table) - listed
"""
STEP = """
import sys, numpy as np, onert_train as ot
trainer = ot.Trainer(ot.load(sys.argv[1]), loss="mse", optimizer=ot.optimizers.Adam())
trainer.step(np.ones((2, 4), "f"), np.ones((2, 3), "f"))
print(*sys.modules)
"""


def test_each_table_lists_all_its_modules_and_no_key_twice():
    subprocess.run([sys.executable, "-c", WHOLE], check=True)


def test_a_plain_step_imports_little(tmp_path):
    builder = ot.Builder()
    model, path = builder.finish(builder.dense(builder.input((1, 4)), 3)), tmp_path / "model.tflite"
    ot.Trainer(model, loss="mse", optimizer=ot.optimizers.Adam()).export(path)
    modules = subprocess.check_output([sys.executable, "-c", STEP, path], text=True).split()
    unused = (
        "operators.recurrent",
        "fit.loop",
        "metrics.streaming",
        "formats.onnx",
        "numpy.random",
        "hashlib",
    )
    assert "onert_train.formats.tflite.operators.layers" in modules
    assert not [name for name in modules if name.endswith(unused)]
