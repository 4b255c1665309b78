"""Classification: each sample, or each position in it, has a class or several."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from onert_train.adapt.head_search import NoHeadError
from onert_train.adapt.heads import add_classes, add_head, replace_head
from onert_train.adapt.selectors import select_weights
from onert_train.compiler import output_activation
from onert_train.compiler.training.logits import find_logits, output_info
from onert_train.data import Dataset
from onert_train.data.classes import class_count
from onert_train.data.matching import tensor_specs
from onert_train.data.naming import ClassIndex
from onert_train.data.text.inputs import mask_name, takes_tokens
from onert_train.ir import Array
from onert_train.ir.errors import BudgetError, DataError, OptionError, UnsupportedError
from onert_train.ir.text import shortened
from onert_train.losses import Loss
from onert_train.model.model import Model
from onert_train.tasks import multi_label
from onert_train.tasks.job import optimizer, reading
from onert_train.tasks.job.facts import state_classes
from onert_train.tasks.job.job import Job
from onert_train.tasks.recipe import class_weights as weighing
from onert_train.tasks.recipe.one_vs_rest import OneVsRest
from onert_train.tasks.recipe.probe import fit_head
from onert_train.tasks.recipe.scaling import require_scaling
from onert_train.tasks.regress import has_real_labels
from onert_train.tasks.sound import sound_recipe
from onert_train.tasks.task import DecidingScore, Recipe, Task, plain_losses
from onert_train.tasks.text import gives_sequence, reads_text, text_recipe
from onert_train.training.answers import class_order
from onert_train.training.trainer import Trainer

_SUM_SLACK = 1e-3  # A row of probabilities misses a sum of one by less.


class Classify(Task):
    name = "classify"
    data = "a folder of images or sounds for each class, or texts, a table or arrays with a class for each sample"
    is_general = True

    def allows(self, model: Model) -> bool:
        graph = model.graph
        return takes_tokens(model) or any(
            sum(size > 1 for size in type.shape[1:]) < 2 or (type.rank < 4 and output_activation(graph, y))
            for y, type in zip(graph.outputs, graph.types(graph.outputs), strict=True)
        )

    def fits(self, job: Job, model: Model) -> str:
        if job.purpose == "predict":
            return "the output scores classes" if _Ranking.of(model, job.options.top) else ""
        changes_head = job.options.new_head or job.options.add_classes
        return "the labels are classes" if changes_head or not has_real_labels(job, model) else ""

    def recipe(self, job: Job, model: Model) -> Recipe:
        if reads_text(job, model):
            return _text_recipe(job, model)
        is_sound = job.purpose == "train" and job.once(reading.Files, model).source.main.medium == "sound"
        return sound_recipe(job, model) if is_sound else Recipe()

    def change_head(self, job: Job, model: Model) -> Model:
        if not (classes := reading.head_classes(job, model)):
            option = "new_head" if job.options.new_head else "add_classes"
            raise OptionError(
                f"`{option}=True` needs labels that are class names or numbers, and these are real values."
            )
        if job.options.new_head:
            return _with_new_head(job, model, classes)
        width = model.graph.operands[model.graph.outputs[0]].type.shape[-1]
        return with_more_classes(job, model, classes, width)

    def read(self, job: Job, model: Model) -> Dataset:
        data, source = job.once(reading.Files, model).assembled(model)[0], ""
        if multi_label.is_multi_label(job, model):
            multi_label.adopt(job, model, data := super().read(job, model))
            return data
        if data.classes and data.classes != model.classes and data.class_numbers() is not None:
            order = class_order(model, data, job.resources)
            model, source = (
                (model.with_classes(order), "comes from its answers") if order else (model, "is assumed")
            )
        data = super().read(job, model)
        state_classes(job, data, source)
        return data

    def check(self, job: Job, model: Model, train: Dataset) -> None:
        if train.preprocessing.get("multi_label"):
            multi_label.require_every_class(train)
        elif job.options.export or job.options.save_adapter:
            _require_every_class(model, train, plain_losses(job, model, train)[0])
        require_scaling(model, train, job.resources)

    def losses(self, job: Job, model: Model, data: Dataset) -> Sequence[Loss]:
        losses, options = super().losses(job, model, data), job.options
        if all(loss.kind == "regression" for loss in losses):
            if not options.loss:
                raise DataError("`task='classify'` needs labels that are classes, and these are real values.")
            return losses
        if options.class_weights not in (None, "none") and len(data.y) > 1:
            raise OptionError("`class_weights` needs a model with one output. Choose one with `outputs`.")
        is_recipe = optimizer.follows_recipe(job) and weighing.has_one_class_each(model, data, losses[0])
        counted = partial(weighing.class_counts, model, data, losses[0])
        weights: Any = weighing.choose_weights(
            job, counted, weighing.rare_class_weights if is_recipe else None
        )
        if options.label_smoothing:
            job.fact("", f"labels smoothed by {options.label_smoothing:g}")
        if is_recipe and _has_new_sigmoids(job, model):
            job.fact("", "each class against the rest, since each has a sigmoid of its own")
            return [OneVsRest(class_weights=weights, label_smoothing=options.label_smoothing)]
        return plain_losses(job, model, data, class_weights=weights, label_smoothing=options.label_smoothing)

    def deciding_score(self, job: Job, model: Model, held_out: Dataset, loss: Loss) -> DecidingScore:
        # One confident mistake can swamp a classifier's loss.
        if not weighing.has_one_class_each(model, held_out, loss) or isinstance(
            job.options.class_weights, tuple
        ):
            return super().deciding_score(job, model, held_out, loss)
        if getattr(loss, "class_weights", None) is None:
            return DecidingScore("accuracy", [held_out.size])
        return DecidingScore("balanced_accuracy", weighing.class_counts(model, held_out, loss).tolist())

    def initial_weights(self, job: Job, model: Model, train: Dataset, loss: Loss) -> Mapping[str, Array]:
        trained, head = {weight.name for weight in select_weights(model, job.trainable)}, None
        if model.changes.head_calls and loss.kind == "categorical" and trained.issuperset(model.added):
            with suppress(UnsupportedError, BudgetError):  # The trainer explains them more fully.
                head = fit_head(model, train, getattr(loss, "class_weights", None), job.resources)
        said = [f"new, for {len(model.classes):,} classes"] if job.options.new_head else []
        if head:
            score = f": {head.correct.mean():.0%} right in cross-validation" if head.correct.size else ""
            said.append(f"fitted on the frozen layers' features{score}")
        if said:
            job.fact("Head", ", ".join(said))
        return head.weights if head else {}

    def illustrate(self, job: Job, original: Model, trainer: Trainer, data: Dataset) -> str:
        from onert_train.tasks.mistakes import mistakes

        if not weighing.has_one_class_each(original, data, trainer.engine.losses[0]):
            return ""
        ranking = _Ranking((), 1, output_info(original.graph, original.graph.outputs[0]).values)
        return mistakes(job, original, trainer, data, ranking.probabilities)

    def rows(self, job: Job, model: Model, batches: Iterable[list[Array]]) -> Iterator[list[object]]:
        if model.preprocessing.get("multi_label") and model.classes:
            return multi_label.rows(model, batches, job.options.top)
        ranking = _Ranking.of(model, job.options.top or 1)
        assert ranking
        return ranking.rows(batches)


def _with_new_head(job: Job, model: Model, classes: Sequence[str]) -> Model:
    """Replaces a classifier's head, and gives an encoder or a feature extractor its first."""
    seed, graph = job.options.seed, model.graph
    if reads_text(job, model) and gives_sequence(model):
        job.fact("Pooling", "the mean of the tokens' vectors, under a head whose logits are the only output")
        return add_head(model, classes, mask=mask_name(model), output=0, seed=seed)
    try:
        return replace_head(model, classes, seed=seed, multi_label=multi_label.is_multi_label(job, model))
    except NoHeadError:
        [features, *others] = graph.types(graph.outputs)
        if others or not features.is_float or model.classes or output_activation(graph, graph.outputs[0]):
            raise
    job.fact("Adds", "a head on the model's features, whose float32 logits become the only output")
    return add_head(model, classes, seed=seed)


