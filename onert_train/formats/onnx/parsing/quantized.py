"""Where quantized nodes keep their integers, scales and zero points. Import, editing and export all go by this."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from onert_train.formats.onnx.parsing.file import Body, Layer

MICROSOFT = "com.microsoft:"
Slots: TypeAlias = tuple[int, ...]
Place: TypeAlias = tuple[int, int]  # A node's position, and one of its inputs.


class Form(NamedTuple):
    """A quantized operator, as a float one between DequantizeLinear and QuantizeLinear."""

    real: str
    inputs: tuple[
        Slots, ...
    ]  # For each input of `real`: the tensor's slot, then any scale's and zero point's.
    output: Slots = ()  # Of the scale and the zero point.
    has_integer_bias: bool = False  # The third input, in steps of the product of the others' scales.


_FIRST, _SECOND = (0, 1, 2), (3, 4, 5)
_STANDARD = {
    "QuantizeLinear": Form("Identity", ((0,),), (1, 2)),
    "DequantizeLinear": Form("Identity", (_FIRST,)),
    "QLinearConv": Form("Conv", (_FIRST, _SECOND, (8,)), (6, 7), True),
    "QLinearMatMul": Form("MatMul", (_FIRST, _SECOND), (6, 7)),
}
_UNARY = ("AveragePool", "GlobalAveragePool", "LeakyRelu", "ReduceMean", "Sigmoid", "Softmax")
_CONTRIBUTED = {
    **{f"QLinear{real}": Form(real, (_FIRST,), (3, 4)) for real in _UNARY},
    **{f"QLinear{real}": Form(real, (_FIRST, _SECOND), (6, 7)) for real in ("Add", "Mul")},
    "QLinearConcat": Form("Concat", (), (0, 1)),
    "QLinearWhere": Form("Where", ((0,), (1, 2, 3), (4, 5, 6)), (7, 8)),
    "QGemm": Form("Gemm", (_FIRST, _SECOND, (6,)), (7, 8), True),
    "DynamicQuantizeMatMul": Form("MatMul", ((0,), (1, 2, 3), (4,))),
    "MatMulIntegerToFloat": Form("MatMul", ((0, 2, 4), (1, 3, 5), (6,))),
    "QAttention": Form(f"{MICROSOFT}Attention", ((0, 3, 6), (1, 4, 7), (2,), (5,), (8,))),
}
FORMS = _STANDARD | {MICROSOFT + kind: form for kind, form in (_STANDARD | _CONTRIBUTED).items()}
# Their nodes have no scale. `QuantizedNodes` gives them the kernel's as a fifth input, and real activations.
INTEGER_FORMS = {f"{real}Integer": Form(real, ((0,), (1, 4, 3))) for real in ("MatMul", "Conv")}

_SELECTING_KINDS = """
Reshape Flatten Squeeze Unsqueeze Transpose Split Slice Pad Gather GatherElements Tile Expand MaxPool Resize
DepthToSpace SpaceToDepth
"""
# Given integers, these give integers of the same scale.
SELECTING = frozenset(_SELECTING_KINDS.split())


def form_of(kind: str, inputs: int) -> Form:
    form = INTEGER_FORMS.get(kind) or FORMS[kind]
    if form.real == "Concat":
        return form._replace(inputs=tuple((at, at + 1, at + 2) for at in range(2, inputs, 3)))
    return form


class Port(NamedTuple):
    """A tensor of integers that a node reads or writes, and where the file has its parameters for that node."""

    name: str
    scale: Place
    zero_point: Place


def input_name(layer: Layer, slot: int) -> str:
    return "".join(layer.inputs[slot : slot + 1])


class QuantizedNodes:
    """A graph's nodes as they are traced.

    Dynamic quantization spreads a layer over several nodes: DynamicQuantizeLinear, a product of integers, a Cast,
    and a Mul by the product of two scales. It is traced as one layer on real activations. Those are not rounded,
    since their range would be that of whichever samples share a batch.
    """

    def __init__(self, body: Body) -> None:
        self._body = body
        self.layers: dict[int, Layer] = dict(enumerate(body.layers))  # By position, without those left out.
        self.relays: set[int] = set()  # The positions of the nodes that only hand on such a layer's result.
        self._scales: dict[int, Place] = {}
        self._makers = {name: layer for layer in body.layers for name in layer.outputs if name}
        if any(layer.origin.kind == "DynamicQuantizeLinear" for layer in body.layers):
            self._join_dynamic_layers()

    def form(self, layer: Layer) -> Form | None:
        kind = layer.origin.kind
        return (
            form_of(kind, len(layer.inputs))
            if kind in FORMS or layer.origin.position in self._scales
            else None
        )

    def inputs(self, layer: Layer) -> list[Port | None]:
        """Returns an entry for each input of the float operator. One without a scale of its own has None."""
        form, at = self.form(layer), layer.origin.position
        return [
            Port(input_name(layer, slots[0]), self._scales.get(at, (at, slots[1])), (at, slots[2]))
            if slots[1:] and input_name(layer, slots[1])
            else None
            for slots in (form.inputs if form else ())
        ]

    def output(self, layer: Layer) -> Port | None:
        form, at = self.form(layer), layer.origin.position
        if form and form.output and layer.outputs and input_name(layer, form.output[0]):
            return Port(layer.outputs[0], (at, form.output[0]), (at, form.output[1]))
        return None

    def writer(self, name: str) -> Port | None:
        """Returns the port that gave these integers their scale."""
        while (layer := self._makers.get(name)) and layer.origin.kind in SELECTING and layer.inputs:
            name = layer.inputs[0]
        return self.output(layer) if layer else None

    def readers(self, writer: Port) -> Iterator[Port]:
        ports = (port for layer in self.layers.values() for port in self.inputs(layer))
        return (port for port in ports if port and self.writer(port.name) == writer)

    def _join_dynamic_layers(self) -> None:
        body, reads, spare = self._body, self._reads(), set[int]()
        for layer in body.layers:
            form = FORMS.get(layer.origin.kind)
            if form and not form.output and len(form.inputs) > 1 and len(slots := form.inputs[0]) == 3:
                if source := self._quantizer(*(input_name(layer, slot) for slot in slots)):
                    names = {slots[0]: source.inputs[0], slots[1]: "", slots[2]: ""}
                    inputs = tuple(names.get(slot, name) for slot, name in enumerate(layer.inputs))
                    self.layers[layer.origin.position] = layer._replace(inputs=inputs)
                    spare.add(source.origin.position)
            elif _is(layer, "Mul", 2):
                spare.update(self._join(layer, reads, 0) or self._join(layer, reads, 1))
        # The products of scales come after the quantizers that they read.
        reads = self._reads()
        for at in sorted(spare, reverse=True):
            if not any(reads[name] for name in filter(None, self.layers[at].outputs)):
                reads.subtract(self.layers.pop(at).inputs)

    def _join(self, last: Layer, reads: Counter[str], side: int) -> tuple[int, ...]:
        """Joins the layer that ends in this Mul, if one does. Returns the nodes that it no longer needs."""
        cast, scales = self._makers.get(last.inputs[side]), self._makers.get(last.inputs[1 - side])
        if not (cast and scales and _is(cast, "Cast", 1) and _is(scales, "Mul", 2)):
            return ()
        product = self._makers.get(cast.inputs[0])
        if not product or product.origin.kind not in INTEGER_FORMS or len(product.inputs) not in (3, 4):
            return ()
        at = product.origin.position
        for slot in (0, 1):
            source = self._quantizer(product.inputs[0], scales.inputs[1 - slot], product.inputs[2])
            scale = scales.inputs[slot]
            is_early = (
                scale in self._body.initializers or self._makers.get(scale, product).origin.position <= at
            )
            if source and is_early and reads[cast.inputs[0]] == reads[cast.outputs[0]] == 1:
                inputs = source.inputs[0], product.inputs[1], "", input_name(product, 3), scale
                self.layers[at], self._scales[at] = (
                    product._replace(inputs=inputs),
                    (scales.origin.position, slot),
                )
                self.layers[last.origin.position] = last._replace(inputs=cast.outputs)
                self.relays |= {cast.origin.position, last.origin.position}
                return source.origin.position, scales.origin.position
        return ()

    def _quantizer(self, *outputs: str) -> Layer | None:
        layer = self._makers.get(outputs[0])
        is_one = layer and layer.origin.kind == "DynamicQuantizeLinear" and len(layer.inputs) == 1
        return layer if layer and is_one and layer.outputs == outputs else None

    def _reads(self) -> Counter[str]:
        reads = Counter(name for layer in self.layers.values() for name in (*layer.inputs, *layer.captured))
        return reads + Counter(self._body.outputs)


def _is(layer: Layer, kind: str, inputs: int) -> bool:
    return (
        layer.origin.kind == kind
        and len(layer.inputs) == inputs
        and len(layer.outputs) == 1
        and all(layer.inputs)
    )
