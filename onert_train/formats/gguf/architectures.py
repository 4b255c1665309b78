"""The table of architectures, and the settings that a file gives its own. llama.cpp's reading of a file decides."""

from __future__ import annotations

from collections.abc import Callable
from math import ceil, floor, log, pi
from typing import NamedTuple

import numpy as np

from onert_train.formats.gguf.file import GgufFile
from onert_train.ir import FLOAT32, Array
from onert_train.ir.errors import UnsupportedError
from onert_train.ops.maths import Gelu
from onert_train.ops.value import Value

EMBEDDING, OUTPUT, ROPE_FACTORS = "token_embd.weight", "output.weight", "rope_freqs.weight"
_MAX_BLOCKS = 256
_MAX_HEAD_WIDTH = 2**12
_ROPE_BASE = 10_000.0


class Architecture(NamedTuple):
    """What sets one decoder apart from another. Biases, and an output layer of its own, show in the tensors."""

    interleaved: bool = False  # RoPE turns neighbours, so the converter has reordered the query and key rows.
    qk_norm: bool = False
    post_norms: bool = False  # Each branch is also normalised before it joins the residual stream.
    scales_embedding: bool = False  # By the root of its width.
    activation: Callable[[Value], Value] = lambda x: x * x.sigmoid()
    window_period: int = 0  # All but the last of so many blocks have the sliding window. 0 if none has.
    has_soft_cap: bool = False  # On the logits, if the file states one.
    # At this depth, scores are scaled by the model's width for each head, and not by the head's own.
    depth_scaled_by_width: int = 0


ARCHITECTURES = {
    "llama": Architecture(interleaved=True),
    "qwen2": Architecture(),
    "qwen3": Architecture(qk_norm=True),
    "gemma3": Architecture(
        qk_norm=True,
        post_norms=True,
        scales_embedding=True,
        activation=lambda x: x.apply(Gelu(approximate=True)),
        window_period=6,
        has_soft_cap=True,
        depth_scaled_by_width=62,
    ),
}


class Rotation(NamedTuple):
    frequencies: Array  # In radians for each position, one for each pair of features.
    magnitude: float = 1.0


class Settings(NamedTuple):
    architecture: Architecture
    width: int
    hidden_width: int
    heads: int
    key_heads: int
    head_width: int
    epsilon: float
    attention_scale: float
    soft_cap: float
    windows: tuple[int, ...]  # One for each block: 0 if it sees the whole past.
    rotations: dict[int, Rotation]  # By the window.


class _Keys:
    """The metadata under the architecture's name."""

    def __init__(self, file: GgufFile) -> None:
        self.file, self.prefix = file, f"{file.architecture}."

    def size(self, key: str, default: int | None = None, least: int = 1, most: int = 2**31 - 1) -> int:
        if isinstance(self.file.metadata.get(self.prefix + key), np.ndarray):
            raise self.unsupported(f"another {key} for each block")
        if not least <= (value := self.file.integer(self.prefix + key, default)) <= most:
            raise self.file.fault(f"its {self.prefix}{key} is {value:,}, and not {least} to {most:,}")
        return value

    def number(self, key: str, default: float | None = None, least: float = 0.0) -> float:
        if not least <= (value := self.file.number(self.prefix + key, default)) <= 1e30:
            raise self.file.fault(f"its {self.prefix}{key} is {value:g}")
        return value

    def unsupported(self, feature: str) -> UnsupportedError:
        return UnsupportedError(f"{self.file.path} has {feature}, which is not supported. Use another model.")


