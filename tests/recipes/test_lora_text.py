import re
import runpy
import sys
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError

import onert_train as ot

RECIPE = runpy.run_path(str(Path(__file__).parents[2] / "recipes" / "lora_text.py"))


@pytest.mark.thorough
def test_two_epochs_teach_minilm_the_example(monkeypatch, capsys, tmp_path):
    try:
        original, _ = (hf_hub_download(RECIPE["MODEL"], name) for name in RECIPE["FILES"])
    except LocalEntryNotFoundError as error:
        pytest.skip(f"MiniLM is not in the cache, and the Hugging Face hub cannot be reached: {error}")
    monkeypatch.setattr(sys, "argv", ["lora_text.py", "--epochs", "2", "--output", str(tmp_path)])
    RECIPE["main"]()
    printed = capsys.readouterr().out
    before, after = map(float, re.search(r"^accuracy +([\d.]+)% +([\d.]+)%", printed, re.M).groups())
    assert after > max(before, 60)
    adapter = tmp_path / "adapter.safetensors"
    assert adapter.stat().st_size < 2**20  # Half of it is the tokenizer.
    for model in (ot.load_adapter(ot.load(original), adapter), ot.load(tmp_path / "model.onnx")):
        assert model.classes == ("account", "billing", "delivery")
