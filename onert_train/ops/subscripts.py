"""NumPy's indexing, as slices and gathers."""

from __future__ import annotations

from math import prod
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from onert_train.ir import INT64
from onert_train.ir.errors import ShapeError
from onert_train.ops.indexing import Gather
from onert_train.ops.movement import Slice

if TYPE_CHECKING:
    from onert_train.ops.value import Value


def subscript(x: Value, key: Any) -> Value:
    """Emits `x[key]`."""
    masks: dict[Value, int] = {}
    items = [each for item in (key if isinstance(key, tuple) else (key,)) for each in _items(x, item, masks)]
    spare = x.rank - sum(item is not None and item is not ... for item in items)
    ellipses = sum(item is ... for item in items)
    if spare < 0 or ellipses > 1:
        raise ShapeError(f"{x.type} takes at most {x.rank} indices and one `...`")
    # Beside an array, NumPy counts a number as an array too, when it places their axes.
    places = [at for at, item in enumerate(items) if isinstance(item, int | type(x))]
    are_adjacent = not places or places[-1] - places[0] < len(places)

    sizes, ranges, shape, arrays = iter(x.shape), list[range](), list[int](), {}
    for item in items if ellipses else [*items, ...]:
        if item is None:
            shape.append(1)
            continue
        for part in [slice(None)] * spare if item is ... else [item]:
            whole = range(next(sizes))
            if isinstance(part, int):
                _require_inside(part, len(whole))
                ranges.append(range(whole[part], whole[part] + 1))
                continue
            if not isinstance(part, slice):
                if masks.get(part, len(whole)) != len(whole):
                    raise ShapeError(
                        f"a mask of size {masks[part]} does not fit an axis of size {len(whole)}"
                    )
                arrays[len(shape)] = part
            ranges.append((whole[part] or range(0)) if isinstance(part, slice) else whole)
            shape.append(len(ranges[-1]))
    if ranges != list(map(range, x.shape)):
        x = x.apply(Slice(tuple(ranges)))
    x = x.reshape(shape)
    return _gathered(x, arrays, min(arrays) if are_adjacent else 0) if arrays else x


def _items(x: Value, item: Any, masks: dict[Value, int]) -> list[Any]:
    """Converts one index to numbers, slices and integer values. Notes in `masks` the axis sizes of a mask."""
    if item is None or item is ... or isinstance(item, slice):
        return [item]
    if isinstance(item, Integral) and not isinstance(item, bool):
        return [int(item)]
    array = item if isinstance(item, type(x)) else np.asarray(item)
    if isinstance(array, np.ndarray) and array.dtype.kind == "b" and array.ndim:
        found = [x.tracer.constant(each.astype(INT64)) for each in array.nonzero()]
        masks.update(zip(found, array.shape, strict=True))
        return found
    if array.dtype.kind not in "iu":
        raise ShapeError(
            f"an index must be whole numbers, a slice or a NumPy mask, not {item!r}. "
            "A mask that is computed would make the shape unknown: multiply by it instead"
        )
    return [x.tracer.constant(array.astype(INT64, order="C")) if isinstance(array, np.ndarray) else array]


def _require_inside(index: int, size: int) -> None:
    if not -size <= index < size:
        raise ShapeError(f"index {index} is outside an axis of size {size}")


def _gathered(x: Value, arrays: dict[int, Value], place: int) -> Value:
    """Looks up several axes at once, and puts the axes of the broadcast indices at `place`."""
    others = [axis for axis in range(x.rank) if axis not in arrays]
    flat, *rest = arrays.values()
    if rest:
        flat = x.tracer.constant(np.zeros((), INT64))
        for axis, indices in arrays.items():
            # The lookup counts a negative index from the end, and refuses one that would land in another row.
            flat = flat * x.shape[axis] + x.tracer.constant(x.tracer.counting(x.shape[axis]))[indices]
    sizes = [x.shape[axis] for axis in others]
    sizes.insert(place, prod(x.shape[axis] for axis in arrays))
    return x.transpose([*others[:place], *arrays, *others[place:]]).reshape(sizes).apply(Gather(place), flat)
