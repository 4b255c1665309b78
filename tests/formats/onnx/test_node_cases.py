"""The onnx package's backend node tests, for every operator that is registered.

`make docs` runs this module, to rewrite the figures in docs/operators.md.
"""

import re
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

import onert_train as ot
from onert_train.formats.onnx.operators import OPERATORS
from onert_train.formats.onnx.reader import OLDEST_OPSET
from onert_train.ir.errors import UnsupportedError
from recipes.pages import DOCS, filled

PAGE = DOCS / "operators.md"


class Exclusion(NamedTuple):
    reason: str
    refusal: str = ""  # Matches the UnsupportedError that the case must raise.
    cases: str = ""  # Or, matches the names of cases that run but give other numbers.
    epsilons: float | None = None  # Those must still agree to this many times the type's epsilon.


EXCLUSIONS = [
    Exclusion("bfloat16 tensors", refusal="type bfloat16 is not"),
    Exclusion("8-bit, 6-bit and 4-bit floats", refusal=r"type float[468]e\w+ is not"),
    Exclusion("2-bit integers, and 4-bit ones that are no weights", refusal="type u?int[24] is not"),
    Exclusion("Strings", refusal="type string is not"),
    Exclusion("Sequences and optional values", refusal="only tensors are supported"),
    Exclusion(
        "`Dropout` in training mode. These expect NumPy's random numbers, and inference here never drops",
        cases="training_dropout(_default)?(_mask)?$",
    ),
    Exclusion(
        "An average that counts the padding which `ceil_mode` adds. ONNX Runtime does not, nor do we",
        cases="averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
    ),
    Exclusion(
        "Log-probabilities nearer to zero than the type's epsilon, which these want to three digits. "
        "Ours are checked to be within twice that epsilon",
        cases="(sce_small_loss_|logsoftmax_small_log_probability_)(?!float16|.*_ver29)",
        epsilons=2,
    ),
    Exclusion(
        "Inverse Fourier transforms that expect NumPy's rounding errors in place of zeros",
        cases="dft_inverse",
        epsilons=16,
    ),
]


def kinds(graph):
    for node in graph.node:
        yield f"{node.domain}:{node.op_type}" if node.domain else node.op_type
        for attribute in node.attribute:
            yield from kinds(attribute.g)


def array(data):
    return numpy_helper.to_array(data) if isinstance(data, onnx.TensorProto) else data


def run(model, inputs, path):
    (path / "case.onnx").unlink(missing_ok=True)  # An earlier case may still have it mapped.
    edited = onnx.ModelProto()
    edited.CopyFrom(model)
    for opset in edited.opset_import:
        opset.version = opset.version if opset.domain else max(opset.version, OLDEST_OPSET)
    fed = []
    for declared, data in zip(model.graph.input, inputs, strict=True):
        if isinstance(data, np.ndarray) and data.size == 0:
            edited.graph.input.remove(declared)
            edited.graph.initializer.append(numpy_helper.from_array(data, declared.name))
        else:
            fed.append(data)
    onnx.save(edited, path / "case.onnx")
    return ot.Session(ot.load(path / "case.onnx")).run(fed)


def check(case, path, epsilons=0):
    for inputs, outputs in case.data_sets:
        found = run(case.model, list(map(array, inputs)), path)
        for ours, expected in zip(found, map(array, outputs), strict=True):
            if expected.dtype.kind == "f":
                atol = case.atol + epsilons * float(np.finfo(expected.dtype).eps)
                np.testing.assert_allclose(ours, expected, rtol=case.rtol, atol=atol, strict=True)
            else:
                np.testing.assert_array_equal(ours, expected, strict=True)


def excluded_by(case, path):
    """None if the case passes. Raises if it neither passes nor fails in the way that an exclusion states."""
    named = next(
        (each for each in EXCLUSIONS if each.cases and re.match(f"test_({each.cases})", case.name)), None
    )
    try:
        check(case, path)
    except UnsupportedError as error:
        for each in EXCLUSIONS:
            if each.refusal and re.search(each.refusal, str(error)):
                return each
        raise
    except AssertionError:
        if named is None:
            raise
        if named.epsilons is not None:
            check(case, path, named.epsilons)
        return named
    assert named is None, "it is excluded, but passes"
    return None


def run_all(path):
    """The generated part of the page, and what went wrong."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The cases divide by zero on purpose as they are made.
        cases = load_model_tests(kind="node")
    claimed = [case for case in cases if set(kinds(case.model.graph)) <= OPERATORS.keys()]
    counts, tested, faults = Counter(), set(), []
    for case in claimed:
        try:
            exclusion = excluded_by(case, path)
        except Exception as error:
            faults.append(f"{case.name}: {type(error).__name__}: {' '.join(str(error).split())[:300]}")
            continue
        counts[exclusion] += 1
        tested.update(kinds(case.model.graph) if exclusion is None else ())
    faults += [f"no case needs the exclusion {each.reason!r}" for each in EXCLUSIONS if not counts[each]]
    faults += [
        f"no case of {kind} passes" for kind in sorted(OPERATORS.keys() - tested) if onnx.defs.has(kind)
    ]
    lines = [
        f"onnx {onnx.__version__} has {len(cases):,} cases. Of these, {len(claimed):,} use only the {len(tested)} "
        "operators that are supported.",
        f"**{counts[None]:,} pass**, and {counts.total() - counts[None]} are excluded:",
        "",
        "| Cases | Outcome | Reason |",
        "| ---: | --- | --- |",
        *(f"| {counts[e]} | {'Refused' if e.refusal else 'Differs'} | {e.reason} |" for e in EXCLUSIONS),
    ]
    return "\n".join(lines) + "\n", faults


def test_every_case_passes_or_is_excluded_and_the_page_says_so(tmp_path):
    # One test, because making the cases takes as long as running them, and each worker would do it again.
    figures, faults = run_all(tmp_path)
    assert not faults, "\n".join(faults)
    assert PAGE.read_text("utf-8") == filled(PAGE, {"node tests": figures}), "run `make docs`"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        figures, faults = run_all(Path(folder))
    if faults:
        raise SystemExit("\n".join(faults))
    PAGE.write_text(filled(PAGE, {"node tests": figures}), "utf-8")