def with_more_classes(job: Job, model: Model, classes: Sequence[str], width: int) -> Model:
    """Adds those of the data's classes that are not among the model's `width`."""
    numbers = list(map(str, range(width)))
    if not model.classes and set(numbers).isdisjoint(classes) and not all(map(str.isdecimal, classes)):
        raise OptionError(
            f"the model does not name its {width} classes, so it is not known which of the data's are new. "
            "Name them with `class_names`, in the order of the output."
        )
    # Labels that are all numbers are positions, unless the model's names are numbers too.
    are_positions = all(map(str.isdecimal, classes)) and not any(map(str.isdecimal, model.classes))
    old = numbers if are_positions or not model.classes else model.classes
    index = ClassIndex(old)
    found = {name: index.find(name, "the data") for name in classes}
    if not (new := [name for name, number in found.items() if number < 0]):
        raise OptionError("`add_classes=True` finds no class in the data that the model lacks. Leave it out.")
    if (
        absent := [old[at] for at in sorted({*range(len(old))} - {*found.values()})]
    ) and not job.options.force:
        raise OptionError(
            f"the data has no samples of {shortened(', '.join(map(repr, absent)))}, so training would make the model "
            "forget them, unnoticed by the guard. Add some samples of every class to keep; "
            "`force=True` goes on without."
        )
    job.fact("Adds", f"{len(new):,} to the model's {width:,} classes: {shortened(', '.join(map(repr, new)))}")
    return add_classes(model, new, seed=job.options.seed)


