"""Makes cases, has them run, and counts the outcomes. A case is named "target/sample/seed"."""

import shutil
from collections import Counter, defaultdict
from contextlib import closing
from random import Random

from tests.fuzz.supervisor import SECONDS, Supervisor
from tests.fuzz.target import all_targets

_LARGEST_SAMPLE = 2**18


class Tally:
    def __init__(self):
        self.counts = defaultdict(Counter)  # For each target.
        self.findings = defaultdict(list)  # For each kind: its cases' names and details.

    def add(self, case, result):
        counts = self.counts[case.partition("/")[0]]
        counts.update(["cases", result["outcome"], *["reached a C kernel"] * result["native"]])
        if result["outcome"] == "finding":
            self.findings[result["kind"]].append((case, result["detail"]))
        elif result["outcome"] == "clean" and result["kind"]:
            counts[f"clean: {result['kind']}"] += 1

    @property
    def total(self):
        return sum(self.counts.values(), Counter())

    def __str__(self):
        lines = [
            f"== {kind}: {len(cases)} case(s), such as {cases[0][0]}\n{cases[0][1]}"
            for kind, cases in self.findings.items()
        ]
        for name, counts in {**self.counts, "all": self.total}.items():
            lines.append(
                f"{name}: " + ", ".join(f"{key} {counts[key]:,}" for key in sorted({*counts, "finding"}))
            )
        return "\n".join(lines)


def _copy(source, folder):
    folder.mkdir(parents=True)
    return (shutil.copytree if source.is_dir() else shutil.copyfile)(source, folder / source.name)


class Campaign:
    def __init__(self, folder, names=(), sample_folders=()):
        """`folder` is for its own use. Without `names`, it has every target."""
        known, self._folder, self.samples = all_targets(), folder, {}
        self.targets = {name: known[name] for name in names or known}
        for name, target in self.targets.items():
            (own := folder / "samples" / name).mkdir(parents=True)
            self.samples[name] = {path.name: path for path in target.samples(own)}
            for root in sample_folders:
                for path in sorted(root.resolve().rglob("*")):
                    if path.suffix in target.suffixes and path.stat().st_size <= _LARGEST_SAMPLE:
                        self.samples[name][f"{path.parent.name}:{path.name}"] = path

    def cases(self, count, seed):
        random, shares = Random(seed), [target.share for target in self.targets.values()]
        for name in random.choices(list(self.targets), shares, k=count):
            yield f"{name}/{random.choice(list(self.samples[name]))}/{random.getrandbits(32)}"

    def run(self, cases, sanitize=False, keep=None, seconds=SECONDS):
        """A seed of "sound" leaves the sample as it is. The files of findings are written to `keep`."""
        tally, scratch = Tally(), self._folder / "case"
        with closing(Supervisor(sanitize, seconds)) as supervisor:
            for case in cases:
                result = supervisor.run(case.partition("/")[0], self.write(case, scratch))
                tally.add(case, result)
                if keep and result["outcome"] == "finding":
                    path = self.write(case, keep / case.replace("/", "-"))
                    path.with_name("finding.txt").write_text(f"{case}\n{result['kind']}\n{result['detail']}")
        return tally

    def write(self, case, folder):
        name, sample, seed = case.split("/")
        shutil.rmtree(folder, ignore_errors=True)
        path = _copy(self.samples[name][sample], folder)
        if seed != "sound":
            self.targets[name].damage(path, Random(case))
        return path
