"""Tunes a text encoder for search, so that texts of one class, or the two of a pair, get similar vectors.

python recipes/search.py model.onnx tokenizer.json questions.csv

The table has texts and labels, or two columns of texts. Needs `pip install 'onert-train[text]'`.
"""

import argparse
from pathlib import Path

import onert_train as ot


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("model", "tokenizer", "data"):
        parser.add_argument(name, type=Path)
    options = parser.parse_args()
    export = Path(f"tuned{options.model.suffix}")
    ot.finetune(
        options.model,
        options.data,
        task="embed",
        tokenizer=options.tokenizer,
        export=export,
        report="search.html",
    )


if __name__ == "__main__":
    main()
