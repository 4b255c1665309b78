"""The short form of `python -m tests.fuzz`, for models."""

from contextlib import closing

import pytest

from tests.formats.onnx.files import save
from tests.fuzz import sanitizers, targets_models
from tests.fuzz.campaign import Campaign
from tests.fuzz.supervisor import Supervisor
from tests.fuzz.test_limits import endless


@pytest.fixture(scope="module")
def campaign(tmp_path_factory):
    return Campaign(tmp_path_factory.mktemp("fuzz"), [target.name for target in targets_models.TARGETS])


def test_the_sound_networks_run(campaign):
    cases = [f"{name}/{x}/sound" for name in ("tflite", "onnx", "nnpackage") for x in campaign.samples[name]]
    cases.append("gguf/with-adapter/sound")
    tally = campaign.run(cases)
    assert tally.total["clean"] == len(cases), str(tally)


@pytest.mark.parametrize(
    ("count", "sanitize"), [(200, False), pytest.param(100, True, marks=pytest.mark.thorough)]
)
def test_a_damaged_model_runs_or_is_refused(campaign, count, sanitize):
    if sanitize and not sanitizers.runtime():
        pytest.skip("needs clang and libclang-rt-dev")
    tally = campaign.run(campaign.cases(count, seed=count), sanitize)
    assert not tally.findings, str(tally)
    assert tally.total["reached a C kernel"] > count / 5


def test_a_case_is_the_same_every_time(campaign, tmp_path):
    for case in campaign.cases(20, seed=0):
        first, second = (campaign.write(case, tmp_path / name) for name in "ab")
        assert first.is_dir() or first.read_bytes() == second.read_bytes()


def test_the_kernels_read_constants_at_any_address(campaign, tmp_path):
    """ONNX puts a tensor's bytes wherever they fall."""
    if not sanitizers.runtime():
        pytest.skip("needs clang and libclang-rt-dev")
    with closing(Supervisor(sanitize=True)) as supervisor:
        for name in ("dense", "GRU", "quantized"):
            content = campaign.samples["onnx"][f"{name}.onnx"].read_bytes()
            for shift in range(4):
                doc_string = bytes([6 << 3 | 2, shift, *b"x" * shift])
                (path := tmp_path / f"{name}{shift}.onnx").write_bytes(doc_string + content)
                result = supervisor.run("onnx", path)
                assert result["outcome"] == "clean", result


def test_a_case_that_takes_too_long_is_a_finding_and_the_next_still_runs(tmp_path):
    with closing(Supervisor(seconds=0.7)) as supervisor:
        slow = supervisor.run("onnx", save(tmp_path / "endless.onnx", endless("last rows")))
        assert (slow["outcome"], slow["kind"].split()[0]) == ("finding", "timeout")
        assert supervisor.run("onnx", tmp_path / "missing.onnx")["outcome"] == "refused"
