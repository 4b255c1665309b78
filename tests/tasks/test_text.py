import csv
import json
import runpy
import sys
from itertools import product

import numpy as np
import onnx
import onnxruntime
import pytest
import tokenizers
from ai_edge_litert.interpreter import Interpreter
from onnx import helper, numpy_helper
from PIL import Image

import onert_train as ot
from onert_train.data import load_data, load_inputs
from onert_train.data.buckets import bucket
from onert_train.data.text.source import text_of
from onert_train.data.text.tokenizer import from_vocabulary
from onert_train.formats.tflite.metadata import schema
from onert_train.formats.tflite.metadata.archive import ARCHIVE, zipped
from onert_train.formats.wire.flatbuffer import Record, serialize
from onert_train.ir.errors import DataError, Error, OptionError
from onert_train.model.metadata import Vocabulary
from onert_train.tasks.embed.objective import Contrastive
from onert_train.training.loading.samplers import Epoch, Sampler
from tests.formats.tflite_files import Sketch, ints, normal
from tests.formats.tflite_files import options as table_of

TOPICS = ("ant", "bee", "cow")
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *(f"{x}{n}" for x in (*TOPICS, "um") for n in range(4))]
INPUTS = ("attention_mask", "input_ids", "token_type_ids")  # Not in the usual order.
QUIET = {"progress": False, "threads": 1}


def sentences(seed, count):
    random = np.random.default_rng(seed)
    for at in range(count):
        stems = [TOPICS[at % 3]] * 3 + ["um"] * random.integers(1, 11)
        yield " ".join(f"{stem}{random.integers(4)}" for stem in random.permutation(stems)), TOPICS[at % 3]


