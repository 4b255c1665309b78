"""Teaches MiniLM to classify text with LoRA, and saves the small adapter and the merged model.

python recipes/lora_text.py tickets.csv --output tuned

The table has a column of texts and one of labels. Needs `pip install huggingface_hub 'onert-train[text]'`.
"""

import argparse
import os
from pathlib import Path

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # It is read on import.

from huggingface_hub import hf_hub_download

import onert_train as ot

MODEL, FILES = "Xenova/all-MiniLM-L6-v2", ("onnx/model.onnx", "tokenizer.json")
EXAMPLE = Path(__file__).with_suffix(".csv")  # Sentences and labels that a model wrote for this example.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "data", nargs="?", type=Path, default=EXAMPLE, help="default: a few made-up sentences"
    )
    parser.add_argument("--model", type=Path, help=f"a folder with {' and '.join(FILES)} (default: {MODEL})")
    parser.add_argument("--output", type=Path, default=Path("lora_text"), help="default: %(default)s")
    parser.add_argument("--epochs", type=int, default=5, help="default: %(default)s")
    options = parser.parse_args()

    model, tokenizer = (options.model / x if options.model else hf_hub_download(MODEL, x) for x in FILES)
    options.output.mkdir(parents=True, exist_ok=True)
    ot.finetune(
        model,
        options.data,
        tokenizer=tokenizer,
        new_head=True,
        lora=8,
        lora_layers=["*query*", "*value*"],
        epochs=options.epochs,
        save_adapter=options.output / "adapter.safetensors",
        export=options.output / "model.onnx",
    )


if __name__ == "__main__":
    main()
