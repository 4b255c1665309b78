"""Turns a compiled library into the text of its files."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from math import prod
from pathlib import Path
from string import Template
from textwrap import wrap
from typing import NamedTuple

import numpy as np

from onert_train.backends import native
from onert_train.c_export.library import Library
from onert_train.c_export.linking import Linked
from onert_train.c_export.literals import Code, comment, literal
from onert_train.c_export.patching import Patch
from onert_train.c_export.preprocessing import class_lines, macros
from onert_train.c_export.scales import Scales
from onert_train.data.batching import TensorSpec
from onert_train.ir import Array
from onert_train.model.model import Model

BANNER = "Written by onert-train export-c"
_TEMPLATES = Path(__file__).with_name("templates")
_NATIVE = Path(native.__file__).with_name("csrc")
_WORDS_IN_A_LINE = 6


class _Argument(NamedTuple):
    name: str  # In C.
    spec: TensorSpec

    @property
    def type(self) -> str:
        dtype = self.spec.dtype
        return {"float32": "float", "bool": "uint8_t"}.get(dtype.name, f"{dtype.name}_t")

    @property
    def size(self) -> int:
        return prod(self.spec.sample_shape)


def files(library: Library, model: Model, name: str) -> Iterator[tuple[str, bytes]]:
    """Gives each file's path and content. The header comes first, since it marks the folder as ours."""
    kernel_files = _kernel_files(library.kernels)
    values = _values(library, model, name)
    for template, path in (
        ("library.h", f"{name}_train.h"),
        ("library.c", f"{name}_train.c"),
        ("example.c", "example.c"),
        ("CMakeLists.txt", "CMakeLists.txt"),
    ):
        yield path, _filled(template, values).encode()
    yield f"{name}_data.c", "".join(_data(library, name)).encode()
    if isinstance(library.patch, Patch):
        yield model_file(library.patch, name), library.patch.content
    for path in ("driver.h", "scales.h", "patch.h"):
        yield f"ot/{path}", (_TEMPLATES / path).read_bytes()
    yield "ot/kernels/used.h", "".join(f'#include "{each}"\n' for each in kernel_files).encode()
    pool = ["pool.h", "pool.c"] if library.threads > 1 else []
    common = ["runtime.h", "runtime.c", "kernel.h", f"isa_{library.isa}.c", "kernels/all.h", *pool]
    for path in (*common, *(f"kernels/{each}" for each in kernel_files)):
        yield f"ot/{path}", (_NATIVE / path).read_bytes()


def model_file(patch: Patch, name: str) -> str:
    return f"{name}_model{patch.suffix}"


def _filled(template: str, values: Mapping[str, object]) -> str:
    return Template((_TEMPLATES / f"{template}.in").read_text()).substitute(values)


def _kernel_files(kernels: Sequence[str]) -> list[str]:
    """Finds the sources that define the kernels, by hand or through a macro, and those that they include."""
    texts = {path.name: path.read_text() for path in sorted((_NATIVE / "kernels").glob("*.h"))}
    defines = re.compile(
        rf"^(static void ({'|'.join(kernels)})_kernel\(|[A-Z_]+\(({'|'.join(kernels)}),)", re.M
    )
    found = [name for name, text in texts.items() if defines.search(text)]
    for name in found:
        found += [
            each for each in re.findall(r'^#include "(\w+\.h)"', texts[name], re.M) if each not in found
        ]
    return sorted(found)


def _values(library: Library, model: Model, name: str) -> dict[str, object]:
    upper = name.upper()
    inputs, targets, outputs = (
        [
            _Argument(stem if len(tensor_specs) == 1 else f"{stem}{at}", spec)
            for at, spec in enumerate(tensor_specs)
        ]
        for stem, tensor_specs in (
            ("input", library.inputs),
            ("target", library.targets),
            ("output", library.outputs),
        )
    )
    batch = [*inputs, *targets]

    def parameters(read: Sequence[_Argument], written: Sequence[_Argument] = ()) -> str:
        return ", ".join(
            [*(f"const {x.type} *{x.name}" for x in read), *(f"{x.type} *{x.name}" for x in written)]
        )

    def size(x: _Argument) -> str:
        return f"{upper}_{x.name.upper()}_SIZE"

    def joined(arguments: Sequence[_Argument]) -> str:
        return ", ".join(x.name for x in arguments)

    return {
        "banner": BANNER,
        "name": name,
        "NAME": upper,
        "model": comment(model.name),
        "notes": " *\n" * bool(model.classes) + "".join(f" * {line}\n" for line in class_lines(model)),
        "preprocessing": macros(model, {x.name: x.spec for x in inputs}, upper),
        **_scale_values(library.scales, name),
        **_patch_values(library.patch, name),
        "isa": library.isa,
        "tiny_stack": int(library.isa == "baseline"),
        "threads": library.threads,
        "pool": '#include "ot/pool.c"\n' if library.threads > 1 else "",
        "link_threads": _LINK_THREADS.format(name) if library.threads > 1 else "",
        "needs": _WITH_THREADS.format(library.threads) if library.threads > 1 else "needs only libm",
        "kernels": " \\\n".join(f"  X({kernel})" for kernel in library.kernels),
        "arena_bytes": library.arena_bytes,
        "state_bytes": len(library.state),
        "initial_bytes": len(library.state.rstrip(b"\0")),
        "batch_size": library.batch_size,
        "prediction_size": library.prediction_size,
        "learning_rate": f"{np.format_float_scientific(np.float32(library.learning_rate), trim='-')}f",
        "sizes": "\n".join(
            f"#define {size(x)} {x.size} /* {_described(x.spec)} */" for x in (*batch, *outputs)
        ),
        "step_parameters": parameters(batch),
        "step_arguments": joined(batch),
        "prediction_parameters": parameters(inputs, outputs),
        "prediction_arguments": joined([*inputs, *outputs]),
        "label_checks": "".join(
            f"  REQUIRE_WITHIN({x.name}, {upper}_BATCH_SIZE * {size(x)}, {x.spec.bounds[0]}, {x.spec.bounds[1]});\n"
            for x in targets
            if x.spec.bounds
        ),
        "training": _plan(library.training, f"{name}_training"),
        "prediction": _plan(library.prediction, f"{name}_prediction"),
        "most_arguments": len(batch),  # As many as a prediction has: a target for each output.
        "losses": ", ".join(map(str, library.losses)),
        **{
            key: getattr(library, key)
            for key in (
                "rate",
                "step",
                "keys",
                "keep",
                "weights_end",
                "stack_bytes",
                "key_count",
                "first_key",
            )
        },
        "micro_batch_keys": library.key_count // library.training.micro_batches,
        "buffers": "\n".join(
            f"static {x.type} {x.name}[{upper}_BATCH_SIZE * {size(x)}];" for x in (*batch, *outputs)
        ),
        "reads": " &&\n         ".join(f"fread({x.name}, sizeof {x.name}, 1, file) == 1" for x in batch),
        "inventions": "\n".join(f"  INVENT({x.name}, {x.type}, {_invented(x.spec)});" for x in batch),
        "first_output": outputs[0].name,
        "first_output_size": size(outputs[0]),
    }