def table(path, rows, header=("text", "label"), **dialect):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, **dialect).writerows([header, *rows] if header else rows)
    return path


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """An encoder whose tokens see each other and whose filler words are loud, its tokenizer, and texts."""
    folder, random = tmp_path_factory.mktemp("text"), np.random.default_rng(0)
    words = random.normal(size=(len(WORDS), 16)) * np.where(np.arange(len(WORDS)) >= 16, 3, 1)[:, None]
    weights = {"words": words, "types": random.normal(size=(2, 16)), "w": random.normal(size=(16, 16)) / 8}
    steps = [
        ("Gather", "words input_ids", "a"),
        ("Gather", "types token_type_ids", "b"),
        ("Add", "a b", "x"),
        ("Unsqueeze", "real last", "mask"),
        ("Mul", "x mask", "masked"),
        ("ReduceSum", "masked one", "context"),
        ("Add", "x context", "mixed"),
        ("MatMul", "mixed w", "hidden"),
    ]
    nodes = [helper.make_node("Cast", [INPUTS[0]], ["real"], to=1)]
    nodes += [helper.make_node(kind, reads.split(), [name]) for kind, reads, name in steps]
    arrays = {x: w.astype("f") for x, w in weights.items()} | {"last": np.array([2]), "one": np.array([1])}
    graph = helper.make_graph(
        nodes,
        "encoder",
        [helper.make_tensor_value_info(name, 7, ["batch", "length"]) for name in INPUTS],
        [helper.make_tensor_value_info("hidden", 1, ["batch", "length", 16])],
        [numpy_helper.from_array(array, name) for name, array in arrays.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.save(model, folder / "encoder.onnx")
    vocabulary = {word: at for at, word in enumerate(WORDS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.enable_padding(length=20)
    tokenizer.enable_truncation(20)
    tokenizer.save(str(folder / "tokenizer.json"))
    table(folder / "train.csv", sentences(0, 120))
    table(folder / "test.csv", sentences(1, 30))
    return folder


def tune(files, export, data="train.csv", **options):
    options |= {"tokenizer": files / "tokenizer.json", "export": export, **QUIET}
    return ot.finetune(files / "encoder.onnx", files / data, **options)


def in_onnxruntime(files, model):
    """Returns the output and the mask for the test texts, which the tokenizer pads by its own settings."""
    found = tokenizers.Tokenizer.from_file(str(files / "tokenizer.json")).encode_batch(
        [text for text, _ in sentences(1, 30)]
    )
    x = [np.array([getattr(each, part) for each in found]) for part in ("attention_mask", "ids", "type_ids")]
    return onnxruntime.InferenceSession(model).run(None, dict(zip(INPUTS, x, strict=True)))[0], x[0]


def vectors_in_onnxruntime(files, model):
    tokens, mask = in_onnxruntime(files, model)
    vectors = (tokens * mask[..., None]).sum(1)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def neighbour_accuracy(vectors):
    """Searches every index that holds one other sample of each class."""
    cosines, found = vectors @ vectors.T, []
    for at, row in enumerate(cosines):
        indexes = np.array([x for x in product(*(range(c, 30, 3) for c in range(3))) if at not in x])
        found.append(np.mean(row[indexes].argmax(1) == at % 3))
    return np.mean(found)


@pytest.mark.parametrize("trainable", ["all", "new"])
def test_an_encoder_becomes_a_classifier_that_needs_no_flags(files, tmp_path, trainable):
    export, page = tmp_path / "tuned.onnx", tmp_path / "report.html"
    wrong = table(tmp_path / "held.csv", [*sentences(1, 30), ("ant1 ant2 ant3 <b>", "cow")])
    options = {"learning_rate": 1e-4, "epochs": 2, "trainable": trainable, "validation": wrong}
    result = tune(files, export, new_head=True, report=page, **options)
    logits, _ = in_onnxruntime(files, export)
    assert np.mean(logits.argmax(1) == np.arange(30) % 3) > 0.9
    np.testing.assert_allclose(
        next(ot.predict(export, files / "test.csv", progress=False).batches())[0], logits, atol=1e-3
    )
    scores = ot.evaluate(export, wrong, **QUIET).scores
    assert scores["loss"] == pytest.approx(result.history["val_loss"][-1], rel=1e-3)
    assert "ant1 ant2 ant3 &lt;b&gt;" in page.read_text()


@pytest.mark.parametrize("data", ["labels", "pairs"])
def test_embedding_brings_neighbours_together(files, tmp_path, data):
    texts, export = [text for text, _ in sentences(0, 240)], tmp_path / "tuned.onnx"
    pairs = [(texts[at], texts[at + 120]) for at in range(120)]
    options = {"data": table(tmp_path / "pairs.csv", pairs, ("query", "answer"))}
    options = options if data == "pairs" else {"task": "embed"}
    page = tmp_path / "report.html"
    tune(files, export, learning_rate=0.1, epochs=10, batch_size=24, report=page, force=True, **options)
    before, after = (vectors_in_onnxruntime(files, each) for each in (files / "encoder.onnx", export))
    assert neighbour_accuracy(after) > max(neighbour_accuracy(before) + 0.2, 0.85)
    scores = ot.evaluate(export, files / "test.csv", **QUIET).scores
    assert scores["neighbour_accuracy"] == pytest.approx(neighbour_accuracy(after))
    _, *rows = ot.predict(export, files / "test.csv", progress=False).rows()
    np.testing.assert_allclose([row[1:] for row in rows], after, atol=1e-5)
    assert "Nearest neighbours" in page.read_text()


def test_images_are_embedded_and_keep_the_models_output(tmp_path):
    random = np.random.default_rng(0)
    for at in range(60):
        pixels = random.integers(0, 256, (4, 4, 3), np.uint8)
        pixels[0, :, at % 3] = 255
        pixels[0, :, at % 3 - 1] = 0
        (folder := tmp_path / "images" / TOPICS[at % 3]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{at}.png")
    builder, export = ot.Builder(), tmp_path / "tuned.tflite"
    model = builder.finish(builder.dense(builder.flatten(builder.input((1, 4, 4, 3))), 8))
    options = {"task": "embed", "scale": 2 / 255, "offset": -1, "learning_rate": 0.03, "epochs": 15}
    result = ot.finetune(model, tmp_path / "images", export=export, **options, **QUIET)
    assert (
        result.comparison.after["neighbour_accuracy"] > 0.9 > result.comparison.before["neighbour_accuracy"]
    )
    assert Interpreter(str(export)).get_output_details()[0]["shape"].tolist() == [1, 8]
    assert not ot.load(export).classes


def test_the_contrastive_loss_is_the_papers():
    builder, random = ot.Builder(), np.random.default_rng(0)
    model = builder.finish(builder.dense(builder.input((1, 4)), 5))
    x, classes = random.normal(size=(6, 4)).astype("f"), np.array([0, 1, 0, 0, 2, 1])
    trainer = ot.Trainer(model, loss=Contrastive(), optimizer=ot.optimizers.SGD(0.1))
    z = trainer.predict(x).astype(float)
    z /= np.linalg.norm(z, axis=1, keepdims=True)
    powers = np.exp(z @ z.T / 0.05) * (1 - np.eye(6))
    mates = {0: [2, 3], 1: [5], 2: [0, 3], 3: [0, 2], 5: [1]}
    wanted = np.mean([-np.log(powers[at, own] / powers[at].sum()).mean() for at, own in mates.items()])
    assert trainer.evaluate(x, classes)["loss"] == pytest.approx(wanted, rel=1e-4)


def test_batches_hold_like_lengths_and_mates_and_resume():
    assert [bucket(n) for n in (1, 8, 9, 13, 17, 32, 33, 400)] == [8, 8, 12, 16, 24, 32, 48, 512]
    lengths, classes = np.random.default_rng(0).integers(1, 100, 403), np.arange(403) % 50
    for sampler in (Sampler(403, 16, lengths), Sampler(403, 16, lengths, classes, 2)):
        batches = list(sampler.batches(Epoch(0, 1, True)))
        assert sorted(np.concatenate(batches)) == list(range(403))
        assert sum(len(x) * lengths[x].max() for x in batches) < 1.45 * lengths.sum()
        assert np.array_equal(next(sampler.batches(Epoch(0, 1, True, 32))), batches[2])
    assert sum(np.count_nonzero(np.bincount(classes[x]) == 1) for x in batches) < 40


def test_tables_as_people_save_them_give_the_same_samples(files, tmp_path):
    rows = [(f'{text}, "um1"', label) for text, label in sentences(0, 12)]
    (lines := tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"intent": y, "q": x}) for x, y in rows))
    numbered = [(at, y.upper() if at == 4 else y, x) for at, (x, y) in enumerate(rows)]
    model = ot.add_head(ot.load(files / "encoder.onnx"), TOPICS, mask=INPUTS[0])
    for path in (
        lines,
        table(tmp_path / "titled.csv", [(), ("Text", "Class"), *rows], ("Tickets of May",), delimiter=";"),
        table(tmp_path / "b.tsv", [row[::-1] for row in rows], None, delimiter="\t"),
        table(tmp_path / "c.csv", numbered, ("\ufeffid", "Art", "Satz"), delimiter=";"),
    ):
        data, _ = load_data(path, model, tokenizer=files)
        assert [(text_of(data.x[0], at), TOPICS[y]) for at, y in enumerate(data.y[0][:])] == rows
    (plain := tmp_path / "d.txt").write_text('"ant1, bee2\n\ncow3 um1\n')
    assert load_inputs(plain, model, tokenizer=files)[1][:][:, :4].tolist() == [[2, 1, 5, 1], [2, 15, 17, 3]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("text,label\nant1 um1,ant\nbee1, um2,bee\n", "bad.csv, line 3: it has 3 cells"),
        ("text,label\nant1 um1,ant\n,bee\n", "bad.csv, line 3: its text is empty"),
        ("text,label\nant1 um1,ant\nbee1 um1,\n", "bad.csv, line 3: its label is missing"),
        ("text,a,b\nant1 um1,x,y\nbee1 um1,x,y\n", "Give `label_column` one of 'text', 'a', 'b'"),
        ("a,b,label\nant1 um1 um1,um1 um2 um3,x\n", "Choose one with `text_column`"),
        ("a,b\nant1 um1 um1,um1 um2 um3\n", "pairs of texts"),
    ],
)
def test_bad_tables_are_explained(files, tmp_path, content, message):
    (tmp_path / "bad.csv").write_text(content)
    with pytest.raises(DataError, match=message):
        tune(files, None, tmp_path / "bad.csv", new_head=True)


def test_missing_choices_are_asked_for_and_cut_texts_reported(files):
    with pytest.raises(OptionError, match="Give `tokenizer`"):
        ot.finetune(files / "encoder.onnx", files / "train.csv", new_head=True, **QUIET)
    with pytest.raises(Error, match=r"is no tokenizer\.json"):
        ot.finetune(files / "encoder.onnx", files / "train.csv", tokenizer=files / "test.csv", **QUIET)
    with pytest.raises(OptionError, match=r"`new_head=True`.*`task='embed'`"):
        tune(files, None)
    cut = sum(len(text.split()) > 6 for text, _ in sentences(0, 120))
    result = tune(files, None, new_head=True, max_length=8, learning_rate=1e-4)
    assert any(f"Cut {cut} texts to 8 tokens" in each for each in result.cautions)


def test_a_tflite_files_own_vocabulary_is_used_and_kept(files, tmp_path):
    s, words = Sketch(), ["<PAD>", "<START>", "<UNKNOWN>", *WORDS[4:]]
    x = s.operator("GATHER", [normal(len(words), 16), s.input(1, 16, dtype="int32")], table_of("Gather"))
    x = s.operator("MEAN", [x, ints(1)], table_of("Reducer"))
    x = s.operator("FULLY_CONNECTED", [x, normal(2, 16), normal(2)], table_of("FullyConnected"))
    s.operator("SOFTMAX", [x], table_of("Softmax", beta=1.0))
    vocabulary = [Record(schema.FILE, name="vocab.txt", type=5)]
    unit = schema.tagged(schema.UNIT, "options", 6, delim_regex_pattern=r"[^\w\']+", vocab_file=vocabulary)
    main = Record(
        schema.SUBGRAPH, inputs=[Record(schema.TENSOR, process_units=[unit])], outputs=[Record(schema.TENSOR)]
    )
    entries = {
        schema.ENTRY: serialize(Record(schema.MODEL, subgraphs=[main]), schema.IDENTIFIER),
        ARCHIVE: zipped({"vocab.txt": "".join(f"{x} {at}\n" for at, x in enumerate(words)).encode()}),
    }
    ot.load(s.save(tmp_path / "plain.tflite")).write(source := tmp_path / "words.tflite", metadata=entries)
    export = tmp_path / "tuned.tflite"
    ot.finetune(source, files / "train.csv", new_head=True, export=export, learning_rate=1e-3, **QUIET)
    (interpreter := Interpreter(str(export))).allocate_tensors()
    _, *answers = ot.predict(export, files / "test.csv", progress=False).rows()
    for (text, label), (_, said, probability) in zip(sentences(1, 30), answers, strict=True):
        ids = [1, *map(words.index, text.split()), *[0] * 16][:16]
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], np.array([ids], "i"))
        interpreter.invoke()
        found = interpreter.get_tensor(interpreter.get_output_details()[0]["index"])[0]
        assert (said, probability) == (label, pytest.approx(found.max(), abs=1e-4))


def test_wordpiece_follows_the_applications():
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "play", "##ing", "!", "É", "é", "中"]
    tokenizer = from_vocabulary(Vocabulary("wordpiece", "\r\n".join(pieces).encode(), "", ()))
    assert tokenizer.encode(["PLAYing! É zz中"], 16)[0].ids == [2, 4, 5, 6, 7, 1, 9, 3]
    assert tokenizer.encode(["play play play"], 4)[0] == ([2, 4, 4, 3], [0] * 4, True)


def test_the_search_recipe_runs(files, tmp_path, monkeypatch):
    names = ("encoder.onnx", "tokenizer.json", "train.csv")
    monkeypatch.setattr(sys, "argv", ["search.py", *(str(files / name) for name in names)])
    monkeypatch.chdir(tmp_path)
    runpy.run_module("recipes.search", run_name="__main__")
    before, after = (vectors_in_onnxruntime(files, x) for x in (files / "encoder.onnx", "tuned.onnx"))
    assert neighbour_accuracy(after) > neighbour_accuracy(before) + 0.2
