"""Teaches MiniLM to classify text with LoRA, and saves the small adapter and the merged model.

python recipes/lora_text.py tickets.csv --output tuned

The CSV file has the columns `text` and `label`. Needs `pip install huggingface_hub 'tokenizers<1'`.
"""

import argparse
import csv
import os
from pathlib import Path

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # It is read on import.

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import onert_train as ot

MODEL, FILES = "Xenova/all-MiniLM-L6-v2", ("onnx/model.onnx", "tokenizer.json")
EXAMPLE = Path(__file__).with_suffix(".csv")  # Sentences and labels that a model wrote for this example.
MAX_TOKENS = 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "data", nargs="?", type=Path, default=EXAMPLE, help="default: a few made-up sentences"
    )
    parser.add_argument("--model", type=Path, help=f"a folder with {' and '.join(FILES)} (default: {MODEL})")
    parser.add_argument("--output", type=Path, default=Path("lora_text"), help="default: %(default)s")
    parser.add_argument("--epochs", type=int, default=5, help="default: %(default)s")
    options = parser.parse_args()

    with options.data.open(newline="", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    if len(rows) < 4 or not all(row.get("text") and row.get("label") for row in rows):
        parser.error(f"{options.data} needs the header text,label and at least 4 rows, each with both")
    classes = sorted({row["label"] for row in rows})
    y = np.array([classes.index(row["label"]) for row in rows])

    weights, vocabulary = (options.model / x if options.model else hf_hub_download(MODEL, x) for x in FILES)
    tokenizer = Tokenizer.from_file(str(vocabulary))
    tokenizer.enable_truncation(MAX_TOKENS)
    tokenizer.enable_padding()
    encoded = tokenizer.encode_batch([row["text"] for row in rows])
    # In the order of the model's inputs.
    x = [
        np.array([getattr(each, part) for each in encoded]) for part in ("ids", "attention_mask", "type_ids")
    ]
    test, train = np.split(np.random.default_rng(0).permutation(len(y)), [len(y) // 4])
    held_out = [each[test] for each in x], y[test]

    model = ot.add_head(ot.load(weights), classes, pool="mean", mask="attention_mask")
    model = ot.add_lora(model, rank=8, layers=["*query*", "*value*"])
    loss = "sparse_categorical_crossentropy"
    trainer = ot.Trainer(model, loss=loss, optimizer=ot.optimizers.Adam(3e-3), batch_size=8)
    print(f"Before: accuracy {trainer.evaluate(*held_out)['accuracy']:.0%} on {len(test)} held-out texts")
    trainer.fit([each[train] for each in x], y[train], epochs=options.epochs, validation=held_out)
    print(f"After:  accuracy {trainer.evaluate(*held_out)['accuracy']:.0%}")

    options.output.mkdir(parents=True, exist_ok=True)
    trainer.save_adapter(adapter := options.output / "adapter.safetensors")
    trainer.export(merged := options.output / "model.onnx")
    for path in (adapter, merged):
        print(f"Wrote {path}, {path.stat().st_size / 2**20:.1f} MiB")


if __name__ == "__main__":
    main()
