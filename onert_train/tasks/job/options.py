"""The one table of options. It makes the flags of every subcommand, and the keywords of `finetune`."""

# ruff: noqa: RUF009 (each call makes a dataclasses.field)
from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

from onert_train.compiler.target import EXECUTORS, PLANNERS, PRECISIONS
from onert_train.data.annotations.source import ANNOTATIONS
from onert_train.data.audio.front_ends import CHOICES
from onert_train.data.dataset import parse_kinds
from onert_train.data.images.augmentation import KINDS
from onert_train.data.images.source import CHANNEL_ORDERS, RESIZES
from onert_train.data.tables.windows import LAYOUTS
from onert_train.ir import Shape
from onert_train.ir.arguments import parse_time_limit
from onert_train.ir.errors import OptionError
from onert_train.tasks.job import parsers as p


class Option(NamedTuple):
    group: str
    parse: p.Parser
    metavar: str  # Empty for a switch.
    help: str  # It names other options as messages do.
    default: Any = None
    is_common: bool = False  # Most runs need it.
    repeats: bool = False  # Its flag may be given several times.
    flag: str = ""  # Where the keyword does not give it.


def _group(title: str) -> Callable[..., Any]:
    def option(*arguments: Any, **more: Any) -> Any:
        made = Option(title, *arguments, **more)
        return field(default=made.default, metadata={"option": made})

    return option


_model, _data, _held_out = _group("model"), _group("data"), _group("held-out data")
_inputs, _tables, _changes = _group("preprocessing"), _group("tables"), _group("changing the model")
_loss, _step, _training = _group("loss"), _group("training step"), _group("training")
_optimizer, _rate, _results = _group("optimizer"), _group("learning rate"), _group("results")
_checkpoints, _runtime, _placing = _group("checkpoints"), _group("runtime"), _group("placement")
_observers, _other = _group("observers"), _group("this command")


