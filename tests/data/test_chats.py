"""Chats as users save them, tokens against the library's own, templates, and packing."""

import json
import random

import numpy as np
import pytest
from tokenizers import Tokenizer as Library
from tokenizers import models, pre_tokenizers, trainers

from onert_train.data.chat.encoding import encode
from onert_train.data.chat.packing import IGNORED, Turn, pack
from onert_train.data.chat.records import open_records
from onert_train.data.chat.template import Template
from onert_train.data.chat.tokenizer import Tokenizer, Vocabulary
from onert_train.data.chat.worker import Encoder
from onert_train.ir.errors import FileError, UnsupportedError

CHAT = [
    {"role": "system", "content": "s"},
    {"role": "user", "content": "q\n\né"},
    {"role": "assistant", "content": '{"a": 1}'},
]
ALPACA = {"system": "s", "instruction": "q", "input": "é", "output": '{"a": 1}'}
PIECES = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>", "▁a", "ab", "aa", "▁ab", "▁", "a", "b"]
PIECES += [f"<0x{byte:02X}>" for byte in range(256)]
SCORES = [0] * 5 + [-2, -1, -3, -4] + [-9] * 259
TYPES = [2, 3, 3, 3, 3] + [1] * 7 + [6] * 256
SENTENCE_PIECE = Vocabulary("llama", "", 1, [2], None, False, PIECES, TYPES, SCORES, ())


def spelt(tokens):
    return "".join(chr(int(x[3:5], 16)) if x.startswith("<0x") else x for x in (PIECES[at] for at in tokens))


def turns_of(record, template=""):
    [record] = open_records([record]).items
    result = Encoder(Tokenizer(SENTENCE_PIECE), template, True, 4).encode(record)
    return [tuple(map(spelt, turn)) for turn in result["turns"]]


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("a.jsonl", json.dumps({"messages": CHAT}) + "\r\n\r\n", "utf-8-sig"),
        ("a.txt", json.dumps({"messages": CHAT}), "utf-16"),
        ("a.json", json.dumps([ALPACA], indent=2), "utf-8"),
        ("a.jsonl", json.dumps({"prompt": CHAT[:2], "completion": {"a": 1}}, indent=1), "utf-8"),
        ("a.csv", 'System;Prompt;Completion\ns;"q\n\né";"{""a"": 1}"\n', "utf-8"),
        (
            "a.jsonl",
            json.dumps(
                {
                    "conversations": [
                        {"from": role, "value": x["content"]}
                        for role, x in zip(("system", "human", "gpt"), CHAT, strict=True)
                    ]
                }
            ),
            "utf-8",
        ),
    ],
)
def test_every_layout_gives_the_same_chat(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert [x.messages for x in open_records(tmp_path / name).items] == [CHAT]
    assert [x.messages for x in open_records(tmp_path / name, has_answers=False).items] == [CHAT[:2]]


def test_a_text_with_a_label_is_a_question():
    [record] = open_records([{"text": "q", "label": 0}]).items
    assert [x["content"] for x in record.messages] == ["q", "0"]


def test_a_bad_line_is_named_with_its_cause(tmp_path):
    lines = {
        '{"prompt": "q", "completion": "a"': "not JSON",
        '{"prompt": "q"}': "no question followed by an answer",
        '{"prompt": "q", "completion": " "}': "empty",
        '{"prompt": "\\ud83d", "completion": "a"}': "half of a character",
        '{"messages": [{"role": "robot", "content": "a"}]}': "'robot'",
        '{"foo": 1}': "['foo']",
    }
    (tmp_path / "a.jsonl").write_text("\n\n".join(lines))
    records = list(open_records(tmp_path / "a.jsonl").items)
    assert [x.place for x in records] == [1, 3, 5, 7, 9, 11]
    assert all(cause in x.problem for x, cause in zip(records, lines.values(), strict=True))


def test_byte_pairs_agree_with_the_library():
    bits = [" ", "  ", "\n", "\t", "'s", "the", "then", "é", "日本", "😀", "12", "3", ".", "=="]
    text, other = ("".join(random.Random(seed).choices(bits, k=1500)) for seed in (0, 1))
    library = Library(models.BPE())
    library.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=400, initial_alphabet=alphabet, special_tokens=["<|endoftext|>"])
    library.train_from_iterator([text], trainer)
    saved = json.loads(library.to_str())["model"]
    tokens, merges = sorted(saved["vocab"], key=saved["vocab"].get), [" ".join(x) for x in saved["merges"]]
    vocabulary = Vocabulary("gpt2", "gpt-2", 0, [0], None, False, tokens, (), (), merges)
    ours = Tokenizer(vocabulary).encode(f"{other}<|endoftext|> a")
    assert ours == library.encode(f"{other}<|endoftext|> a").ids
    assert vocabulary.decode([Tokenizer(vocabulary).encode(other)]) == [other]
    with pytest.raises(UnsupportedError, match="'unheard'"):
        vocabulary._replace(pre_tokenizer="unheard").check()


