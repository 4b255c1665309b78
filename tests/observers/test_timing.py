import itertools
import json
import tracemalloc

import numpy as np
import pytest

import onert_train as ot
from onert_train.observers import Observer, Profile, Trace, timing
from tests.observers.models import RUNTIMES, X, Y, branching, trainer
from tests.support import assert_close


def tracks(path):
    """The slices of each named track, once the file has been held to the trace event format's rules."""
    events = json.loads(path.read_text())["traceEvents"]
    assert all(event["ph"] in "XMi" and type(event["pid"]) is int for event in events)
    names = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    found = {name: [] for name in names.values()}
    for event in events:
        if event["ph"] == "X":
            assert event["ts"] >= 0 and event["dur"] >= 0
            found[names[event["tid"]]].append(event)
    for slices in found.values():
        assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-3 for a, b in itertools.pairwise(slices))
    return found


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_traced_step_is_whole_and_trains_the_same(runtime, tmp_path):
    profile = Profile()
    watched, plain = trainer(profile, Trace(tmp_path / "t.json"), **RUNTIMES[runtime]), trainer()
    for _ in range(2):
        assert watched.step(X, Y) == pytest.approx(plain.step(X, Y), rel=1e-4)
    assert_close(watched.weights, plain.weights)

    found = tracks(tmp_path / "t.json")
    runs = found.pop("runs")
    assert [run["name"] for run in runs] == ["training"] * 2
    assert set(found) == {row.backend for row in profile.rows}
    assert set(RUNTIMES[runtime].get("placement", {}).values()) <= set(found)
    layers = [event for slices in found.values() for event in slices]
    assert len(layers) == round(2 * sum(row.calls for row in profile.rows))
    for event in layers:
        assert any(0 <= event["ts"] - run["ts"] <= run["dur"] - event["dur"] for run in runs)
    head = [event for event in layers if event["args"]["layer"] == "head"]
    assert {(event["cat"], event["name"]) for event in head} == {
        (phase, f"@5 FULLY_CONNECTED {phase}") for phase in ("forward", "backward", "update")
    }
    assert any("float32[4, 20]" in event["args"]["inputs"] for event in head)


def test_a_long_trace_does_not_grow_in_memory(tmp_path):
    session = ot.Session(branching(), observers=[Trace(tmp_path / "t.json")])
    session.run([X])
    tracemalloc.start()
    for _ in range(200):
        session.run([X])
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(tracks(tmp_path / "t.json")["runs"]) == 201
    assert held < (tmp_path / "t.json").stat().st_size / 4


def test_a_trace_ends_at_its_limit_and_says_so(tmp_path):
    session = ot.Session(branching('a"\n\\'), observers=[Trace(tmp_path / "t.json", max_events=1)])
    for _ in range(3):
        session.run([X])
    found = tracks(tmp_path / "t.json")
    assert len(found["runs"]) == 1 and "max_events reached" in (tmp_path / "t.json").read_text()
    assert 'a"\n\\' in {event["args"]["layer"] for event in found["native"]}


def test_a_trace_that_cannot_be_written(tmp_path):
    with pytest.raises(ot.Error, match="cannot write"):
        Trace(tmp_path / "absent" / "t.json")
    with pytest.raises(ot.Error, match="expected a path"):
        Trace(None)
    watched = trainer(Trace(tmp_path / "t.json"))
    (tmp_path / "t.json").unlink()
    with pytest.warns(UserWarning, match="the trace ends here"):
        first = watched.step(X, Y)
    assert watched.step(X, Y) < first


@pytest.mark.parametrize("backend", ["reference", "xla:nchw"])
def test_the_profile_by_a_clock_that_ticks_once_a_reading(backend, monkeypatch):
    monkeypatch.setattr(timing, "perf_counter_ns", itertools.count(step=1000).__next__)
    profile = Profile()
    session = ot.Session(branching(), backends=[backend], observers=[profile])
    session.run([X])
    profile.reset()
    assert "No runs" in str(profile)
    for _ in range(3):
        session.run([X])
    rows = [row for row in profile.rows if row.backend != "builtin"]
    assert [(row.layer.position, row.calls, row.forward, row.backward) for row in rows] == [
        (position, 1, pytest.approx(1e-6), 0) for position in range(6)
    ]
    assert sum(row.share for row in profile.rows) == pytest.approx(1)
    convolution, product = 2 * (4 * 16 * 5 * 2) / 1000, 2 * (4 * 3 * 20) / 1000
    assert [row.gflops for row in rows] == [convolution, convolution, None, None, None, product]


def test_the_profile_keeps_kinds_of_run_apart_and_names_plain():
    profile = Profile()
    watched = trainer(profile, model=branching("a\x1b[2J"))
    watched.fit(X, Y, validation=(X, Y), progress=False)
    training, evaluation = str(profile).split("\n\n")
    assert "1 training run" in training and "Backward" in training and "Update" in training
    assert "1 evaluation run" in evaluation and "Backward" not in evaluation
    assert "a\\x1b[2J" in training


def test_an_error_in_the_users_observer_ends_the_run_and_the_trace_stays_whole(tmp_path):
    class Refuse(Observer):
        needs_values = True

        def after_layer(self, event):
            if not all(np.isfinite(value).all() for value in event.values()):
                raise FloatingPointError(event.layer.name)

    session = ot.Session(branching(), observers=[Refuse(), Trace(tmp_path / "t.json")], executor="parallel")
    session.run([X])
    with pytest.raises(FloatingPointError, match=r"left|right"):
        session.run([X + np.inf])
    session.run([X])
    assert len(tracks(tmp_path / "t.json")["runs"]) == 3
