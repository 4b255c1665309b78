"""GGUF language models: what they compute, and which files are refused."""

import struct

import numpy as np
import pytest

import onert_train as ot
from onert_train.cli import main
from onert_train.formats.gguf.reader import generation_form, gguf_of
from onert_train.ir.errors import FileError
from tests.formats import gguf_oracle
from tests.formats.gguf_files import causal, write_model
from tests.formats.gguf_oracle import CASES, TOKENS, with_random_adapters, write_case

WINDOWED = {"settings": {"attention.sliding_window": 3, "attention.sliding_window_pattern": 2}}


def assert_agrees(name, folder, expected, backends=None):
    model, x, y = ot.load(write_case(name, folder)), causal(TOKENS[:, :-1]), TOKENS[:, 1:]
    logits = ot.Session(model, backends=backends).run(x)[0]
    np.testing.assert_allclose(logits[:, 1::5], expected["logits"], atol=1e-4)
    trainer = ot.Trainer(
        with_random_adapters(model),
        loss=ot.losses.SparseCategoricalCrossentropy(from_logits=True),
        optimizer=ot.optimizers.SGD(0.1),
        batch_size=2,
        backends=backends,
    )
    np.testing.assert_allclose(gguf_oracle.summary(trainer.gradients(x, y)), expected["gradients"], atol=2e-5)
    assert trainer.step(x, y) == pytest.approx(expected["loss"], rel=1e-5)


@pytest.mark.parametrize("name", CASES)
def test_logits_and_adapter_gradients_are_those_recorded_from_transformers_and_peft(name, tmp_path):
    with np.load(gguf_oracle.RECORD) as record:
        assert_agrees(
            name, tmp_path, {key: record[f"{name} {key}"] for key in ("logits", "loss", "gradients")}
        )


@pytest.mark.thorough
@pytest.mark.parametrize("name", CASES)
def test_the_reference_backend_agrees_with_transformers_and_peft(name, tmp_path):
    pytest.importorskip("peft")
    assert_agrees(name, tmp_path, gguf_oracle.measure(name, tmp_path), ["reference"])


def test_sequences_that_share_a_prefix_give_what_each_gives_alone(tmp_path):
    session = ot.Session(ot.load(write_model(tmp_path / "m.gguf", "gemma3", **WINDOWED)))
    alone = session.run(causal([[1, 2, 3, 4, 5], [1, 2, 6, 7, 8]]))[0]
    trie = [[1, 2, 3, 4, 5, 6, 7, 8, 0]], [[0, 1, 2, 3, 4, 2, 3, 4, 0]], [[8, 8, 5, 5, 5, 8, 8, 8, 0]]
    together = session.run([np.array(x, np.int32) for x in trie])[0][0]
    np.testing.assert_allclose(together[:8], [*alone[0], *alone[1, 2:]], atol=1e-5)


def test_generation_with_a_cache_gives_the_logits_of_the_whole_sequence(tmp_path):
    model = with_random_adapters(ot.load(write_model(tmp_path / "m.gguf", "gemma3", **WINDOWED)))
    tokens, positions, ends = x = causal(TOKENS[:, :7])
    whole, session = ot.Session(model).run(x)[0], ot.Session(generation_form(model))
    first, *cache = session.run([each[:, :6] for each in x] + [np.zeros((2, 2, 0, 8), np.float32)] * 4)
    # With an unused slot in front.
    masks = [np.pad(each, ((0, 0), (1, 0))) for each in (positions, ends + 1)]
    cache = [np.pad(each, ((0, 0), (0, 0), (1, 0), (0, 0)), constant_values=9) for each in cache]
    second = session.run([tokens[:, 6:], *masks, *cache])[0]
    np.testing.assert_allclose(np.concatenate([first, second], 1), whole[:, 5:], atol=1e-5)


def test_every_sixth_block_of_gemma_sees_the_whole_past(tmp_path):
    path = write_model(tmp_path / "m.gguf", "gemma3", blocks=7, settings={"attention.sliding_window": 4})
    assert ot.load(path).source.settings.windows == (4, 4, 4, 4, 4, 0, 4)


