"""float16 tensors. A trace computes them in float32, so only the file knows which they are."""

from __future__ import annotations

from onert_train.formats.onnx.parsing.file import Body
from onert_train.formats.onnx.parsing.schema import TensorProto
from onert_train.formats.onnx.parsing.tensors import CODES, Tensor
from onert_train.ops.quantization import FLOAT16

HALF = CODES[FLOAT16]
# The input whose type the result has, where that is not the first.
_TYPE_SLOTS = {"Where": 1, "CastLike": 1, "DequantizeLinear": 1, "OneHot": 2}
_TYPE_SLOTS |= {"com.microsoft:GatherBlockQuantized": 2, "com.microsoft:EmbedLayerNormalization": 2}


def half_tensors(body: Body) -> set[str]:
    """Names the tensors of a graph that, if they hold floats, hold float16."""
    halves = {name for name, each in body.declarations.items() if each.element_type == HALF}
    halves |= {name for name, each in body.initializers.items() if _code(each.tensor) == HALF}
    for layer in body.layers:
        stated = (layer.attributes.get(name) for name in ("to", "dtype", "output_dtype", "value"))
        codes = [_code(each.value) for each in stated if each and isinstance(each.value, int | Tensor)]
        slot = _TYPE_SLOTS.get(layer.origin.kind, 0)
        if codes[0] == HALF if any(codes) else not halves.isdisjoint(layer.inputs[slot : slot + 1]):
            halves.update(layer.outputs)
    return halves


def _code(stated: int | Tensor) -> int:
    return stated if isinstance(stated, int) else stated.message.integer(TensorProto.DATA_TYPE)
