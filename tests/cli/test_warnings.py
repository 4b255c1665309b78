import numpy as np
import pytest

from tests.formats.test_metadata import described


@pytest.mark.filterwarnings("always")
def test_what_an_export_leaves_out_is_said_once(cli, tmp_path):
    x = np.random.default_rng(0).integers(256, size=(20, 4, 4, 3), dtype=np.uint8)
    np.savez(tmp_path / "data.npz", x=x, y=["ant", "bee"] * 10)
    words = "--new-head", "--learning-rate", 0.01, "--force", "--export", tmp_path / "tuned.tflite"
    run = cli(described(tmp_path / "pets.tflite"), "--data", tmp_path / "data.npz", *words)
    assert run.status == 0, run.err
    assert run.err.count("the former labels in de.txt") == 1
    assert "en.txt" not in run.err
    assert "from the model's metadata" in run.field("Preprocess")
