"""Operators on complex tensors, against LiteRT. The ONNX ones have their node cases."""

import numpy as np
import pytest

from tests.formats.tflite_files import Sketch, ints, load, normal, run_graph, run_litert, unsupported_reasons

READERS = ("COMPLEX_ABS", "REAL", "IMAG")


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(
    ("shape", "lengths"), [((3, 1, 16), (1, 16)), ((2, 3, 10), (4, 16)), ((5, 9), (4, 8))]
)
def test_spectra_agree_with_litert(tmp_path, reader, shape, lengths):
    s = Sketch()
    spectrum = s.operator("RFFT2D", [s.input(*shape), ints(*lengths)], dtype="complex64")
    rows = s.operator("RESHAPE", [spectrum, ints(-1, lengths[1] // 2 + 1)], dtype="complex64")
    s.operator(reader, [rows])
    path, x = s.save(tmp_path / "model.tflite"), [normal(*shape)]
    np.testing.assert_allclose(*run_graph(load(path).graph, x), *run_litert(path, x), atol=1e-5, strict=True)


def test_a_complex_output_is_not_passed_off_as_floats(tmp_path):
    s = Sketch()
    s.operator("RFFT2D", [s.input(1, 8), ints(1, 8)], dtype="complex64", shape=(1, 5))
    [reason] = unsupported_reasons(load(s.save(tmp_path / "model.tflite")))
    assert "COMPLEX64" in reason
