"""Builds a decoder's graph from a file's tensors, for training or for generation."""

from __future__ import annotations

from collections.abc import Sequence
from math import sqrt

from onert_train.formats.gguf.architectures import EMBEDDING, OUTPUT, ROPE_FACTORS, Settings
from onert_train.formats.gguf.file import GgufFile
from onert_train.ir import FLOAT32, INT32, Graph, Operand, Origin, Shape, Storage, TensorType
from onert_train.ir.errors import ShapeError, UnsupportedError
from onert_train.ir.types import shown
from onert_train.ops.composites.attention import Attention, RoPE
from onert_train.ops.composites.shapes import concat, take_range
from onert_train.ops.elementwise import BiasAdd
from onert_train.ops.indexing import Gather
from onert_train.ops.maths import Cos, Sin
from onert_train.ops.matmul import fully_connected
from onert_train.ops.normalization import Normalize
from onert_train.ops.stored import Decode
from onert_train.ops.value import Tracer, Value

INPUTS = ("tokens", "positions", "ends")
_HEADS_FIRST = (0, 2, 1, 3)


class Decoder:
    """One trace. `shapes` are those of `INPUTS` and, for generation, of each block's past keys and values."""

    def __init__(self, file: GgufFile, settings: Settings, shapes: Sequence[Shape]) -> None:
        self._file, self._settings, self._tracer = file, settings, Tracer()
        self._constants: dict[str, Value] = {}
        self.layers: list[Origin] = []
        self._past = _past_length(settings, shapes)
        self._tokens, self._positions, self._ends = (
            self._tracer.declare(Storage.INPUT, TensorType(INT32, shape), name)
            for name, shape in zip(INPUTS, shapes, strict=False)
        )
        self._cache = [
            self._tracer.declare(Storage.INPUT, TensorType(FLOAT32, shape), f"past_{_cache_name(at)}")
            for at, shape in enumerate(shapes[len(INPUTS) :])
        ]
        self._tables: dict[int, list[Value]] = {}
        self._new_cache: list[Value] = []

    def graph(self) -> Graph:
        settings, file = self._settings, self._file
        vocabulary = file.tensors[EMBEDDING].shape[0] if EMBEDDING in file.tensors else 0
        self._begin("EMBEDDING", "token_embd")
        x = self._weight(EMBEDDING, vocabulary, settings.width).apply(Gather(0), self._tokens)
        if settings.architecture.scales_embedding:
            x = x * sqrt(settings.width)
        for block in range(len(settings.windows)):
            name = f"blk.{block}."
            x = self._joined(x, self._attention(self._norm(x, f"{name}attn_norm"), block), name, "attention")
            x = self._joined(x, self._feed_forward(self._norm(x, f"{name}ffn_norm"), name), name, "ffw")
        if self._cache:
            x = take_range(x, 1, range(x.shape[1] - 1, x.shape[1]))
        x = self._norm(x, "output_norm")
        self._begin("LINEAR", "output")
        output = self._weight(OUTPUT if OUTPUT in file.tensors else EMBEDDING, vocabulary, settings.width)
        logits = self._biased(fully_connected(x, output), "output")
        if settings.soft_cap:
            logits = (logits / settings.soft_cap).tanh() * settings.soft_cap
        if unused := [name for name in file.tensors if name not in self._constants and name != ROPE_FACTORS]:
            raise UnsupportedError(
                f"{file.path} has the tensor {unused[0]}, which is no part of a plain {file.architecture} "
                "language model. Use another model."
            )
        self._tracer.rename(logits.index, "logits")
        for at, each in enumerate(self._new_cache):
            self._tracer.rename(each.index, f"new_{_cache_name(at)}")
        return self._tracer.finish(each.index for each in (logits, *self._new_cache))

    def _attention(self, x: Value, block: int) -> Value:
        settings, name, window = self._settings, f"blk.{block}.", self._settings.windows[block]
        q = self._turned(self._heads(x, f"{name}attn_q", settings.heads), f"{name}attn_q", window)
        k = self._turned(self._heads(x, f"{name}attn_k", settings.key_heads), f"{name}attn_k", window)
        v = self._heads(x, f"{name}attn_v", settings.key_heads)
        self._begin("ATTENTION", f"{name}attn")
        v = v.transpose(_HEADS_FIRST)
        if self._cache:
            self._new_cache += [k, v]
        if self._past:
            k, v = concat([self._cache[2 * block], k], 2), concat([self._cache[2 * block + 1], v], 2)
        op = Attention(settings.attention_scale, causal=True, past=self._past, has_ends=True, window=window)
        mixed = q.apply(op, k, v, self._ends, *([self._positions] if window else []))
        joined = mixed.transpose(_HEADS_FIRST).reshape((*x.shape[:2], -1))
        return self._linear(joined, f"{name}attn_output", settings.width)

    def _heads(self, x: Value, name: str, count: int) -> Value:
        width = self._settings.head_width
        return self._linear(x, name, count * width).reshape((*x.shape[:2], count, width))

    def _turned(self, x: Value, name: str, window: int) -> Value:
        architecture, (frequencies, magnitude) = self._settings.architecture, self._settings.rotations[window]
        if architecture.qk_norm:
            x = self._norm(x, f"{name}_norm")
        self._begin("ROPE", f"{name}_rope")
        if window not in self._tables:
            new = take_range(self._positions, 1, range(self._past, self._positions.shape[1]))
            angles = new.astype(FLOAT32).reshape((x.shape[0], 1, x.shape[1], 1)) * frequencies
            tables = [angles.apply(Cos()), angles.apply(Sin())]
            self._tables[window] = tables if magnitude == 1 else [each * magnitude for each in tables]
        op = RoPE(2 * len(frequencies), architecture.interleaved)
        return x.transpose(_HEADS_FIRST).apply(op, *self._tables[window])

    def _feed_forward(self, x: Value, name: str) -> Value:
        settings = self._settings
        gate, up = (self._linear(x, f"{name}ffn_{part}", settings.hidden_width) for part in ("gate", "up"))
        self._begin("GLU", f"{name}ffn_glu")
        return self._linear(settings.architecture.activation(gate) * up, f"{name}ffn_down", settings.width)

    def _joined(self, x: Value, branch: Value, block: str, kind: str) -> Value:
        if self._settings.architecture.post_norms:
            branch = self._norm(branch, f"{block}post_{kind}_norm")
        self._begin("ADD", f"{block}{kind}_residual")
        return x + branch

    def _linear(self, x: Value, name: str, units: int) -> Value:
        self._begin("LINEAR", name)
        return self._biased(fully_connected(x, self._weight(f"{name}.weight", units, x.shape[-1])), name)

    def _biased(self, x: Value, name: str) -> Value:
        has_bias = f"{name}.bias" in self._file.tensors
        return x.apply(BiasAdd(), self._weight(f"{name}.bias", x.shape[-1])) if has_bias else x

    def _norm(self, x: Value, name: str) -> Value:
        self._begin("RMS_NORM", name)
        normalized = x.apply(Normalize(self._settings.epsilon, centers=False))
        return normalized * self._weight(f"{name}.weight", x.shape[-1])

    def _begin(self, kind: str, name: str) -> None:
        self._tracer.origin = Origin(len(self.layers), kind, name)
        self.layers.append(self._tracer.origin)

    def _weight(self, name: str, *shape: int) -> Value:
        """Returns a tensor's values. Only the rare vector that is not float32 is decoded here."""
        if (tensor := self._file.tensors.get(name)) is None:
            raise self._file.fault(f"it has no tensor {name}")
        if tensor.shape != shape:
            raise self._file.fault(f"its {name} has the shape {list(tensor.shape)}, and not {list(shape)}")
        is_stored = tensor.storage != "F32" and len(shape) == 2
        if name not in self._constants:
            if tensor.storage == "F32":
                data = tensor.data.view(FLOAT32).reshape(shape)
            else:
                data = tensor.data if is_stored else tensor.decode()
            role = "vocabulary" if name in (EMBEDDING, OUTPUT) else "learned"
            operand = Operand(TensorType.of(data), Storage.CONSTANT, name, data, role=role)
            self._constants[name] = self._tracer.value(self._tracer.add_operand(operand))
        constant = self._constants[name]
        return constant.apply(Decode(tensor.storage, shape[-1])) if is_stored else constant


def cache_shapes(settings: Settings, batch: int, past: int) -> list[Shape]:
    return [(batch, settings.key_heads, past, settings.head_width)] * (2 * len(settings.windows))


def _cache_name(at: int) -> str:
    return f"{'values' if at % 2 else 'keys'}.{at // 2}"


def _past_length(settings: Settings, shapes: Sequence[Shape]) -> int:
    """Checks that the inputs' shapes agree."""
    if len(shapes[0]) != 2 or min(shapes[0]) < 1:
        raise ShapeError(f"the tokens must be [batch, length] and not empty, but are {shown(shapes[0])}")
    (batch, length), cache = shapes[0], list(shapes[len(INPUTS) :])
    past = cache[0][2] if cache and len(cache[0]) == 4 else 0
    if cache and cache != (wanted := cache_shapes(settings, batch, past)):
        raise ShapeError(
            f"there must be {len(wanted)} arrays of past keys and values, each {shown(wanted[0])}"
        )
    if any(shape != (batch, past + length) for shape in shapes[1 : len(INPUTS)]):
        raise ShapeError(f"the positions and the ends must be {shown((batch, past + length))}")
    return past
