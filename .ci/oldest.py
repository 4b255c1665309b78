"""Prints the oldest versions that pyproject.toml allows, for pip: `oldest.py base` or `oldest.py extras`."""

import re
import sys
import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
extras = [each for name, each in project["optional-dependencies"].items() if name not in ("test", "bench")]
for requirements in {"base": [project["dependencies"]], "extras": extras}[sys.argv[1]]:
    for requirement in requirements:
        if bound := re.match(r"([\w.-]+)>=([\d.]+)", requirement):
            print(f"{bound[1]}=={bound[2]}")
        elif not requirement.startswith(f"{project['name']}["):
            sys.exit(f"{requirement} has no lower bound")
