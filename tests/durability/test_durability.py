import re
import subprocess
import sys
from pathlib import Path


def test_killed_and_failing_runs_resume_to_the_same_bytes():
    command = [sys.executable, "-m", "tests.durability", "--kills", "5", "--stride", "211"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    counts = re.findall(r"all (\d+) resumed", done.stdout)
    assert len(counts) == 6
    assert "0" not in counts
