"""Tiny random language models, written with the `gguf` package."""

import gguf
import numpy as np


def random_tensors(
    architecture,
    *,
    vocabulary=48,
    width=32,
    hidden=64,
    blocks=2,
    heads=4,
    key_heads=2,
    head_width=8,
    tied=True,
    seed=0,
):
    random, queries, keys = np.random.default_rng(seed), heads * head_width, key_heads * head_width
    matrices, norms, biases = {"token_embd": (vocabulary, width)}, {"output_norm": width}, {}
    matrices |= {} if tied else {"output": (vocabulary, width)}
    for name in (f"blk.{block}." for block in range(blocks)):
        projections = {f"{name}attn_q": queries, f"{name}attn_k": keys, f"{name}attn_v": keys}
        matrices |= {each: (units, width) for each, units in projections.items()}
        matrices |= {f"{name}attn_output": (width, queries), f"{name}ffn_down": (width, hidden)}
        matrices |= {f"{name}ffn_gate": (hidden, width), f"{name}ffn_up": (hidden, width)}
        norms |= {f"{name}attn_norm": width, f"{name}ffn_norm": width}
        if architecture == "qwen2":
            biases |= projections
        if architecture in ("qwen3", "gemma3"):
            norms |= {f"{name}attn_q_norm": head_width, f"{name}attn_k_norm": head_width}
        if architecture == "gemma3":
            norms |= {f"{name}post_attention_norm": width, f"{name}post_ffw_norm": width}
    tensors = {
        f"{name}.weight": random.normal(0, shape[1] ** -0.5, shape) for name, shape in matrices.items()
    }
    tensors |= {f"{name}.weight": random.uniform(0.5, 1.5, size) for name, size in norms.items()}
    tensors |= {f"{name}.bias": random.normal(0, 0.5, size) for name, size in biases.items()}
    return {name: array.astype(np.float32) for name, array in tensors.items()}


def write_file(path, architecture, metadata, tensors, storage="F32"):
    """Matrices are stored as `storage`."""
    writer, type = gguf.GGUFWriter(path, architecture), gguf.GGMLQuantizationType[storage]
    for key, value in metadata.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, array in tensors.items():
        if array.ndim == 2 and storage != "F32":
            writer.add_tensor(name, gguf.quantize(array, type), raw_dtype=type)
        else:
            writer.add_tensor(name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_model(path, architecture="llama", *, storage="Q8_0", settings={}, metadata={}, tensors={}, **sizes):  # noqa: B006
    """`settings` are metadata under the architecture's name, and `sizes` go to `random_tensors`. None removes."""
    made = random_tensors(architecture, **sizes)
    head_width = sizes.get("head_width", 8)
    own = {
        "block_count": sizes.get("blocks", 2),
        "context_length": 256,
        "embedding_length": sizes.get("width", 32),
        "feed_forward_length": sizes.get("hidden", 64),
        "attention.head_count": sizes.get("heads", 4),
        "attention.head_count_kv": sizes.get("key_heads", 2),
        "attention.key_length": head_width,
        "attention.value_length": head_width,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.freq_base": 100.0,
    }
    entries = {f"{architecture}.{key}": value for key, value in (own | settings).items()} | metadata
    entries, made = (
        {key: x for key, x in each.items() if x is not None} for each in (entries, made | tensors)
    )
    return write_file(path, architecture, entries, made, storage)


def decoded_tensors(path):
    """The file's values, as the `gguf` package reads them."""
    return {x.name: np.array(gguf.dequantize(x.data, x.tensor_type)) for x in gguf.GGUFReader(path).tensors}


def causal(tokens):
    """A model's three inputs for whole sequences."""
    tokens = np.asarray(tokens, np.int32)
    positions = np.broadcast_to(np.arange(tokens.shape[1], dtype=np.int32), tokens.shape).copy()
    return [tokens, positions, np.full_like(tokens, tokens.shape[1])]
