import gc
import json
import struct
from pathlib import Path

import numpy as np
import pytest

import onert_train as ot
from onert_train.compat import infer, watching
from onert_train.compat.config import Config
from onert_train.compat.experimental import train

DEFAULTS = {
    "backends": ["native", "reference"],
    "placement": {},
    "executor": "linear",
    "planner": "wic",
    "threads": None,
    "sequence_limit": None,
}


@pytest.fixture
def environment(monkeypatch):
    def set_keys(text):
        for item in text.split():
            monkeypatch.setenv(*item.split("=", 1))

    return set_keys


def package(config):
    Path("p/metadata").mkdir(parents=True)
    Path("p/m.circle").write_bytes(Path("m.circle").read_bytes())
    Path("p/metadata/MANIFEST").write_text(json.dumps({"models": ["m.circle"], "configs": ["config.cfg"]}))
    Path("p/metadata/config.cfg").write_text("\n".join(config.split()))
    return "p"


@pytest.mark.parametrize(
    ("keys", "changes"),
    [
        ("BACKENDS=acl_cl;ruy NUM_THREADS=-1 OP_SEQ_MAX_NODE=0 EXECUTOR= FP16_ENABLE=1", {}),
        ("BACKENDS=reference;cpu", {"backends": ["reference", "native"]}),
        ("OP_BACKEND_ALLOPS=reference", {"backends": ["reference", "native"]}),
        ("OP_BACKEND_Pool2D=reference OP_BACKEND_Conv2D=ruy", {"placement": {0: "native", 2: "reference"}}),
        (
            "OP_BACKEND_FullyConnected=reference OP_BACKEND_MAP=5=cpu;99=cpu",
            {"placement": {4: "reference", 5: "native"}},
        ),
        ("EXECUTOR=Parallel CPU_MEMORY_PLANNER=FirstFit", {"executor": "parallel", "planner": "firstfit"}),
        ("NUM_THREADS=1 OP_SEQ_MAX_NODE=2", {"threads": 1, "sequence_limit": 2}),
    ],
)
def test_keys_become_runtime_arguments(environment, data, keys, changes):
    environment(keys)
    model = ot.load("m.circle")
    assert Config({}).runtime(model) == DEFAULTS | changes
    np.testing.assert_allclose(
        infer.session("m.circle").infer([data[0][:1]])[0], ot.Session(model).run([data[0][:1]])[0], atol=1e-5
    )


def test_the_layout_goes_to_xla(monkeypatch):
    monkeypatch.setattr("onert_train.compat.config.load_backend", str)  # Importing JAX is slow.
    runtime = Config({"ACL_LAYOUT": "NCHW"}, "xla").runtime(ot.load("m.circle"))
    assert runtime["backends"] == ["xla:nchw", "reference"]


@pytest.mark.parametrize(
    "keys",
    [
        "EXECUTOR=Fast",
        "NUM_THREADS=many",
        "OP_BACKEND_MAP=cpu",
        "BACKENDS=tpu",
        "OP_BACKEND_Softmax=tpu",
        "USE_SCHEDULER=1",
    ],
)
def test_a_bad_value_names_its_key(environment, keys):
    environment(keys)
    with pytest.raises(ot.Error, match=keys.partition("=")[0]):
        infer.session("m.circle").prepare()
    ot.Session(ot.load("m.circle"))


@pytest.mark.parametrize(
    ("keys", "files"),
    [
        ("TRACING_MODE=1 MINMAX_DUMP=ON", {"trace.chrome.json", "minmax.bin"}),
        ("TRACING_MODE=false MINMAX_DUMP=0", set()),
        ("TRACE_FILEPATH=w/t.json MINMAX_FILEPATH=w/r.bin", {"t.json", "r.bin"}),
        ("GRAPH_DOT_DUMP=1", {"compilation-1"}),
    ],
)
def test_observers_write_in_the_workspace(environment, data, keys, files):
    Path("w").mkdir()
    environment(f"WORKSPACE_DIR=w {keys}")
    trainer = train.session("m.circle")
    trainer.compile("sgd", "mean_squared_error", batch_size=2)
    trainer.train_step([data[0][:2]], [data[1][:2]])
    assert {path.name for path in Path("w").iterdir()} == files


def test_every_runs_ranges_are_saved_in_the_end(environment, data, monkeypatch):
    environment("MINMAX_DUMP=1")
    monkeypatch.setattr(watching, "_PROMPT_SAVES", 1)
    session = infer.session("m.circle")
    for _ in range(3):
        session.infer([data[0][:1]])
    del session
    gc.collect()
    assert struct.unpack_from("<3I", Path("minmax.bin").read_bytes())[2] == 3


@pytest.mark.parametrize("key", ["ONERT_LOG_ENABLE", "ENABLE_LOG"])
def test_the_log(environment, data, capsys, key):
    environment(f"{key}=1")
    infer.session("m.circle").infer([data[0][:1]])
    assert "lowered" in capsys.readouterr().err


def test_profiling_feeds_the_scheduler(environment, data):
    environment("USE_SCHEDULER=1 PROFILING_MODE=1 EXECUTOR=Dataflow")
    infer.session("m.circle").prepare()
    assert "Conv2D" in json.loads(Path("exec_time.json").read_text())["cpu"]
    environment("PROFILING_MODE=0")
    assert infer.session("m.circle").infer([data[0][:1]])[0].shape == (1, 3)


def test_a_package_configures_only_its_own_session_and_the_environment_wins(environment):
    with pytest.raises(ot.Error, match="EXECUTOR is 'Fast'"):
        infer.session(package("EXECUTOR=Fast")).prepare()
    infer.session("m.circle").prepare()
    environment("EXECUTOR=Linear")
    infer.session("p").prepare()


def test_a_package_does_not_choose_where_files_go(data):
    Path("w").mkdir()
    path = package("TRACING_MODE=1 WORKSPACE_DIR=w TRACE_FILEPATH=w/t MINMAX_FILEPATH=w/m")
    with pytest.warns(UserWarning, match="is ignored"):
        infer.session(path).infer([data[0][:1]])
    Path("trace.chrome.json").unlink()
    Path("trace.chrome.json").symlink_to("w/t")
    with pytest.warns(UserWarning), pytest.raises(ot.Error, match="through the link"):
        infer.session(path).prepare()
    assert not list(Path("w").iterdir())
