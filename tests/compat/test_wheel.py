"""Holds compat against the real onert, which runs in a process of its own because it can crash."""

import re
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(find_spec("onert") is None, reason="the onert wheel is not installed")

SCRIPT = Path(__file__).with_name("onert_script.txt").read_text()
DECIMAL = r"\d+\.\d+(?:e-\d+)?"
NAMES = """
import inspect, sys, onert
for name, module in list(sys.modules.items()):
    for key, value in vars(module).items() if name.partition(".")[0] == "onert" else ():
        if key in getattr(module, "__all__", ()) or (key[0] != "_" and getattr(value, "__module__", "") == name):
            print(name, key, *(x for x in (vars(value) if inspect.isclass(value) else ()) if x[0] != "_"))
"""


def on_the_wheel(script):
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_one_script_prints_the_same_on_both(capsys):
    theirs = on_the_wheel(SCRIPT)
    exec(SCRIPT.replace("from onert", "from onert_train.compat"), {})
    ours, theirs = (re.sub(r"\d+\.\d{3}ms", "TIME", text) for text in (capsys.readouterr().out, theirs))
    assert re.sub(DECIMAL, "#", ours) == re.sub(DECIMAL, "#", theirs)
    for a, b in zip(re.findall(DECIMAL, ours), re.findall(DECIMAL, theirs), strict=True):
        is_rounded = len(a.partition(".")[2]) == len(b.partition(".")[2]) == 4
        assert float(a) == pytest.approx(float(b), abs=1.1e-4 if is_rounded else 1e-5)


def test_every_public_name_of_the_wheel_exists():
    lines = on_the_wheel(NAMES).splitlines()
    assert len(lines) > 40
    for module, name, *members in map(str.split, lines):
        found = getattr(import_module(module.replace("onert", "onert_train.compat", 1)), name)
        assert [x for x in members if not hasattr(found, x) and x not in ("name", "value")] == []
