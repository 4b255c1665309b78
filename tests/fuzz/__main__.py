"""Damages files and uses them. Anything but a clean run or an `ot.Error` is a finding."""

import argparse
import sys
import tempfile
from pathlib import Path

from tests.fuzz import sanitizers
from tests.fuzz.campaign import Campaign
from tests.fuzz.supervisor import SECONDS
from tests.fuzz.target import all_targets

parser = argparse.ArgumentParser("python -m tests.fuzz", description=__doc__)
parser.add_argument("--cases", type=int, default=1000)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--targets", nargs="+", default=[], choices=list(all_targets()))
parser.add_argument("--samples", nargs="+", default=[], type=Path, metavar="DIR", help="more files to damage")
parser.add_argument("--sanitize", action="store_true", help="run the C under AddressSanitizer and UBSan")
parser.add_argument("--replay", nargs="+", default=[], metavar="TARGET/SAMPLE/SEED", help="only these cases")
parser.add_argument("--seconds", type=float, default=SECONDS, help="the cap on one case")
parser.add_argument("--keep", type=Path, default=Path("build/fuzz/findings"), help="where findings' files go")
arguments = parser.parse_args()
if arguments.sanitize and not sanitizers.runtime():
    parser.error("--sanitize needs clang and libclang-rt-dev")

with tempfile.TemporaryDirectory() as folder:
    names = arguments.targets or [case.partition("/")[0] for case in arguments.replay]
    campaign = Campaign(Path(folder), names, arguments.samples)
    cases = arguments.replay or campaign.cases(arguments.cases, arguments.seed)
    tally = campaign.run(cases, arguments.sanitize, arguments.keep, arguments.seconds)
print(tally)
sys.exit(bool(tally.findings))
