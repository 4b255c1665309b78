"""Tells inputs from labels, and training data from test data, by the names that people give them.

The keys of an .npz and the files of a folder are read alike: `x_train`, `Y_test.npy`, `labels`, `x1` and
`t10k-images-idx3-ubyte.gz` each say what they hold, and may say which split of the data it is.
"""

from __future__ import annotations

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple, TypeAlias

from onert_train.ir.errors import DataError

Role: TypeAlias = Literal["x", "y"]
SplitName: TypeAlias = Literal["train", "validation", "test", ""]

_ROLES: dict[str, Role] = {
    **dict.fromkeys(("x", "image", "images", "imgs", "input", "inputs", "features"), "x"),
    **dict.fromkeys(("y", "label", "labels", "target", "targets", "output", "outputs"), "y"),
}
SPLITS: dict[str, SplitName] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing", "t10k"), "test"),
}
_FORMAT_WORDS = re.compile(r"npy|gz|ubyte|idx\d*")
# Terminal colours, soft hyphens, zero-width spaces and direction marks.
_UNSEEN = re.compile(r"\x1b\[[\d;]*m|[\u00ad\u200b\u200e\u200f\u2060\ufeff]")


class Meaning(NamedTuple):
    role: Role
    position: int  # Among the model's inputs or outputs.
    split: SplitName
    family: str = ""  # The name's other words, which keep `digits-labels` away from `letters-images`.


class Catalogue:
    """What each of a set of names holds, for a model with the given input and output tensors."""

    def __init__(self, names: Iterable[str], inputs: Sequence[str], outputs: Sequence[str]) -> None:
        self.names = sorted(names)
        self._counts: dict[Role, int] = {"x": len(inputs), "y": len(outputs)}
        explicit = _by_order(self.names, len(inputs), len(outputs)) or _by_tensor(self.names, inputs, outputs)
        self.meanings = {
            name: meaning for name in self.names if (meaning := explicit.get(name) or _by_words(name))
        }

    def first_input(self, splits: Sequence[SplitName]) -> Meaning | None:
        """Returns the model's first input, in the first of `splits` that has one."""
        for split in splits:
            found = {
                name: meaning for name, meaning in self.meanings.items() if meaning[:3] == ("x", 0, split)
            }
            plain = [name for name, meaning in found.items() if not meaning.family]
            if found:
                return found[_only(plain or list(found))]
        return None

    def find(self, role: Role, split: SplitName, family: str) -> list[str] | None:
        """Returns a name for each of the model's inputs or outputs, or None if one is missing."""
        candidates = [
            [name for name, meaning in self.meanings.items() if meaning == (role, position, split, family)]
            for position in range(self._counts[role])
        ]
        if not all(candidates):
            return None
        surplus = Meaning(role, self._counts[role], split, family)
        for name, meaning in self.meanings.items():
            if meaning == surplus:
                side = "input" if role == "x" else "output"
                raise DataError(
                    f"the data holds {name!r}, but the model has only {self._counts[role]} {side}(s), "
                    "numbered from 0. Remove or rename that array."
                )
        return [_only(names) for names in candidates]


def _only(names: list[str]) -> str:
    # Downloaders often leave a file beside its gzipped original; the plain one needs no unpacking.
    distinct = [name for name in names if not (name.endswith(".gz") and name[:-3] in names)]
    if len(distinct) > 1:
        raise DataError(
            f"cannot tell which to use of {', '.join(map(repr, distinct))}. Keep one, or rename the others."
        )
    return distinct[0]


def _by_order(names: list[str], inputs: int, outputs: int) -> dict[str, Meaning]:
    """Reads arr_0 and arr_1, as `numpy.savez(path, x, y)` names its arrays."""
    meanings = [Meaning("x", at, "") for at in range(inputs)] + [
        Meaning("y", at, "") for at in range(outputs)
    ]
    numbered = {f"arr_{at}": meaning for at, meaning in enumerate(meanings)}
    stems = {name.removesuffix(".npy"): name for name in names}
    return {stems[stem]: numbered[stem] for stem in stems} if stems.keys() == numbered.keys() else {}


