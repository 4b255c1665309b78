"""What tasks share when their samples are texts: telling an encoder, and a recipe for large ones."""

from __future__ import annotations

from math import prod

from onert_train.adapt.selectors import list_weights
from onert_train.data.text.inputs import takes_tokens
from onert_train.data.text.source import has_tokenizer
from onert_train.model.model import Model
from onert_train.tasks.job.job import Job
from onert_train.tasks.task import Recipe

_COSTLY_VALUES = 2_000_000  # Outside the tables. Below it, trials of the rate take seconds.
_ADAPTER_RATE = 1e-3


def reads_text(job: Job, model: Model) -> bool:
    return bool(job.options.tokenizer or has_tokenizer(model)) and takes_tokens(model)


def gives_sequence(model: Model) -> bool:
    """Tells whether the first output has a vector for each token."""
    shape = model.graph.operands[model.graph.outputs[0]].type.shape
    return len(shape) == 3 and shape[:2] == model.traced_shapes[0]


def text_recipe(job: Job, model: Model, rate: float, updates: int) -> Recipe:
    """Gives a pretrained transformer a fixed rate and about so many updates, with its tables frozen.

    Few rows of a table occur in the data, and moving only those would part them from the rest of the vocabulary.
    """
    weights = list_weights(model)
    # A table of positions is sliced and added, so it counts as an offset.
    tables = [
        w
        for w in weights
        if w.kind == "embedding" or (w.kind == "offset" and sum(n > 1 for n in w.shape) > 1)
    ]
    if sum(prod(w.shape) for w in weights if w not in tables) < _COSTLY_VALUES:
        return Recipe()
    has_adapters = job.options.lora or model.is_adapted
    freezes = tables and not has_adapters and "trainable" not in job.options.given
    return Recipe(
        {"freeze": [w.name for w in tables]} if freezes else {},
        rates=[_ADAPTER_RATE if has_adapters else rate],
        updates=updates,
        fewest_epochs=2,
    )