def settings_of(file: GgufFile) -> Settings:
    if (architecture := ARCHITECTURES.get(file.architecture)) is None:
        raise UnsupportedError(
            f"{file.path} has the architecture {file.architecture!r:.60}, which is not supported. "
            f"Use a model of one of these: {', '.join(ARCHITECTURES)}."
        )
    keys = _Keys(file)
    if keys.size("expert_count", 0, least=0):
        raise keys.unsupported("a mixture of experts")
    if not file.flag(f"{keys.prefix}attention.causal", True):
        raise keys.unsupported("attention that is not causal")
    width, heads = keys.size("embedding_length"), keys.size("attention.head_count")
    blocks = keys.size("block_count", most=_MAX_BLOCKS)
    head_width = keys.size("attention.key_length", width // heads, 2, _MAX_HEAD_WIDTH)
    if keys.size("attention.value_length", width // heads) != head_width:
        raise keys.unsupported("keys and values of different lengths")
    if head_width % 2:
        raise keys.unsupported("heads of an odd length")
    if heads % (key_heads := keys.size("attention.head_count_kv", heads)):
        raise file.fault(f"its {heads} query heads do not make groups for {key_heads} key heads")
    if (turned := keys.size("rope.dimension_count", head_width, 2, head_width)) % 2:
        raise file.fault(f"its RoPE turns pairs, but has {turned} features")
    windows = _windows(keys, architecture, blocks)
    local = Rotation(_frequencies(keys.number("rope.freq_base_swa", _ROPE_BASE, least=2), turned))
    is_scaled_by_width = blocks == architecture.depth_scaled_by_width
    return Settings(
        architecture=architecture,
        width=width,
        hidden_width=keys.size("feed_forward_length"),
        heads=heads,
        key_heads=key_heads,
        head_width=head_width,
        epsilon=keys.number("attention.layer_norm_rms_epsilon"),
        attention_scale=(max(width // heads, 1) if is_scaled_by_width else head_width) ** -0.5,
        soft_cap=keys.number("final_logit_softcapping", 0.0) if architecture.has_soft_cap else 0.0,
        windows=windows,
        rotations={max(windows): local, 0: _scaled_rotation(keys, turned)},
    )


def _windows(keys: _Keys, architecture: Architecture, blocks: int) -> tuple[int, ...]:
    if not architecture.window_period or not (window := keys.size("attention.sliding_window", 0, least=0)):
        return (0,) * blocks
    key = "attention.sliding_window_pattern"
    if isinstance(pattern := keys.file.metadata.get(keys.prefix + key), np.ndarray):
        if len(pattern) != blocks:
            raise keys.file.fault(f"its {keys.prefix}{key} does not have one entry for each block")
        return tuple([window if slides else 0 for slides in pattern])
    period = keys.size(key, architecture.window_period, least=0)
    return tuple([0 if period and (block + 1) % period == 0 else window for block in range(blocks)])


def _frequencies(base: float, features: int) -> Array:
    return np.asarray(base ** (-np.arange(0, features, 2) / features))


def _scaled_rotation(keys: _Keys, features: int) -> Rotation:
    """Slows the rotation for a longer context: by a factor for each pair, by one for all, or as YaRN does."""
    file, base = keys.file, keys.number("rope.freq_base", _ROPE_BASE, least=2)
    frequencies, magnitude = _frequencies(base, features), keys.number("rope.scaling.attn_factor", 1.0)
    if tensor := file.tensors.get(ROPE_FACTORS):
        if tensor.shape != frequencies.shape or not ((factors := tensor.decode()) > 1e-6).all():
            raise file.fault(f"its {ROPE_FACTORS} does not hold {len(frequencies)} positive factors")
        frequencies = frequencies / factors
    kind = file.text(f"{keys.prefix}rope.scaling.type", "linear")
    factor = keys.number("rope.scaling.factor", keys.number("rope.scale_linear", 0.0)) or 1.0
    if factor < 1e-6:
        raise file.fault(f"its RoPE is scaled by {factor:g}")
    if kind == "linear":
        frequencies = frequencies / factor
    elif kind == "yarn":
        # Peng et al. (2023): pairs that turn often within the original context keep their speed.
        context = keys.size("rope.scaling.original_context_length", 0, least=0) or keys.size("context_length")
        fast, slow = (features * log(context / (2 * pi * turns)) / (2 * log(base)) for turns in (32, 1))
        first, last = max(floor(fast), 0), min(ceil(slow), features - 1)
        slowed = ((np.arange(len(frequencies)) - first) / max(last - first, 1e-3)).clip(0, 1)
        frequencies = frequencies * (1 - slowed + slowed / factor)
        magnitude *= 1 + 0.1 * log(max(factor, 1))
    elif kind != "none":
        raise keys.unsupported(f"the RoPE scaling {kind!r:.40}")
    return Rotation(frequencies.astype(FLOAT32), magnitude)
