"""Tunes a GGUF language model on chats, and has it answer some questions before and after.

python recipes/chat.py model.gguf chats.jsonl "A question" "Another"

Needs `pip install 'onert-train[chat]'`. Then `llama-server --model model.gguf --lora tuned.gguf` serves the result.
"""

import argparse
from pathlib import Path

import onert_train as ot


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("questions", nargs="*")
    options = parser.parse_args()
    ot.finetune(options.model, options.data, save_adapter="tuned.gguf", report="chat.html")
    for title, adapter in (("Before", None), ("After", "tuned.gguf")) if options.questions else ():
        _, *rows = ot.predict(options.model, options.questions, adapter=adapter, progress=False).rows()
        for question, (*_, answer) in zip(options.questions, rows, strict=True):
            print(f"{title}: {question!r} -> {answer!r}")


if __name__ == "__main__":
    main()
