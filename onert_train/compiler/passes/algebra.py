"""A canonical form for formulas on one row, in which the many spellings of a formula become the same terms.

A formula is a sum of terms, each a coefficient times powers of atoms. An atom is a symbol, or a function of a formula.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from math import isclose, pow, prod
from typing import TypeAlias
from weakref import proxy

Powers: TypeAlias = tuple[tuple[int, float], ...]  # Atoms by number, in order, each with its exponent.

# Files hold their constants in float32, so two coefficients are one number if they differ by a few roundings.
_ROUNDING = 1e-6
_MOST_TERMS = 16


class Algebra:
    """Numbers the atoms of the formulas that are to be compared."""

    def __init__(self) -> None:
        self.atoms: list[tuple[str, Formula | None]] = []

    def number(self, value: float) -> Formula:
        return Formula(self, [((), value)] if value else [])

    def atom(self, function: str, argument: Formula | None = None, exponent: float = 1) -> Formula:
        """Makes a symbol if there is no argument."""
        if (function, argument) not in self.atoms:
            # Without a reference back, which would make a cycle.
            self.atoms.append((function, argument and Formula(proxy(self), argument.terms.items())))
        return Formula(self, [(((self.atoms.index((function, argument)), exponent),), 1)])

    def varies(self, atom: int) -> bool:
        """Tells whether an atom differs along the row."""
        function, argument = self.atoms[atom]
        if argument is None or function in ("mean", "max"):
            return argument is None
        return any(self.varies(each) for powers in argument.terms for each, _ in powers)


class Formula:
    """Raises ArithmeticError where terms or factors cancel: in floating point, `x + 1e8 - 1e8` is not `x`."""

    def __init__(self, algebra: Algebra, terms: Iterable[tuple[Powers, float]]) -> None:
        self.algebra = algebra
        self.terms: dict[Powers, float] = defaultdict(float)
        for powers, coefficient in terms:
            self.terms[powers] += coefficient
        if len(self.terms) > _MOST_TERMS or not all(self.terms.values()):
            raise ArithmeticError

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Formula)
            and self.terms.keys() == other.terms.keys()
            and all(isclose(x, other.terms[powers], rel_tol=_ROUNDING) for powers, x in self.terms.items())
        )

    def _lift(self, other: Formula | float) -> Formula:
        return other if isinstance(other, Formula) else self.algebra.number(other)

    def __add__(self, other: Formula | float) -> Formula:
        return Formula(self.algebra, [*self.terms.items(), *self._lift(other).terms.items()])

    def __mul__(self, other: Formula | float) -> Formula:
        others = self._lift(other).terms.items()
        return Formula(
            self.algebra, ((_product(p, q), a * b) for p, a in self.terms.items() for q, b in others)
        )

    def __neg__(self) -> Formula:
        return self * -1

    def __sub__(self, other: Formula) -> Formula:
        return self + -other

    def __truediv__(self, other: Formula) -> Formula:
        return self * other**-1

    def __pow__(self, exponent: float) -> Formula:
        if not self.terms or not exponent:
            raise ArithmeticError
        if exponent in (1, 2, 3):
            return prod([self] * int(exponent - 1), start=self)
        powers, leading = max(self.terms.items())
        if len(self.terms) == 1 and exponent % 1 == 0:
            raised = tuple((atom, power * exponent) for atom, power in powers)
            return Formula(self.algebra, [(raised, leading**exponent)])
        return self.algebra.atom("power", self * (1 / abs(leading)), exponent) * pow(abs(leading), exponent)

    def apply(self, function: str) -> Formula:
        if function in ("erf", "tanh") and self.terms and max(self.terms.items())[1] < 0:
            return -self.algebra.atom(function, -self)  # Both are odd.
        return self.algebra.atom(function, self)

    def mean(self) -> Formula:
        """Takes each term's mean along the row, with the factors that are the same along it moved outside."""
        total = self.algebra.number(0)
        for powers, coefficient in self.terms.items():
            inside = tuple(each for each in powers if self.algebra.varies(each[0]))
            term = Formula(
                self.algebra, [(tuple(each for each in powers if each not in inside), coefficient)]
            )
            total += term * Formula(self.algebra, [(inside, 1)]).apply("mean") if inside else term
        return total


def _product(first: Powers, second: Powers) -> Powers:
    exponents = dict(first)
    for atom, exponent in second:
        if exponents.get(atom, 0) * exponent < 0:
            raise ArithmeticError
        exponents[atom] = exponents.get(atom, 0) + exponent
    return tuple(sorted(exponents.items()))