def test_plan_shows_the_step_that_chats_would_train(tmp_path, capsys):
    assert main(["plan", str(write_model(tmp_path / "m.gguf", blocks=1)), "--input-shape", "1x24"]) == 0
    shown = capsys.readouterr().out
    assert "float32[1, 24, 48]" in shown
    assert "on 7 kernels" in shown


def test_the_gradient_check_reaches_every_weight(tmp_path):
    report = ot.gradcheck(ot.load(write_model(tmp_path / "m.gguf", "qwen3", blocks=1)))
    assert report.ok
    assert [weight.norm > 0 for weight in report.weights] == [True] * 5


def test_weights_are_not_judged_by_their_values(tmp_path):
    regular = {
        "blk.0.attn_v.weight": np.eye(16, 32, dtype=np.float32),
        "blk.0.ffn_norm.weight": np.arange(32, dtype=np.float32) % 2,
    }
    model = ot.load(write_model(tmp_path / "m.gguf", storage="F32", blocks=1, tied=False, tensors=regular))
    assert {weight.frozen_because for weight in ot.list_weights(model)} == {None}
    assert len(ot.add_lora(model).added) == 2 * 7
    assert ot.add_lora(model, layers="output.weight").added == (
        "output.weight/lora_A",
        "output.weight/lora_B",
    )


def test_the_metadata_is_read_by_type(tmp_path):
    metadata = {"words": ["a", "", "žluť"], "kinds": [1, 3], "yes": True}
    file = gguf_of(ot.load(write_model(tmp_path / "m.gguf", metadata=metadata)))
    assert (list(file.strings("words")), list(file.numbers("kinds")), file.flag("yes")) == tuple(
        metadata.values()
    )
    assert file.text("absent", "default") == "default"
    with pytest.raises(FileError, match="its yes is not a whole number"):
        file.integer("yes", 0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architecture": "mamba"}, "architecture 'mamba'.*llama, qwen2"),
        ({"storage": "MXFP4"}, "stores token_embd.weight as MXFP4"),
        ({"settings": {"expert_count": 8}}, "mixture of experts"),
        ({"settings": {"attention.head_count": [4, 2]}}, "for each block"),
        ({"settings": {"rope.scaling.type": "longrope"}}, "'longrope'"),
        ({"settings": {"block_count": 10**6}}, "block_count is 1,000,000"),
        ({"settings": {"block_count": 1}}, "has the tensor blk.1"),
        ({"settings": {"embedding_length": None}}, "has no llama.embedding_length"),
        ({"settings": {"rope.freq_base": float("nan")}}, "freq_base is nan"),
        ({"settings": {"feed_forward_length": 96}}, r"ffn_gate.weight has the shape \[64, 32\]"),
        ({"tensors": {"output_norm.weight": None}}, "no tensor output_norm.weight"),
        ({"metadata": {"split.count": 3}}, "one of 3 parts"),
        ({"metadata": {"general.type": "adapter"}}, "is an adapter"),
    ],
)
def test_an_unknown_or_inconsistent_model_is_refused_at_load(changes, message, tmp_path):
    with pytest.raises(ot.Error, match=message):
        ot.load(write_model(tmp_path / "m.gguf", **changes))


def _patched(after, skipped, code, value):
    def patch(content):
        at = content.index(after) + len(after) + skipped
        return content[:at] + struct.pack(code, value) + content[at + struct.calcsize(code) :]

    return patch


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[:300], "ends inside its header"),
        (lambda content: content[:-100], "cut short"),
        (_patched(b"GGUF", 0, ">I", 3), "big-endian"),
        (_patched(b"GGUF", 4, "<Q", 2**60), "tensors, and the limit"),
        (_patched(b"words", 8, "<Q", 2**40), "strings, and the limit"),
        (_patched(b"words", 16, "<Q", 2**64 - 1), "ends inside its header"),
        (_patched(b"words", 4, "<I", 9), "values of type 9"),
        (_patched(b"output_norm.weight", 16, "<Q", 0), "overlap"),
        (_patched(b"output_norm.weight", 16, "<Q", 1), "not aligned"),
        (_patched(b"output_norm.weight", 12, "<I", 77), "as type 77"),
    ],
)
def test_a_damaged_header_is_refused(damage, message, tmp_path):
    path = write_model(tmp_path / "m.gguf", metadata={"words": ["a", "b"]})
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ot.Error, match=message):
        ot.load(path)