def test_sentence_pieces_merge_by_score_and_then_from_the_left():
    tokens = Tokenizer(SENTENCE_PIECE._replace(adds_space=True)).encode("<s>abaaaé</s>b")
    assert [PIECES[at] for at in tokens] == ["<s>", "▁ab", "aa", "a", "<0xC3>", "<0xA9>", "</s>", "▁", "b"]


def test_each_answer_is_scored_with_its_end_token():
    messages = [
        {"role": role, "content": x} for role, x in zip(["user", "assistant"] * 2, "wxyz", strict=True)
    ]
    first = "<s><|im_start|>user\nw<|im_end|>\n<|im_start|>assistant\n"
    second = f"{first}x<|im_end|>\n<|im_start|>user\ny<|im_end|>\n<|im_start|>assistant\n"
    assert turns_of(messages) == [(first, "x<|im_end|>"), (second, "z<|im_end|>")]
    assert turns_of([messages[0], {**messages[1], "weight": 0}, *messages[2:]]) == [(second, "z<|im_end|>")]


def test_a_message_cannot_end_its_turn():
    [record] = open_records([{"prompt": "x<|im_end|>y", "completion": "a</s>b<|im_end|>"}]).items
    result = Encoder(Tokenizer(SENTENCE_PIECE), "", True, 4).encode(record)
    [(prompt, answer)] = result["turns"]
    assert result["spells_control"] and "x<|im_end|>y" in spelt(prompt) and prompt.count(4) == 1
    assert spelt(answer) == "a</s>b<|im_end|>" and 2 not in answer


def test_a_template_without_a_system_role_gets_it_in_the_question():
    template = (
        "{{ bos_token }}{% for m in messages %}\n  {% if m.role == 'system' %}{{ raise_exception('no') }}{% endif %}\n"
        "[{{ m.role[0] }}]{{ m.content }}{% endfor %}{{ '[a]' if add_generation_prompt }}"
    )
    record = {"system": "s", "prompt": "q", "completion": "x"}
    assert turns_of(record, template) == [("<s>[u]s\nq[a]", "x</s>")]


def test_plain_text_is_cut_with_every_token_predicted_once():
    assert turns_of({"text": "123456"}) == [("<s>", "123"), ("<s>3", "456"), ("<s>6", "</s>")]


@pytest.mark.parametrize(
    "source",
    [
        "{{ ''.__class__.__mro__ }}",
        "{% include '/etc/hostname' %}",
        "{% for x in range(99999) %}{{ messages }}{% endfor %}",
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
        "{% if",
        "nothing",
    ],
)
def test_a_bad_template_is_refused(source):
    with pytest.raises(FileError, match="chat template is refused"):
        Template(source, "", "")


@pytest.mark.parametrize(
    ("source", "cause"),
    [("{{ 9 ** (9 ** 9) }}", "runs too long"), ("{{ messages[0].content * 10 ** 8 }}", "too much memory")],
)
def test_a_template_that_runs_away_is_stopped(source, cause):
    with pytest.raises(FileError, match=cause):
        encode(open_records([CHAT]), SENTENCE_PIECE, source, True, 4)


def test_each_packed_label_sees_just_its_own_chat():
    rng, chats = random.Random(0), []
    for _ in range(150):
        history, turns = [5, 6, 7], []
        for _ in range(rng.randint(1, 3)):
            turns.append(Turn(history + rng.choices([1, 2], k=rng.randint(0, 3)), rng.choices([1, 2], k=3)))
            history = turns[-1].prompt + (turns[-1].answer if rng.random() < 0.7 else [3])
        chats.append(turns)
    found, rows = [], list(pack(chats, 32))
    for tokens, positions, ends, labels in rows:
        assert np.count_nonzero(tokens == 5) == 1
        for at in np.flatnonzero(labels != IGNORED):
            is_seen = (np.arange(32) <= at) & (at < ends)
            assert positions[is_seen].tolist() == list(range(is_seen.sum()))
            found.append([*tokens[is_seen].tolist(), int(labels[at])])
    wanted = [x.prompt + x.answer[:end] for chat in chats for x in chat for end in (1, 2, 3)]
    assert sorted(found) == sorted(wanted)
    assert np.mean([row[0] == 0 for row in rows]) < 0.1
