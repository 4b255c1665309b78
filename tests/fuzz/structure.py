"""Damage that leaves a model well formed, so that it gets past the parser: shapes, indices, codes, attributes."""

import re
import struct
from contextlib import suppress
from importlib import import_module

import numpy as np

from tests.fuzz.mutations import BOUNDARIES, WIDE_BOUNDARIES, damaged

_REALS = (0.0, -0.0, -1.0, 0.5, 2.0, 1e-45, 1e-20, 1e9, 3e38, -3e38, float("inf"), float("nan"))
_FEW_BYTES = 128  # A constant this small may be a shape, axes or indices.


def number(old, random):
    if isinstance(old, bool):
        return not old
    if isinstance(old, float):
        return random.choice(_REALS)
    near = (old + 1, old - 1, old * 2, old // 2, -old, 0, random.randrange(-4, 9), random.randrange(210))
    return random.choice(random.choices((near, BOUNDARIES, WIDE_BOUNDARIES), (12, 4, 1))[0])


def sequence(items, random, change):
    """The items with one changed, dropped, repeated or swapped, or none."""
    items, at = list(items), random.randrange(len(items))
    match random.choices(("change", "drop", "repeat", "swap", "clear"), (10, 2, 2, 2, 1))[0]:
        case "change":
            items[at] = change(items[at])
        case "drop":
            del items[at]
        case "repeat":
            items.insert(at, items[at])
        case "swap":
            items[at], items[0] = items[0], items[at]
        case "clear":
            items.clear()
    return items


def _elements(content, size, is_real, random):
    """The bytes of a constant, with one element changed."""
    array = np.frombuffer(content, f"<{'f' if is_real else 'i'}{size}", len(content) // size).copy()
    if array.size:
        at = random.randrange(array.size)
        new = number(array[at].item(), random)
        array[at] = new if is_real else np.array(new % 2**64, np.uint64).astype(array.dtype)
    return array.tobytes()


def flatbuffer(content, random):
    from flatbuffers import Builder

    is_circle = content[4:8] == b"CIR0"
    schema = import_module(
        "circle_schema.v0_10.circle.Model" if is_circle else "ai_edge_litert.schema_py_generated"
    )
    while True:
        model = schema.ModelT.InitFromObj(schema.Model.GetRootAs(content, 0))
        for _ in range(random.choice((1, 1, 1, 2, 3))):
            _change_table(model, random)
        with suppress(
            TypeError, OverflowError, ValueError, struct.error
        ):  # A number too large for its field.
            builder = Builder()
            builder.Finish(model.Pack(builder), content[4:8])
            return bytes(builder.Output())


def _tables(table):
    yield table
    for value in vars(table).values():
        for child in value if isinstance(value, list) else [value]:
            if hasattr(child, "Pack"):
                yield from _tables(child)


_TABLE_WEIGHTS = {
    "shape": 8,
    "inputs": 3,
    "scale": 3,
    "zeroPoint": 3,
    "builtinCode": 4,
    "type": 2,
    "name": 0.2,
}


def _change_table(model, random):
    places, weights = [], []
    for table in _tables(model):
        kind = type(table).__name__
        for name, value in vars(table).items():
            if value is None or (hasattr(value, "__len__") and not len(value)):
                continue
            places.append((table, name))
            if name == "data":
                weights.append(10 if len(value) <= _FEW_BYTES else 0.2)
            else:
                weights.append(6 if kind.endswith("OptionsT") else _TABLE_WEIGHTS.get(name, 0.3))
    table, name = random.choices(places, weights)[0]
    old = getattr(table, name)
    if name == "data":
        new = np.frombuffer(_elements(bytes(old), 4, random.random() < 0.2, random), np.uint8)
    elif name == "builtinCode":
        new = random.randrange(210)
        table.deprecatedBuiltinCode = min(new, 127)
    elif name == "shape" and random.random() < 0.3:
        new = random.choice((random.sample(list(old), len(old)), [1, *old], [int(np.prod(old))]))
    elif isinstance(old, np.ndarray | list):
        items = old.tolist() if isinstance(old, np.ndarray) else old
        new = sequence(items, random, lambda x: x if hasattr(x, "Pack") else number(x, random))
    elif isinstance(old, bytes | str):
        new = random.choice((b"", b"\xff\0", b"w", b"t1"))
    else:
        new = None if hasattr(old, "Pack") else number(old, random)
    setattr(table, name, new)


def gguf(content, random):
    """Changes a number that follows one of the header's names: a value or its type, a size or an offset."""
    name = random.choice(list(re.finditer(rb"[a-z_][a-z_0-9]+(?:\.[a-z_0-9]+)+", content)))
    is_tensor = name[0].endswith((b".weight", b".bias", b".lora_a", b".lora_b"))
    at = name.end() + (4 * random.randrange(8) if is_tensor else random.choice((0, 4, 4, 4, 4, 8)))
    if content[name.end() : at] == struct.pack("<I", 6):
        new = struct.pack("<f", number(1.0, random))
    else:
        new = (number(int.from_bytes(content[at : at + 4], "little"), random) % 2**32).to_bytes(4, "little")
    return content[:at] + new + content[at + 4 :]


def protobuf(content, random):
    import onnx

    model = onnx.ModelProto.FromString(content)
    for _ in range(random.choice((1, 1, 1, 2, 3))):
        while not _change_message(model, random):
            pass
    return model.SerializeToString()


def _fields(message):
    for field, value in message.ListFields():
        yield message, field.name, value
        if field.message_type:
            for child in value if hasattr(value, "extend") else [value]:
                yield from _fields(child)


_FIELD_WEIGHTS = {"ints": 12, "i": 10, "f": 6, "floats": 6, "s": 3, "dim_value": 4, "dims": 3, "op_type": 3}
_FIELD_WEIGHTS |= {"input": 2, "attribute": 3, "dim": 3, "elem_type": 2, "version": 2, "value": 3}


def _change_message(model, random):
    """Returns whether the field could take its new value."""
    from onert_train.formats.onnx.operators import OPERATORS

    fields = list(_fields(model))
    weights = [
        8 if name == "raw_data" and len(value) <= _FEW_BYTES else _FIELD_WEIGHTS.get(name, 0.3)
        for _, name, value in fields
    ]
    message, name, old = random.choices(fields, weights)[0]
    words = ["", "..", "-1", "9" * 19, *(value for _, _, value in fields if isinstance(value, str))]

    def change(value):
        if name == "raw_data":
            size = 8 if message.data_type == 7 else 4
            return _elements(value, size, message.data_type == 1, random)
        if isinstance(value, bytes):
            return damaged(value, random)
        if isinstance(value, str):
            return random.choice(sorted(OPERATORS) if name == "op_type" else words)
        return number(value, random) if isinstance(value, int | float) else value

    try:
        if hasattr(old, "extend"):
            new = sequence(old, random, change)
            del old[:]
            old.extend(new)
        elif hasattr(old, "ListFields"):
            message.ClearField(name)
        else:
            setattr(message, name, change(old))
    except ValueError:
        return False
    return True
