import re
import runpy
import sys
from pathlib import Path

RECIPE = Path(__file__).parents[2] / "recipes" / "optax_finetune.py"


def test_one_epoch_adapts_the_model(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [RECIPE.name, "--epochs", "1"])
    runpy.run_path(str(RECIPE), run_name="__main__")
    printed = capsys.readouterr().out
    before, after = map(float, re.findall(r"^(?:Before|After): +accuracy ([\d.]+)", printed, re.M))
    assert after > max(before + 15, 75)
