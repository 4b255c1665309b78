"""Finds the chains of operations in attention and normalisation that one kernel can do."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from onert_train.backends.contract import PartialGraph
from onert_train.backends.native.fused import Affine, MaskedSoftmax, Scaling, SoftmaxGradient, StridedMatMul
from onert_train.ir import FLOAT32, Op, Operation, Shape
from onert_train.ops.elementwise import Add, BiasAdd, Div, Mul, Sub
from onert_train.ops.matmul import MatMul
from onert_train.ops.movement import Transpose
from onert_train.ops.normalization import Normalize
from onert_train.ops.reduction import Softmax, Sum

# With fewer channels, a row fills no vector.
MIN_CHANNELS = 4


class Matcher:
    """Rewrites a partial graph, and notes in `taken` the positions that other rewrites must leave alone."""

    def __init__(self, part: PartialGraph) -> None:
        self.part, self.graph, self.operations = part, part.graph, part.graph.operations
        self.taken: set[int] = set()
        # Fusing moves reads later, which is safe only until what they read is overwritten.
        self._overwritten_at = {
            self.graph.viewed(x): at
            for at, each in reversed(list(enumerate(self.operations)))
            for x in each.inputs[: each.op.overwrites]
        }
        self._free = {
            at
            for at in part.positions
            if [y.dtype for y in self.graph.types(self.operations[at].outputs)] == [FLOAT32]
        }

    def rewrite(self) -> None:
        rules = {
            Softmax: self._softmax,
            Sub: self._softmax_gradient,
            Mul: self._affine,
            MatMul: self._product,
        }
        for at in self.part.positions:
            if (rule := rules.get(type(self.operations[at].op))) and self._is_free(at):
                rule(at, self.operations[at])

    def _is_free(self, at: int | None) -> bool:
        return at in self._free and at not in self.taken

    def _shape(self, operand: int) -> Shape:
        return self.graph.operands[operand].type.shape

    def _before(self, operand: int, *kinds: type[Op]) -> int | None:
        """The position of the operation that makes `operand` for one reader, if it is of these kinds."""
        at, user = self.graph.producer.get(operand), self.part.sole_user(operand)
        return at if user is not None and self._joins(at, user, kinds) else None

    def _after(self, at: int, *kinds: type[Op]) -> int | None:
        """The position of the only reader of an operation's result, if it is of these kinds."""
        user = self.part.sole_user(self.operations[at].outputs[0])
        return user if self._joins(user, at, kinds) else None

    def _joins(self, at: int | None, other: int, kinds: Sequence[type[Op]]) -> bool:
        if at is None or not self._is_free(at):
            return False
        return (
            type(self.operations[at].op) in kinds
            and self.operations[at].stage == self.operations[other].stage
        )

    def _sides(self, at: int | None) -> Iterator[tuple[int, int]]:
        """An operation's two inputs, in each order that means the same and whose first has the result's shape."""
        if at is not None:
            operation = self.operations[at]
            a, b = operation.inputs
            orders = [(a, b)] if type(operation.op) in (Div, Sub) else [(a, b), (b, a)]
            yield from (each for each in orders if self._shape(each[0]) == self._shape(operation.outputs[0]))

    def _scaling(self, at: int | None) -> tuple[int, int, Scaling] | None:
        """The tensor, the scalar and the way of a Mul or Div by a scalar."""
        for x, scale in self._sides(at):
            if at is not None and self.graph.operands[scale].type.size == 1:
                return x, scale, "divide" if type(self.operations[at].op) is Div else "multiply"
        return None

    def _channelwise(self, at: int | None) -> tuple[int, int] | None:
        """The inputs of an operation between a tensor and one number for each of its channels."""
        for x, vector in self._sides(at):
            size = self.graph.operands[vector].type.size
            if size >= MIN_CHANNELS and self._shape(x)[-1:] == self._shape(vector)[-1:] == (size,):
                return x, vector
        return None

    def _fuse(self, members: Iterable[int | None], op: Op, inputs: Sequence[int]) -> None:
        *gone, last = positions = sorted(at for at in members if at is not None)
        if any(self._overwritten_at.get(self.graph.viewed(x), last) < last for x in inputs):
            return
        for at in gone:
            self.part.replace(at)
        first = self.operations[positions[0]]
        self.part.replace(
            last, first._replace(op=op, inputs=tuple(inputs), outputs=self.operations[last].outputs)
        )
        self.taken.update(positions)

    def _softmax(self, at: int, softmax: Operation) -> None:
        (x,) = softmax.inputs
        shape = self._shape(x)
        if softmax.op != Softmax(len(shape) - 1):
            return
        members, rest, add = [at], [], self._before(x, Add)
        for scores, mask in self._sides(add):
            # The product of a dense layer takes in its bias itself.
            if add is not None and self._shape(mask)[-1:] == shape[-1:] and len(shape) > 2:
                members, x, rest = [add, at], scores, [mask]
                break
        masked, scale = bool(rest), self._before(x, Mul, Div)
        if scaling := self._scaling(scale):
            self._fuse([scale, *members], MaskedSoftmax(masked, scaling[2]), [scaling[0], *rest, scaling[1]])
        elif masked:
            self._fuse(members, MaskedSoftmax(masked, None), [x, *rest])

    def _softmax_gradient(self, at: int, difference: Operation) -> None:
        """y * (dy - sum(dy * y)), and any scaling after it."""
        dy, mean = difference.inputs
        shape, total, last = self._shape(dy), self._before(mean, Sum), self._after(at, Mul)
        if total is None or last is None or self.operations[total].op != Sum((len(shape) - 1,)):
            return
        weighted = self._before(self.operations[total].inputs[0], Mul)
        (y,) = set(self.operations[last].inputs) - set(difference.outputs)
        if weighted is None or {*self.operations[weighted].inputs} != {dy, y} or self._shape(y) != shape:
            return
        members, scale = [weighted, total, at, last], self._after(last, Mul, Div)
        scaling = self._scaling(scale)
        if scaling and scaling[0] == self.operations[last].outputs[0]:
            self._fuse([*members, scale], SoftmaxGradient(scaling[2]), [dy, y, scaling[1]])
        else:
            self._fuse(members, SoftmaxGradient(None), [dy, y])

    def _affine(self, at: int, product: Operation) -> None:
        add = self._after(at, Add, BiasAdd)
        scaled, shifted = self._channelwise(at), self._channelwise(add)
        if scaled is None or shifted is None or shifted[0] != product.outputs[0]:
            return
        (x, scale), first = scaled, None
        if (source := self._before(x, Normalize)) is not None:
            first, (x,) = self.operations[source].op, self.operations[source].inputs
        assert first is None or isinstance(first, Normalize)
        self._fuse([source, at, add], Affine(first), [x, scale, shifted[1]])

    def _is_batched_product(self, at: int) -> bool:
        operation = self.operations[at]
        return type(operation.op) is MatMul and all(len(self._shape(x)) > 2 for x in operation.inputs)

    def _product(self, at: int, product: Operation) -> None:
        """Reads through the transposes before a product of batches, and writes through one after it."""
        if not self._is_batched_product(at):
            return
        assert isinstance(product.op, MatMul)
        inputs, orders = zip(*map(self._untransposed, product.inputs), strict=True)
        rank, out_order = len(self._shape(product.outputs[0])), None
        after = self._after(at, Transpose)
        turn = None if after is None else self.operations[after].op
        # The kernel writes vectors along the rows or the columns.
        if isinstance(turn, Transpose) and turn.order[-1] >= rank - 2:
            out_order = turn.order
        if any(orders) or out_order:
            self._fuse(
                [at, after if out_order else None],
                StridedMatMul(product.op, orders[0], orders[1], out_order),
                inputs,
            )
        for operand in product.inputs:
            source = self.graph.producer.get(operand)
            if (
                source is not None
                and operand not in inputs
                and self.taken.issuperset(self.graph.users[operand])
            ):
                self.part.replace(source)

    def _untransposed(self, operand: int) -> tuple[int, tuple[int, ...] | None]:
        """What `operand` is a transpose of, and the order, if products alone read it."""
        at, users = self.graph.producer.get(operand), self.graph.users[operand]
        if at is None or operand in self.part.external_operands or not self._joins(at, users[0], [Transpose]):
            return operand, None
        source = self.operations[at]
        assert isinstance(source.op, Transpose)
        # Vectors are read along one of the last two axes.
        if len(source.op.order) - 1 in source.op.order[-2:] and all(map(self._is_batched_product, users)):
            return source.inputs[0], source.op.order
        return operand, None
