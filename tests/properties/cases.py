"""What a seed stands for: a file, its data and the settings to train it with."""

from typing import NamedTuple

import numpy as np

from tests.properties import onnx_operators, tflite_operators
from tests.properties.onnx_graph import OnnxGraph
from tests.properties.patterns import PATTERNS, first_layer
from tests.properties.tflite_graph import TfliteGraph

_IN_TURN = (
    3  # So many operators of each file come from the table in order, so that a short range has them all.
)
PLAIN = {"budget": None, "saved_activations": "float32", "lora": 0, "threads": 1, "executor": "linear"}


class Case(NamedTuple):
    seed: int
    without: tuple[str, ...] = ()  # The steps, by number, and the settings that a reproducer leaves out.

    def random(self, *purpose):
        return np.random.default_rng([self.seed, *purpose])

    def settings(self):
        """`budget` is a multiple of the smallest that would do, and `lora` is a rank."""
        choices = {
            "budget": [None] * 6 + [1.0, 1.0, 1.15],
            "saved_activations": ["float32", "float32", "bfloat16", "float16"],
            "lora": [0, 0, 0, 1, 3],
            "threads": [1, 1, 2, 3],
            "executor": ["linear"] * 8 + ["dataflow", "parallel"],
        }
        random = self.random(1)
        drawn = {name: each[random.integers(len(each))] for name, each in choices.items()}
        return drawn | {name: PLAIN[name] for name in self.without if name in PLAIN}

    def steps(self):
        table, random = (onnx_operators if self.seed % 2 else tflite_operators).BUILDERS, self.random(2)
        kinds, first = list(table), self.seed // 2 * _IN_TURN
        chosen = [kinds[at % len(kinds)] for at in range(first, first + _IN_TURN)]
        others = [table[kinds[at]] for at in random.integers(len(kinds), size=random.integers(2))]
        patterns = [PATTERNS[at] for at in random.integers(len(PATTERNS), size=random.integers(1, 3))]
        builders = [*map(table.get, chosen), *others, *patterns]
        return chosen, [builders[at] for at in random.permutation(len(builders))]

    def graph(self):
        chosen, builders = self.steps()
        graph = OnnxGraph(self.random(3), chosen) if self.seed % 2 else TfliteGraph(self.random(3))
        for at, x in enumerate(graph.inputs):
            graph.grow(lambda g, x=x: first_layer(g, x), self.random(4, at))
        for at, builder in enumerate(builders):
            if str(at) not in self.without:
                graph.grow(builder, self.random(5, at))
        graph.random = self.random(6)
        return graph