_WITH_THREADS = "needs libm and pthreads.\n * Its {} threads start at the first call, in a static pool"
_LINK_THREADS = "find_package(Threads REQUIRED)\ntarget_link_libraries({}_train PUBLIC Threads::Threads)\n"


def _plan(program: Linked, words: str) -> str:
    strides = ", ".join(map(str, program.strides))
    return (
        f"{{\n    .program = {words},\n    .micro_batches = {program.micro_batches},\n"
        f"    .replica_offset = {program.replica_offset},\n    .replica_bytes = {program.replica_bytes},\n"
        f"    .arguments = {len(program.strides)},\n    .strides = {{{strides}}},\n}}"
    )


def _table(rows: Iterable[object]) -> str:
    return "{\n" + "".join(f"    {literal(row)},\n" for row in rows) + "}"


def _scale_values(scales: Scales, name: str) -> dict[str, object]:
    tables = {"scaled_weight scaled_weights[]": _table(scales.weights)} if scales.weights else {}
    if scales.measuring:
        tables["plan measuring"] = _plan(scales.measuring, f"{name}_measuring")
        tables["moving_range ranges[]"] = _table(scales.ranges)
    return {
        "scaled_weight_count": len(scales.weights),
        "range_count": len(scales.ranges),
        "original": scales.original,
        "scale_tables": "".join(f"\nstatic const struct {key} = {text};\n" for key, text in tables.items()),
    }


def _patch_values(patch: Patch | str, name: str) -> dict[str, object]:
    if isinstance(patch, str):
        text = f"There is no {name}_patch_model: {patch}. Python writes the model from a saved state."
        lines = "\n * ".join(wrap(comment(text.replace("`", "")), 113))
        return {"patch_declarations": f"\n/* {lines} */\n", "patching": ""}
    address = {key: Code(f"patched + {at}") for at, key in enumerate(patch.tensors)}
    values = {
        "name": name,
        "NAME": name.upper(),
        "file": model_file(patch, name),
        "model_bytes": len(patch.content),
        "checksum": patch.checksum,
        "tensor_count": len(patch.tensors),
        "tensors": _table(
            {key: address[x] if isinstance(x, str) else x for key, x in each.items()}
            for each in patch.tensors.values()
        ),
        "fields": _table([*x[:3], Code(x.content), address[x.tensor]] for x in patch.fields),
    }
    return {"patch_declarations": _filled("patching.h", values), "patching": _filled("patching.c", values)}


def _invented(spec: TensorSpec) -> str:
    """Returns the end of the range from which the example draws its numbers."""
    return "1" if spec.dtype.kind == "f" else str(spec.bounds[1] + 1 if spec.bounds else 2)


def _described(spec: TensorSpec) -> str:
    values = ""
    if spec.bounds:
        kind = "class numbers" if spec.dtype.kind == "i" else "values"
        values = f", {kind} from {spec.bounds[0]} to {spec.bounds[1]}"
    return f"{comment(spec.name) or spec.role}: {list(spec.sample_shape) or 'one number'}{values}"


def _data(library: Library, name: str) -> Iterator[str]:
    yield f"/* {BANNER}: the commands, the frozen weights and the first state, as little-endian words. */\n"
    yield "#include <stdint.h>\n"
    for label, content in (
        *((label, program.words.tobytes()) for label, program in library.programs.items()),
        ("constants", library.constants),
        ("initial_state", library.state.rstrip(b"\0")),
    ):
        declaration = f"const uint64_t {name}_{label}[]"
        yield f"\nextern {declaration};\n_Alignas(64) {declaration} = {{\n"
        yield from _lines(np.frombuffer(content + bytes(-len(content) % 8), "<u8"))
        yield "};\n"


def _lines(words: Array) -> Iterator[str]:
    for start in range(0, len(words), _WORDS_IN_A_LINE):
        yield "".join(f"{word:#x}," for word in words[start : start + _WORDS_IN_A_LINE].tolist()) + "\n"
