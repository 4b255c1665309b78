"""What a tuned GGUF model is saved as: llama.cpp's adapter, PEFT's folder, and a merged file."""

import json

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file

import onert_train as ot
from onert_train.adapt.lora import save_adapter, with_trained
from onert_train.ir.errors import FileError, OptionError, UnsupportedError
from onert_train.ir.graph import Storage
from tests.formats.gguf_files import causal, decoded_tensors, write_file, write_model
from tests.formats.gguf_oracle import with_random_adapters

QUERY = "blk.0.attn_q.weight"
FORMS = ["adapter.gguf", "adapter.safetensors", "adapter-v1.5"]


@pytest.fixture
def base(tmp_path):
    return ot.load(write_model(tmp_path / "m.gguf", blocks=1, storage="Q4_0", metadata={"words": ["a", "b"]}))


def factors(model):
    return {
        x.name: x.data
        for x in model.graph.operands
        if x.storage is Storage.CONSTANT and x.name in model.added
    }


def fields(path):
    return {key: field.contents() for key, field in gguf.GGUFReader(path).fields.items()}


@pytest.mark.parametrize("name", FORMS)
def test_an_adapter_comes_back_whole(base, name, tmp_path):
    tuned, x = with_random_adapters(base), causal([[3, 1, 4, 1, 5]])
    save_adapter(tuned, {}, tmp_path / name)
    again = ot.load_adapter(base, tmp_path / name)
    np.testing.assert_array_equal(*(ot.Session(each).run(x)[0] for each in (again, tuned)))


def test_the_gguf_adapter_has_what_llama_cpp_asks_for(base, tmp_path):
    save_adapter(tuned := with_random_adapters(base), {}, path := tmp_path / "adapter.gguf")
    wanted = {"general.architecture": "llama", "general.type": "adapter", "adapter.type": "lora"}
    assert fields(path).items() >= (wanted | {"adapter.lora.alpha": 3.0}).items()
    ours = {name.replace("/", ".").lower(): x for name, x in factors(tuned).items()}
    np.testing.assert_equal(decoded_tensors(path), ours)


def test_pefts_folder_has_the_query_rows_in_the_order_of_transformers(base, tmp_path):
    save_adapter(tuned := with_random_adapters(base), {}, tmp_path / "peft")
    tensors = load_file(tmp_path / "peft/adapter_model.safetensors")
    theirs = tensors["base_model.model.model.layers.0.self_attn.q_proj.lora_B.weight"]
    np.testing.assert_array_equal(
        theirs[8:16], factors(tuned)[f"{QUERY}/lora_B"][[8, 10, 12, 14, 9, 11, 13, 15]]
    )


def test_other_tools_adapters_are_scaled_as_those_tools_do(base, tmp_path):
    a, b = np.ones((4, 32), np.float32), np.ones((32, 4), np.float32)
    kind = {"general.type": "adapter", "adapter.type": "lora"}
    path = write_file(tmp_path / "a.gguf", "llama", kind, {f"{QUERY}.lora_a": a, f"{QUERY}.lora_b": b}, "F16")
    tuned = ot.load_adapter(base, path)
    assert tuned.source.alpha == 4
    save_adapter(tuned, {}, tmp_path / "peft")
    config = json.loads((settings := tmp_path / "peft/adapter_config.json").read_text())
    settings.write_text(json.dumps(config | {"use_rslora": True}))
    assert ot.load_adapter(base, tmp_path / "peft").source.alpha == 8
    settings.write_text(json.dumps(config | {"use_dora": True}))
    with pytest.raises(UnsupportedError, match="use_dora"):
        ot.load_adapter(base, tmp_path / "peft")


@pytest.mark.parametrize(
    ("other", "message"),
    [({"seed": 1}, "has other values"), ({"architecture": "qwen2"}, "the architecture 'llama'")],
)
def test_an_adapter_is_refused_by_another_model(base, other, message, tmp_path):
    save_adapter(with_random_adapters(base), {}, tmp_path / "a.gguf")
    model = ot.load(write_model(tmp_path / "other.gguf", blocks=1, storage="Q4_0", **other))
    with pytest.raises(FileError, match=message):
        ot.load_adapter(model, tmp_path / "a.gguf")


def test_an_adapter_that_would_lose_a_trained_norm_is_not_written(base, tmp_path):
    with pytest.raises(OptionError, match=r"'output_norm.weight' is tuned too"):
        save_adapter(ot.add_lora(base), {"output_norm.weight": np.ones(32, np.float32)}, tmp_path / "a.gguf")


@pytest.mark.parametrize(("strength", "storage"), [(1, "Q8_0"), (0.02, "F16")])
def test_a_merged_file_keeps_the_change_and_all_else(base, strength, storage, tmp_path):
    tuned = with_random_adapters(base)
    a, b = (factors(tuned)[f"{QUERY}/lora_{x}"] for x in "AB")
    tuned = with_trained(
        ot.add_lora(base, rank=2, alpha=3), {f"{QUERY}/lora_A": a, f"{QUERY}/lora_B": b * strength}
    )
    with pytest.warns(UserWarning, match=f"1 as {storage}"):
        tuned.write(path := tmp_path / "merged.gguf")
    before, after, change = (
        decoded_tensors(tmp_path / "m.gguf"),
        decoded_tensors(path),
        1.5 * strength * b @ a,
    )
    assert list(before) == list(after)
    assert np.linalg.norm(after.pop(QUERY) - before.pop(QUERY) - change) < 0.1 * np.linalg.norm(change)
    np.testing.assert_equal(after, before)
    assert {x.tensor_type.name for x in gguf.GGUFReader(path).tensors} == {"F32", "Q4_0", storage}
    assert fields(path) == fields(tmp_path / "m.gguf")
    save_adapter(tuned, {}, tmp_path / "a.gguf")
    with pytest.raises(FileError, match="not a merged export"):
        ot.load_adapter(ot.load(path), tmp_path / "a.gguf")


def test_an_untrained_model_is_written_as_it_was(base, tmp_path):
    ot.add_lora(base).write(tmp_path / "same.gguf")
    assert (tmp_path / "same.gguf").read_bytes() == (tmp_path / "m.gguf").read_bytes()
    with pytest.raises(OptionError, match=r"End the name in .gguf"):
        base.write(tmp_path / "same.onnx")
