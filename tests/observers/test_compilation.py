import io
import re
import shutil
import subprocess
from xml.etree import ElementTree

import pytest

import onert_train as ot
from onert_train.observers import Dump, Log, Observer
from tests.observers.models import X, Y, branching, trainer
from tests.support import assert_identical

MIXED = {"placement": {1: "xla:nchw", 3: "reference"}}
NAME = '"]; x [\\N &lt;\x1b\n\\'


def test_a_dump_of_each_stage_of_each_compilation(tmp_path):
    trainer(Dump(tmp_path), **MIXED)
    ot.Session(branching(), observers=[Dump(tmp_path)]).run([X])
    stages = {
        "compilation-1": ["model", "trainable", "placed", "layouts", "permutes", "lowered", "training-plan"],
        "compilation-2": ["model", "placed", "lowered", "inference-plan"],
    }
    assert {str(path.relative_to(tmp_path)) for path in tmp_path.glob("*/*")} == {
        f"{folder}/{number}-{stage}.{suffix}"
        for folder, names in stages.items()
        for number, stage in enumerate(names, 1)
        for suffix in ("txt", "dot")
    }
    text = (tmp_path / "compilation-1/7-training-plan.txt").read_text()
    assert re.search(r"variable %\d+: float32\[3, 20\] 'head/k'", text)
    assert re.search(r"float32\[4, 3\] at lane\+\d+ = MatMul\(.*'head', forward, body, native", text)
    picture = (tmp_path / "compilation-1/7-training-plan.dot").read_text()
    assert picture.count("subgraph cluster") == text.count("\nsequence ") > 3
    colours = set(re.findall(r', (\w+)", shape=box.*fillcolor="(#\w+)"', picture))
    assert sorted(backend for backend, _ in colours) == ["builtin", "native", "reference", "xla"]
    assert len({colour for _, colour in colours}) == 4
    assert re.search("variable.*cylinder", picture) and re.search("constant.*note", picture)


def test_names_stay_text(tmp_path):
    stream = io.StringIO()
    trainer(Dump(tmp_path), Log(stream), model=branching(NAME))
    for text in (stream.getvalue(), *(path.read_text() for path in tmp_path.glob("*/*"))):
        assert text.replace("\n", "").isprintable()
    if not shutil.which("dot"):
        pytest.skip("Graphviz is not installed")
    (picture,) = tmp_path.glob("*/*plan.dot")
    svg = subprocess.run(["dot", "-Tsvg", picture], capture_output=True, check=True).stdout
    assert '@0 CONV_2D "]; x [\\N &lt;\\x1b\\n\\' in ElementTree.fromstring(svg).itertext()


def test_a_dump_folder_that_cannot_be_made(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ot.Error, match="cannot write dumps"):
        Dump(tmp_path / "file")


def test_the_log(capsys):
    class Outcome(Observer):
        def after_compile(self, compiled):
            self.compiled = compiled

    outcome = Outcome()
    plan = trainer(Log(), outcome, **MIXED).plan
    log = capsys.readouterr().err
    for pattern in (
        r"native runs \d+ operations of @0, @2, @5, loss",
        r"NCHW for 2 operations of @1\n",
        r"Transpose of %\d+ from float32\[4, 4, 4, 2\] to float32\[4, 2, 4, 4\], for @1 CONV_2D forward",
        r"Permute of %0 float32\[4, 4, 4, 2\] from the host to xla, in the body",
        r"Permute of .* from the host to xla, in the body, for @1 CONV_2D backward",
        r"native fuses Conv2D \+ BiasAdd \+ Clip, in @0 CONV_2D forward",
        r"native shares %\d+ float32\[4, 4, 4, 5\] with reference, without a Permute",
        r"sequence \d+ on reference, body: 1 operation of @3",
        rf"arena: .* 1 replica of {outcome.compiled.lane_bytes / 1024:.1f} KiB",
    ):
        assert re.search(pattern, log), pattern
    assert (
        outcome.compiled.lane_bytes
        == plan.bytes_by_kind["gradients"] + plan.bytes_by_kind["activations and scratch"]
    )


def test_dumps_and_the_log_leave_the_step_as_one_call(tmp_path):
    stream = io.StringIO()
    watched, plain = trainer(Dump(tmp_path), Log(stream)), trainer()
    assert watched.step(X, Y) == plain.step(X, Y) and watched.plan == plain.plan
    assert_identical(watched.weights, plain.weights)
    assert "on native, prologue+body+epilogue+update" in stream.getvalue()
