"""The chat task, from a file of chats to an adapter that answers them."""

import json

import numpy as np
import pytest

import onert_train as ot
from onert_train.ir.errors import DataError, OptionError
from onert_train.tasks.chat.generation import Generator
from tests.formats.gguf_files import causal, write_model

TOKENS = ["<unk>", "<s>", "</s>", *"<>[]0123456789abcdefgh"]
METADATA = {
    "tokenizer.ggml.model": "llama",
    "tokenizer.ggml.tokens": TOKENS,
    "tokenizer.ggml.token_type": [2, 3, 3] + [1] * (len(TOKENS) - 3),
    "tokenizer.ggml.add_space_prefix": False,
    "tokenizer.chat_template": "hhh{% for m in messages %}"
    "{{ '[' + m.content + ']' if m.role == 'user' else m.content + eos_token }}{% endfor %}",
}
CHATS = [{"prompt": f"{n}{'ab'[n % 2]}", "completion": ["<c>", "de"][n % 2]} for n in range(120)]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("chat") / "model.gguf"
    return write_model(path, vocabulary=len(TOKENS), blocks=1, tied=False, metadata=METADATA)


def test_an_adapter_learns_to_answer_and_to_stop(path, tmp_path):
    data, adapter, report = (tmp_path / name for name in ("chats.jsonl", "tuned.gguf", "run.html"))
    data.write_text("\n".join(map(json.dumps, [*CHATS, {"prompt": "1" * 300, "completion": "a"}])))
    result = ot.finetune(
        path, data, save_adapter=adapter, report=report, epochs=40, skip_bad=True, progress=False, threads=1
    )
    assert result.task == "chat" and result.is_held_out and "Left out 1 line" in result.cautions[0]
    assert "&lt;c&gt;" in report.read_text()
    rows = ot.predict(path, ["777a", "1000b"], adapter=adapter, progress=False).rows()
    assert list(rows) == [["record", "ended", "answer"], ["1", "yes", "<c>"], ["2", "yes", "de"]]


def test_packed_rows_score_as_the_chats_do_alone(path):
    chats, session, losses = CHATS[:10] * 7, ot.Session(ot.load(path)), []
    for chat in chats:
        answer = [*map(TOKENS.index, chat["completion"]), 2]
        tokens = [1, *map(TOKENS.index, f"hhh[{chat['prompt']}]"), *answer]
        logits = session.run(causal([tokens[:-1]]))[0][0, -len(answer) :].astype(float)
        losses += list(np.log(np.exp(logits).sum(1)) - logits[range(len(answer)), answer])
    scores = ot.evaluate(path, chats, progress=False).scores
    assert scores.samples == 2
    assert scores == pytest.approx({"loss": np.mean(losses), "perplexity": np.exp(np.mean(losses))}, rel=1e-4)


def test_the_cache_gives_what_whole_runs_do(tmp_path):
    model = ot.load(write_model(tmp_path / "model.gguf", tied=False))
    prompts = [np.random.default_rng(size).integers(48, size=size).tolist() for size in (3, 40, 17)]
    found = [x for batch in Generator(model, (), 40, 5, 2, 1 << 20).answers(prompts) for x in batch]
    rows = [(prompt + answer + [0] * 45)[:45] for prompt, answer in zip(prompts, found, strict=True)]
    likeliest = ot.Session(model).run(causal(rows))[0].argmax(-1)
    assert found == [row[len(x) - 1 :][:5].tolist() for row, x in zip(likeliest, prompts, strict=True)]


def test_a_long_chat_is_reported_and_never_cut(path):
    with pytest.raises(DataError, match=r"record 2: it has 47 tokens.*`max_length`.*`skip_bad"):
        ot.finetune(path, [CHATS[0], {"prompt": "1" * 40, "completion": "a"}], max_length=32, progress=False)
    with pytest.raises(OptionError, match="no use for `scale`"):
        ot.finetune(path, CHATS, scale=2, progress=False)
