"""Damage to JSON and to safetensors files that leaves them well formed, with a checksum that is right."""

import json
from contextlib import suppress
from hashlib import sha256

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save

from tests.fuzz.structure import number, sequence

_ODD = (None, True, 0, -1, 3, 0.5, 10**30, 10**400, 1e300, float("nan"), "", "0", "\0", "\ud800", "op:0")
_ODD += ([], {}, [[]], [None], [0], ["a"], {"a": 1})
_VALUES = (np.nan, np.inf, 3e38, -3e38, -1, 0, 1e-45)


def _places(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from _places(node[key])


def changed_json(tree, random):
    """The value with one part of it changed, replaced or removed."""
    root = [tree]
    node, key = random.choice(list(_places(root)))
    old, draw = node[key], random.random()
    if draw < 0.1 and node is not root:
        del node[key]
    elif draw < 0.6 and isinstance(old, int | float):
        node[key] = number(old, random)
    elif draw < 0.6 and isinstance(old, str):
        node[key] = random.choice([each[at] for each, at in _places(root) if isinstance(each[at], str)])
    elif draw < 0.6 and isinstance(old, list) and old:
        node[key] = sequence(old, random, lambda _: random.choice(_ODD))
    else:
        node[key] = random.choice(_ODD)
    return root[0]


def rewrite(path, change):
    """`change(tensors, metadata)` edits both in place."""
    with safe_open(path, "numpy") as file:
        tensors = {name: file.get_tensor(name).copy() for name in sorted(file.keys())}
        metadata = dict(sorted(file.metadata().items()))
    change(tensors, metadata)
    blank = b"0" * 64
    content = save(tensors, metadata | {"sha256": blank.decode()})
    path.write_bytes(content.replace(blank, sha256(content).hexdigest().encode(), 1))


def change_field(tensors, metadata, random):
    if random.random() < 0.3:
        return _change_tensor(tensors, random)
    names = [name for name in metadata if name not in ("format", "sha256")]
    name, tree = random.choices(names, [min(len(metadata[name]), 40) + 10 for name in names])[0], None
    with suppress(ValueError):
        tree = json.loads(metadata[name])
    metadata[name] = json.dumps(changed_json(tree, random))
    if random.random() < 0.03:
        metadata[name] = "[" * 5000
    elif random.random() < 0.03:
        del metadata[name]
    return None


@np.errstate(all="ignore")
def _change_tensor(tensors, random):
    name = random.choice(list(tensors))
    array = tensors[name]
    match random.choice(("drop", "rename", "shape", "type", "value", "value")):
        case "drop":
            del tensors[name]
        case "rename":
            tensors[random.choice((f"{name}x", "", *tensors))] = array.copy()
        case "shape":
            shape = random.choice(((), (0,), (array.size,), (1, *array.shape), array.shape[::-1]))
            tensors[name] = np.resize(array, shape)
        case "type":
            tensors[name] = array.astype(random.choice(("f2", "f8", "i1", "i8", "?")))
        case "value":
            array.reshape(-1)[random.randrange(array.size)] = np.float32(random.choice(_VALUES)).astype(
                array.dtype
            )