# fmt: off
@dataclass(frozen=True, eq=False)
class Options:
    """The checked value of every option. `given` holds those that the user set."""

    given: Mapping[str, Any] = field(default_factory=dict)

    model: Any = _model(p.path_or_object, "MODEL", "a .tflite, .circle, .onnx or .gguf file, or an nnpackage")
    signature: str | None = _model(p.text, "NAME", "the file's entry point (default: its first)")

    data: Any = _data(p.path_or_object, "PATH", "a folder with a folder of images or sounds for each class; a "
        "table or workbook; an .npz, .npy or IDX file; a folder or zip of those; or chats as .jsonl", is_common=True)
    labels: Any = _data(p.path_or_object, "FILE", "the labels (default: found in the data, or beside it)")
    annotations: str | None = _data(p.one_of(*ANNOTATIONS), "FORMAT", "voc, coco or yolo, where a detector's data "
        "has boxes in several formats (default: auto, the first of those)")
    task: Any = _data(lambda task: task, "NAME", "the kind of job; `onert-train inspect` lists those that a model "
        "allows (default: from the model and the data)", is_common=True)
    normal_label: Sequence[Any] | None = _data(p.several, "NAME,...", "the labels of normal samples, for anomaly "
        "(default: as saved, or a name such as normal, good or ok)")
    skip_bad: bool = _data(p.switch, "", "leave out files and rows that cannot be read, and list them", False)

    validation: Any = _held_out(p.path_or_object, "PATH", "data to measure on (default: the data's own validation "
        "or test set, or else a tenth of it)", is_common=True)
    validation_split: float | None = _held_out(p.fraction, "F", "hold out this fraction of the training data "
        "instead; 0 for none")
    split_in_order: bool = _held_out(p.switch, "", "hold out the last samples of each class, not random ones", False)

    scale: float | None = _inputs(p.positive, "X", "multiply inputs by this, such as 1/255 (default: as saved with "
        "the model, like all preprocessing)", is_common=True)
    offset: float | None = _inputs(p.number, "X", "after `scale`, add this")
    mean: Sequence[float] | None = _inputs(p.numbers, "X,...", "then subtract this, or one for each channel")
    std: Sequence[float] | None = _inputs(p.numbers, "X,...", "then divide by this, or one for each channel")
    resize: str | None = _inputs(p.one_of(*RESIZES), "HOW", "stretch, crop, pad (with black) or letterbox (with "
        "grey) images to the model's shape (default: stretch; letterbox for YOLO)")
    size: Shape | None = _inputs(p.image_size, "HxW", "the images' size, for a model with dynamic dimensions",
        flag="--image-size")
    channel_order: str | None = _inputs(p.one_of(*CHANNEL_ORDERS), "ORDER", "rgb or bgr, as the model takes colours "
        "(default: rgb)")
    bit_depth: int | None = _inputs(p.at_least(1), "N", "how many bits of 16-bit images are used, such as 12")
    front_end: str | None = _inputs(p.text, "NAME", f"the features that a model of sound takes: {CHOICES}; settings "
        "may follow, as in log-mel:bands=40,hop=320")
    sample_rate: int | None = _inputs(p.at_least(1), "HZ", "the rate at which the model takes sound (default: from "
        "its metadata or its front end)")
    duration: float | None = _inputs(p.positive, "SECONDS", "a sound's length, for a model with dynamic dimensions")
    silence_db: float | None = _inputs(p.number, "DB", "leave out a recording's windows that are this much quieter "
        "than its loudest; 0 keeps all (default: 20)")
    tokenizer: Path | None = _inputs(p.path, "FILE", "the tokenizer.json for a table of texts (default: as saved "
        "with the model, or the vocabulary in its metadata)")
    max_length: int | None = _inputs(p.at_least(1), "N", "cut texts to so many tokens (default: the model's or the "
        "tokenizer's limit, or else 512); for chats, the longest allowed (default: 2048)")

    text_column: Sequence[str | int] | None = _tables(p.columns, "WHICH,...", "the column of texts, or the two of "
        "pairs (default: found from the table)")
    label_column: str | int | None = _tables(p.label_column, "WHICH", "the name of a table's column of labels, or its "
        "position from 0; or several, with commas", is_common=True)
    label_separator: str | None = _tables(p.text, "CHAR", "what is between several classes in a label, or none "
        "(default: found from the labels)")
    ignore_columns: Sequence[str | int] | None = _tables(p.columns, "WHICH,...", "names or positions to leave out")
    group_column: str | int | None = _tables(p.column, "WHICH", "a person, device or session whose rows are held "
        "out together; it is no input")
    window: int | None = _tables(p.at_least(1), "N", "rows are time steps, and so many of them make a sample")
    hop: int | None = _tables(p.at_least(1), "N", "rows from one window's start to the next (default: half a window)")
    window_layout: str | None = _tables(p.one_of(*LAYOUTS), "HOW", "steps-first or channels-first, as the model takes "
        "a window (default: as its shape shows)")
    header: bool | None = _tables(p.switch, "", "whether a row names the columns (default: found from the file)")
    delimiter: str | None = _tables(p.delimiter, "CHAR", "what is between cells, such as ';' or tab")
    decimal: str | None = _tables(p.one_of(".", ","), "CHAR", "the decimal mark, '.' or ','")
    encoding: str | None = _tables(p.text, "NAME", "the encoding of a file that is not Unicode, such as cp1252")
    sheet: str | None = _tables(p.text, "NAME", "the sheet, of a workbook that has several tables")

    new_head: bool = _changes(p.switch, "", "replace the last layer, for the data's classes", False, is_common=True)
    add_classes: bool = _changes(p.switch, "", "keep the model's classes, and add the data's other ones", False)
    class_names: Sequence[str] | None = _changes(p.class_names, "NAME,...", "the model's present classes, in "
        "order, or a file of them (default: as saved)")
    lora: int | None = _changes(p.at_least(1), "RANK", "train low-rank adapters beside frozen weights; `export` "
        "merges them")
    lora_alpha: float | None = _changes(p.positive, "X", "the adapters' scale, times their rank (default: the rank)")
    lora_layers: Sequence[Any] | None = _changes(p.selectors, "WHICH,...", "the layers to adapt, as for `trainable` "
        "(default: all)")

    loss: Sequence[Any] | None = _loss(p.several, "NAME,...", "mse, mae, huber, categorical_crossentropy, "
        "sparse_categorical_crossentropy or binary_crossentropy; or one for each output (default: chosen from the "
        "model and the labels)")
    from_logits: bool | None = _loss(p.switch, "", "whether a cross-entropy gets logits or probabilities (default: "
        "as the model's graph shows)")
    outputs: Sequence[Any] | None = _loss(p.selectors, "WHICH,...", "take these as the model's outputs: an output's "
        "number, a tensor's name or op:N")

    trainable: Sequence[Any] = _step(p.selectors, "WHICH,...", "the weights to train: all, new, biases, first:N or "
        "last:N operators, an operator's number, a range such as 3-7, kind:KIND or a pattern of names (default: all, "
        "or new with adapters)", ("auto",), is_common=True)
    freeze: Sequence[Any] = _step(p.selectors, "WHICH,...", "leave these out of `trainable`", ())
    batch_size: int = _step(p.at_least(1), "N", "samples in a step (default: 32)", 32, is_common=True)
    batch_norm: str = _step(p.one_of("stored", "update"), "HOW", "stored: normalise by the stored statistics; "
        "update: by each batch's, and update the stored ones (default: stored)", "stored")
    dropout: bool = _step(p.switch, "", "whether the model's dropout is applied (default: it is)", True)
    saved_activations: str = _step(p.one_of("float32", "bfloat16"), "TYPE", "float32 or bfloat16, in which "
        "activations are kept for the backward pass (default: float32)", "float32")

    epochs: int | None = _training(p.at_least(1), "N", "passes over the data (default: while the held-out scores "
        "improve; 1 with `learning_rate`)", is_common=True)
    time_limit: float | None = _training(parse_time_limit, "TIME", "end the whole run after about so long, such as "
        "10min, with the best model so far; `checkpoint` keeps the rest for later")
    augment: tuple[str, ...] = _training(lambda kinds: parse_kinds(p.several(kinds)), "KIND,...", "change training "
        f"images at random, by any of {', '.join(KINDS)}; sounds by shift and noise; or none (default: the task's)", ())
    class_weights: str | tuple[float, ...] | None = _training(p.class_weights, "X,...", "one for each class; "
        "balanced, so that all count the same; or none (default: rare ones count more)")
    label_smoothing: float = _training(p.fraction, "F", "spread this share of each label over all classes", 0.0)
    patience: int | None = _training(p.at_least(1), "N", "stop after so many epochs without progress, and end with "
        "the best epoch's weights")
    monitor: str | None = _training(p.text, "SCORE", "what `patience` watches (default: val_loss)")
    seed: int = _training(p.at_least(0), "N", "seeds every random choice (default: 0)", 0)
    cache: bool = _training(p.switch, "", "whether frozen layers run once, not in every epoch (default: they do)", True)

    optimizer: str = _optimizer(p.optimizer, "NAME", f"{', '.join(p.OPTIMIZERS)}, or one of optax's, such as "
        "optax.lamb (default: adam)", "adam")
    clip_value: float | None = _optimizer(p.positive, "X", "limit each gradient element to this size")
    clip_norm: float | None = _optimizer(p.positive, "X", "limit the norm of all gradients together")
    accumulate: int = _optimizer(p.at_least(1), "K", "update once for every K batches, with their mean gradient "
        "(default: 1)", 1)
    state_bits: int = _optimizer(p.one_of(8, 32), "N", "8 or 32 bits for each number in the state of adam or adamw "
        "(default: 32)", 32)

    learning_rate: float | None = _rate(p.positive, "X", "the size of updates (default: for adam, chosen in short "
        "trials; else 0.001, or 0.01 for sgd and 0.0001 for lion)", is_common=True)
    lr_factor: Mapping[Any, float] | None = _rate(p.rate_factors, "WHICH=X", "multiply the learning rate of a group, "
        "as in first:10=0.1", repeats=True)
    lr_schedule: str | None = _rate(p.one_of("cosine", "linear"), "KIND", "cosine or linear: let the learning rate "
        "fall to 0 over `epochs`")
    warmup: int = _rate(p.at_least(0), "STEPS", "let a schedule first rise for so many updates", 0)
    lr_steps: int | None = _rate(p.at_least(1), "STEPS", "the updates in the whole schedule (default: this run's)")

    export: Path | None = _results(p.path, "FILE", "write the tuned model here: .tflite or .circle for either, .onnx "
        "for .onnx, .gguf for .gguf", is_common=True)
    save_adapter: Path | None = _results(p.path, "FILE", "write the adapters of `lora` on their own: as .safetensors, "
        "or for a language model as .gguf or PEFT's folder")
    report: Path | None = _results(p.path, "FILE", "write the run as one HTML page", is_common=True)
    log: Path | None = _results(p.path, "FILE", "add a line of JSON for each epoch")
    metrics: Sequence[Any] = _results(p.several, "NAME,...", "also measure precision, recall, f1, balanced_accuracy, "
        "top_5_accuracy, auc, mae, mse, rmse or r2", ())
    false_alarms: float = _results(p.fraction, "F", "the share of normal samples that an anomaly threshold may let "
        "count as abnormal (default: 0.01)", 0.01)
    force: bool = _results(p.switch, "", "write the model even if it is worse than the original, or may be wrong",
        False)
    overwrite_source: bool = _results(p.switch, "", "let `export` replace the model's own file", False)

    checkpoint: Path | None = _checkpoints(p.path, "FILE", "save the run here: regularly, at the end, and on Ctrl-C, "
        "SIGTERM or an error")
    checkpoint_every: int | str | None = _checkpoints(p.interval, "WHEN", "a number of steps, a time such as 30s or "
        "10min, or epoch (default: 1min)")
    resume: Path | bool = _checkpoints(p.path_or_switch, "FILE", "go on from this checkpoint until the run has "
        "`epochs`; without a file, from `checkpoint` if that exists yet", False)
    non_finite: str = _checkpoints(p.one_of("stop", "skip"), "WHAT", "stop at, or skip, a batch with a NaN loss or "
        "gradient; it never reaches the weights (default: stop)", "stop")

    memory_limit: int | None = _runtime(p.memory_size, "SIZE", "the most memory for the whole process, from start to "
        "exit, such as 192MiB (default: the device's free memory, if the job would not fit that)", is_common=True)
    memory_budget: int | None = _runtime(p.memory_size, "SIZE", "the most memory for weights, optimizer state and a "
        "step alone, such as 64MiB (default: what `memory_limit` leaves)")
    threads: int | None = _runtime(p.at_least(1), "N", "threads for the kernels (default: one for each fast core; "
        "at most 8 under `memory_limit`)")
    backends: Sequence[Any] | None = _runtime(p.several, "NAME,...", "native, reference, xla or xla:nchw, in order "
        "of preference (default: native,reference)")

    place: Mapping[int | str, str] | None = _placing(p.placement, "WHICH=BACKEND", "put operators on a backend by "
        "kind or number, such as CONV_2D=xla,3=native", repeats=True)
    schedule: Path | None = _placing(p.path, "FILE", "or place them among `backends` by the times that "
        "`onert-train profile` wrote with `exec_time`")
    executor: str = _placing(p.one_of(*EXECUTORS), "NAME", f"{', '.join(EXECUTORS)} (default: linear)", "linear")
    precision: str = _placing(p.one_of(*PRECISIONS), "TYPE", "float32, or bf16 to round the factors of large matmuls "
        "and convolutions, on a CPU with instructions for that (default: float32)", "float32")
    planner: str = _placing(p.one_of(*PLANNERS), "NAME", f"of memory: {', '.join(PLANNERS)} (default: wic)", "wic")
    sequence_limit: int | None = _placing(p.at_least(1), "N", "the most operations in one kernel call (default: no "
        "limit)")

    trace: Path | None = _observers(p.path, "FILE", "write a Chrome trace, for Perfetto")
    minmax: Path | None = _observers(p.path, "FILE", "write each layer's range in each invocation: onert's "
        "minmax.bin, or HDF5 if FILE ends in .h5")
    dump: Path | None = _observers(p.path, "FOLDER", "write each compiler stage as text and for Graphviz")
    verbose: bool = _observers(p.switch, "", "describe the lowering on stderr", False)

    adapter: Path | None = _other(p.path, "FILE", "apply what `save_adapter` wrote")
    input_shape: Mapping[str, Shape] | None = _other(p.input_shapes, "[NAME=]SHAPE", "the shape of an input with "
        "dynamic dimensions, such as 1x100x40; give names or numbers for several that differ", repeats=True)
    top: int | None = _other(p.at_least(1), "K", "give the K likeliest classes (default: 1)")
    stream: bool = _other(p.switch, "", "carry a streaming model's state from each sample to the next (default: "
        "start each afresh)", False)
    out: Path | None = _other(p.path, "PATH", "write rows to a .csv, raw output to an .npy, or masks to a folder")
    picture: Path | None = _other(p.path, "FILE.svg", "draw the arena here, tensor by tensor")
    inference: bool = _other(p.switch, "", "time inference instead of a training step", False)
    runs: int = _other(p.at_least(1), "N", "timed invocations, after the warm-up (default: 10)", 10)
    exec_time: Path | None = _other(p.path, "FILE", "also time each of `backends`, and add the times to this "
        "exec_time.json, for `schedule`")
    tolerance: float | None = _other(p.positive, "X", "the largest relative error (default: 0.001; 0.02 for float16 "
        "weights, 0.15 for a quantized file)")
    name: str | None = _other(p.text, "NAME", "begins the files' and functions' names (default: from the model's)")
    isa: str = _other(p.text, "NAME", "the device's instruction set: baseline for any processor, avx2, avx512 or "
        "neon (default: baseline)", "baseline")
    state: Path | None = _other(p.path, "FILE", "start from a checkpoint, or a state that such a library saved")
    # fmt: on

    @staticmethod
    def parse(given: Mapping[str, Any], known: Collection[str]) -> Options:
        """Checks the options, which must be among those `known`. None leaves one at its default."""
        for name in given:
            if name not in known:
                meant = " or ".join(f"`{each}`" for each in similar(name, known))
                raise OptionError(f"there is no option {name!r}." + (meant and f" Did you mean {meant}?"))
        checked = {name: _checked(name, value) for name, value in given.items() if value is not None}
        for pair in _EXCLUSIVE:
            if all(checked.get(name, False) is not False for name in pair):
                raise OptionError("`{}` is not allowed with `{}`. Leave one out.".format(*pair))
        return Options(checked, **checked)

    def with_defaults(self, defaults: Mapping[str, Any]) -> Options:
        """Returns the options with these values wherever the user gave none."""
        unset = {name: value for name, value in defaults.items() if name not in self.given}
        return replace(self, **Options.parse(unset, TABLE).given)

    def pick(self, *names: str) -> dict[str, Any]:
        """Returns the named options as keywords, without those that are None."""
        return {name: value for name in names if (value := getattr(self, name)) is not None}


