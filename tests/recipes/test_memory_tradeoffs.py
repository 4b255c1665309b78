import subprocess
import sys
from pathlib import Path

RECIPE = Path(__file__).parents[2] / "recipes" / "memory_tradeoffs.py"


def test_the_demo():
    words = [sys.executable, RECIPE, "--seeds", "1", "--epochs", "1", "--samples", "500"]
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    cells = [line.strip("| ").split(" | ") for line in done.stdout.splitlines() if line.startswith("|")][2:]
    accuracy = {row[0]: float(row[1]) for row in cells}
    plan = {row[0]: int(row[3].replace(",", "")) for row in cells}
    assert abs(accuracy["bfloat16 and 8-bit state"] - accuracy["Everything in float32"]) < 3
    assert plan["Biases and head"] < plan["8-bit state"] < plan["Everything in float32"]