def _by_tensor(names: list[str], inputs: Sequence[str], outputs: Sequence[str]) -> dict[str, Meaning]:
    """Returns the model's own tensor names, which count only if every input is named so."""
    spellings: dict[str, Meaning] = {}
    sides: dict[Role, Sequence[str]] = {"y": outputs, "x": inputs}
    for role, tensors in sides.items():
        for position, tensor in enumerate(tensors):
            # The converter turns Keras's "pixels" into "serving_default_pixels:0".
            for stem in (tensor, tensor.removeprefix("serving_default_").removesuffix(":0")):
                spellings[stem] = Meaning(role, position, "")
                for word, split in SPLITS.items():
                    spellings[f"{stem}_{word}"] = spellings[f"{word}_{stem}"] = Meaning(role, position, split)
    found = {name: spellings[stem] for name in names if (stem := name.removesuffix(".npy")) in spellings}
    named_inputs = {meaning.position for meaning in found.values() if meaning.role == "x"}
    return found if len(named_inputs) == len(inputs) else {}


def words_in(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())


def _by_words(name: str) -> Meaning | None:
    roles: list[tuple[Role, int]] = []
    splits: list[SplitName] = []
    others: list[str] = []
    words = words_in(name)
    for word in words:
        stem = word.rstrip("0123456789")
        if stem in _ROLES:
            roles.append((_ROLES[stem], int(word[len(stem) :][:9] or 0)))
        elif word in SPLITS:
            splits.append(SPLITS[word])
        elif word != "data" and not _FORMAT_WORDS.fullmatch(word):
            others.append(word)
    # "data" means inputs in `train_data`, and nothing in `y_data`.
    if not roles and "data" in words:
        roles.append(("x", 0))
    if len(roles) != 1 or len(splits) > 1:
        return None
    return Meaning(*roles[0], splits[0] if splits else "", "-".join(others))


def folded(name: str) -> str:
    """Gives one key to the spellings of a class that differ in case, spacing, Unicode form or a final period."""
    plain = " ".join(unicodedata.normalize("NFKC", _UNSEEN.sub("", name)).split())
    # In an alphabet, a and A are two classes.
    return plain if len(plain) == 1 else plain.casefold().rstrip(".") or plain or name


class ClassIndex:
    """Finds a label among a model's classes: as it is spelt, or else folded."""

    def __init__(self, classes: Sequence[str]) -> None:
        self._exact, self._folded = defaultdict[str, list[int]](list), defaultdict[str, list[int]](list)
        for number, name in enumerate(classes):
            self._exact[name].append(number)
            self._folded[self._key(name)].append(number)

    def __contains__(self, label: str) -> bool:
        return self._key(label) in self._folded

    def find(self, label: str, origin: str) -> int:
        """Returns the class number, or -1. Published models repeat names, which matters only if one is used."""
        found = self._exact.get(label) or self._folded.get(self._key(label)) or [-1]
        if len(found) > 1:
            raise DataError(
                f"{origin} has the class {label!r}, which could be the model's class {found[0]} or {found[1]}. "
                "Label the samples with class numbers, or give each class its own name with `class_names`."
            )
        return found[0]

    @staticmethod
    def _key(name: str) -> str:
        # Label files write hot_dog for a folder's "hot dog", and spreadsheets turn 07 into 7.
        return folded(name.lstrip("0") or "0" if name.isdecimal() else name.replace("_", " "))


def column_key(name: str) -> str:
    """Gives `Accel X` and `accel_x` one key."""
    return "".join(name.casefold().replace("_", " ").split())


def natural_order(name: str) -> tuple[list[str | int], str]:
    """Returns a sort key that ignores case and puts `class2` before `class10`."""
    pieces = re.split(r"([0-9]{1,18})", name.casefold())
    return [int(piece) if at % 2 else piece for at, piece in enumerate(pieces)], name


def require_few_bad(bad: int, total: int, what: str, first: str) -> None:
    """Limits `skip_bad=True`: where more than a tenth is bad, the cause is no stray `what`, such as "rows of a.csv"."""
    if bad > max(1, total // 10) or bad == total > 0:
        raise DataError(
            f"{bad:,} of the {total:,} {what} are bad, and `skip_bad=True` leaves out a tenth at most. "
            f"The first: {first}"
        )


def listed(names: Sequence[str], most: int = 12) -> str:
    return ", ".join(map(repr, names[:most])) + (", ..." if len(names) > most else "")