TABLE: Mapping[str, Option] = {each.name: each.metadata["option"] for each in fields(Options) if each.metadata}
_EXCLUSIVE = (("validation", "validation_split"), ("new_head", "add_classes"), ("place", "schedule"))


def names_in(*groups: str) -> tuple[str, ...]:
    return tuple(name for name, option in TABLE.items() if option.group in groups)


def flag(name: str) -> str:
    return TABLE[name].flag or "--" + name.replace("_", "-")


def similar(wrong: str, known: Collection[str]) -> list[str]:
    """Finds the options that a wrong keyword or flag may have meant: by its initials, its start or its spelling."""
    from difflib import get_close_matches

    word = wrong.lstrip("-").replace("_", "-").lower().removeprefix("no-")
    names = {flag(name).removeprefix("--"): name for name in known}
    found = (
        [each for each in names if word in (each, "".join(part[0] for part in each.split("-")))]
        or get_close_matches(word, names, 1, 0.85)
        or [each for each in names if len(word) > 2 and word in each]
        or get_close_matches(word, names, 2, 0.65)
    )
    return [names[each] for each in found[:3]]


def _checked(name: str, value: object) -> Any:
    try:
        return TABLE[name].parse(value)
    except OptionError as error:
        raise OptionError(f"`{name}`: {error}") from None


_READING = names_in("model", "data", "preprocessing", "tables")
FINETUNE = tuple(name for name, option in TABLE.items() if option.group != "this command")
EVALUATE = (*_READING, *names_in("loss", "runtime"), "adapter", "class_names", "metrics", "batch_size")
PREDICT = (*(name for name in _READING if name != "labels"), "adapter", "outputs", "top", "stream",
           "backends", "threads", "memory_limit")