def _text_recipe(job: Job, model: Model) -> Recipe:
    recipe, options = text_recipe(job, model, 5e-5, 60), job.options
    if not recipe.updates or options.loss or not optimizer.follows_recipe(job):
        return recipe
    # A fitted head leaves almost no loss on few texts, and Adam would then follow noise.
    return replace(recipe, options={**recipe.options, "label_smoothing": 0.1})


def _require_every_class(model: Model, train: Dataset, loss: Loss) -> None:
    if not weighing.has_one_class_each(model, train, loss):
        return
    counts = weighing.class_counts(model, train, loss)
    names = train.classes or model.classes
    absent = [names[at] if names else str(at) for at in np.flatnonzero(counts == 0)]
    weighing.refuse_absent(absent, len(counts), "samples")


def _has_new_sigmoids(job: Job, model: Model) -> bool:
    """Tells whether a new head has a sigmoid for each class, and the loss is ours to choose."""
    graph, options = model.graph, job.options
    is_ours = (
        options.new_head and not options.loss and options.from_logits is None and len(graph.outputs) == 1
    )
    logits = find_logits(graph, graph.outputs[0]) if is_ours else None
    return bool(logits and logits.activation == "sigmoid" and graph.types(graph.outputs)[0].shape[-1] > 1)


class _Ranking(NamedTuple):
    """How to read a classifier's output."""

    names: Sequence[str]
    top: int
    values: str  # "logits", "probabilities" or "unknown".

    @staticmethod
    def of(model: Model, top: int | None) -> _Ranking | None:
        """Returns None unless the model, or `top`, says that the output scores classes."""
        outputs = tensor_specs(model, "y")
        classes = class_count(outputs[0]) if len(outputs) == 1 else 0
        if classes < 2:
            if top:
                raise OptionError(
                    "`top`, like any ranking, needs one output that is a row of class scores. "
                    "Choose it with `outputs`."
                )
            return None
        is_named = len(model.classes) == classes
        info = output_info(model.graph, model.graph.outputs[0])
        if not (top or is_named or info.activation == "softmax"):
            return None
        names = model.classes if is_named else [str(number) for number in range(classes)]
        return _Ranking(names, min(top or 1, classes), info.values)

    def rows(self, batches: Iterable[list[Array]]) -> Iterator[list[object]]:
        ranks = ["", *(f"_{rank}" for rank in range(2, self.top + 1))]
        yield ["sample", *(f"{heading}{rank}" for rank in ranks for heading in ("class", "probability"))]
        samples = count()
        for [scores] in batches:
            probabilities = self.probabilities(scores.reshape(len(scores), -1).astype(np.float64))
            for row, best in zip(
                probabilities, np.argsort(-probabilities, kind="stable")[:, : self.top], strict=True
            ):
                yield [
                    next(samples),
                    *(cell for at in best for cell in (self.names[at], np.float32(row[at]))),
                ]

    def probabilities(self, scores: Array) -> Array:
        """Takes scores as logits unless they are known or seen to be probabilities, as training does."""
        if scores.shape[1] == 1:
            second = scores if self.values == "probabilities" else (1 + np.tanh(scores / 2)) / 2
            return np.hstack([1 - second, second])
        if self.values == "probabilities":
            return scores
        powers = np.exp(scores - scores.max(axis=1, keepdims=True))
        misfit = abs(scores.sum(axis=1, keepdims=True) - 1) - scores.clip(max=0).sum(axis=1, keepdims=True)
        is_kept = (misfit < _SUM_SLACK) & (self.values == "unknown")
        return np.where(is_kept, scores, powers / powers.sum(axis=1, keepdims=True))
