"""Checks one case: results, gradients, a step, and the export."""

from collections import Counter
from functools import cache
from math import inf

import numpy as np

import onert_train as ot
from onert_train.compiler.passes.low_rank import Kernels
from onert_train.ir.errors import OptionError
from tests.properties.graphs import Refused
from tests.properties.oracle import ROUNDING, Oracle, joined

CLOSE = 2e-5  # A result this close, relative to its size and its tensor's, needs no look at conditioning.
CLOSE_SLOPE = 1e-4
ILL_CONDITIONED = (
    0.02  # Where rounding explains a larger difference than this, the comparison counts as skipped.
)
_DRAWS, _MARGIN = 64, 4  # A difference may be so many times the largest that the random errors make.
_SLOPE_ROUNDING = {"float32": ROUNDING, "float16": 2.0**-11, "bfloat16": 2.0**-8}
_MOST_WEIGHTS = 5
_LORA_SCALE = 2
_LEFT_DOMAIN = "skipped: an export that the step took out of its domain"


class Mismatch(AssertionError):
    pass


def _size(array):
    return float(np.sqrt(np.mean(np.square(array, dtype=np.float64)))) if array.size else 0.0


def _are_finite(arrays):
    return all(np.isfinite(each).all() for each in arrays)


def _overflows(record):
    return not all(np.abs(y).max(initial=0) < 1e18 for _, y in record.values())


def _listed(outputs):
    return outputs if isinstance(outputs, list) else [outputs]


class Check:
    """`counts` says what was compared and what was skipped. A fault raises."""

    def __init__(self, case, folder):
        self.case, self.settings, self.counts = case, case.settings(), Counter()
        self.graph, self.random = case.graph(), case.random(7)
        self.body = self.graph.finished()
        peaks = [x.peak for node in self.body.walk() for x in node.outputs if x.dtype == np.float32]
        if self.settings["saved_activations"] == "float16" and not all(
            x == 0 or 1e-2 < x < 2e4 for x in peaks
        ):
            self.settings["saved_activations"] = "bfloat16"  # float16 saturates, as documented.
        self.path = folder / f"model{self.graph.suffix}"
        self.path.write_bytes(self.graph.serialized(self.body, is_final=True))
        self.feeds = [[x.runs[run] for x in self.body.inputs] for run in range(self.graph.runs)]
        self.x = [np.concatenate(x.runs) for x in self.body.inputs]

    def run(self):
        try:
            stock = self._stock(self.path)
        except Refused:
            self.counts["skipped: the stock runtime refuses the file"] += 1
            return
        self.model = ot.load(self.path)
        self.y = [y + self.random.standard_normal(y.shape, np.float32) * (_size(y) or 1) for y in stock]
        if self.graph.dynamic_outputs:
            self._only_run(stock, "shapes depend on data")
            return
        try:
            trainer, results, gradients = self._trained()
        except OptionError as error:
            if "no gradient" not in str(error) and "no floating-point weights" not in str(error):
                raise
            self._only_run(stock, "no weight can learn")
            return
        self._compare("results", _listed(results), stock, self.path)
        if self.is_adapted and _overflows(self._oracle(self.model).results(self._merged(trainer.weights))[1]):
            self.counts["skipped: adapters that take the file out of its domain"] += 1
            return
        self._check_gradients(trainer.weights, gradients)
        loss = max(map(_size, _listed(trainer.predict(self.x)))) ** 2
        if max(loss, *(np.abs(each).max() for each in gradients.values())) > 1e18:
            self.counts["skipped: a step too large to square, which the trainer refuses"] += 1
            return
        self._check_step(trainer, gradients)
        self._check_export(trainer)

    def _only_run(self, stock, reason):
        self.counts[f"skipped: training, since {reason}"] += 1
        runs = [ot.Session(self.model, threads=self.settings["threads"]).run(feed) for feed in self.feeds]
        self._compare("results", joined(runs), stock, self.path)

    def _stock(self, path):
        return joined(self.graph.run(path.read_bytes(), self.feeds))

    def _has(self, kind):
        return any(node.kind.upper().startswith(kind) for node in self.body.walk())

    def _oracle(self, model):
        return Oracle(model.graph_at([x.shape for x in self.feeds[0]]), self.feeds)

    def _trained(self):
        """Returns a trainer, its first results, and its gradients once any adapters have left zero."""
        model, rank = self.model, self.settings["lora"]
        try:
            model = ot.add_lora(model, rank=rank, alpha=_LORA_SCALE * rank) if rank else model
        except OptionError as error:
            if "no kernel" not in str(error):
                raise
        self.is_adapted, self.rate, self.budget = model.is_adapted, 1.0, self.settings["budget"] and 1
        arguments = {name: self.settings[name] for name in ("saved_activations", "threads", "executor")}
        arguments |= {"loss": "mse", "batch_size": len(self.x[0]), "dropout": False}
        arguments |= {"optimizer": ot.optimizers.SGD(lambda step: self.rate)}
        while True:  # Each plan names the least that it needs, and the budget becomes the largest of those.
            try:
                trainable = "auto" if self.is_adapted else "all"
                trainer = ot.Trainer(model, trainable=trainable, memory_budget=self.budget, **arguments)
                results = trainer.predict(self.x)
                if self.is_adapted and not self._has("QUANTIZE"):  # Setting weights would move its range.
                    factors = trainer.weights.items()
                    trainer.set_weights(
                        {k: x + 0.1 * self.random.standard_normal(x.shape) for k, x in factors}
                    )
                return trainer, results, trainer.gradients(self.x, self.y)
            except ot.BudgetError as error:
                if error.smallest_bytes <= self.budget:
                    raise
                self.budget = int(error.smallest_bytes * self.settings["budget"])
            except OptionError as error:
                if "cannot be kept" not in str(error):
                    raise
                self.counts["skipped: a budget, which control flow refuses"] += 1
                self.budget = None

    def _tally(self, what, error):
        self.counts[
            f"skipped: ill-conditioned {what}" if error > ILL_CONDITIONED else f"compared: {what}"
        ] += 1

    def _compare(self, what, ours, stock, path):
        """Ours and the stock runtime's must agree, or both be within rounding of the file's exact result."""

        @cache
        def oracle():
            model = ot.load(path)
            named = (x for x in model.graph.operands if x.name.startswith("w") and x.data is not None)
            return self._oracle(model), {x.name: x.data for x in named}

        results = cache(lambda draw: oracle()[0].results(oracle()[1], draw))
        for at, (a, b) in enumerate(zip(ours, stock, strict=True)):
            if (a.shape, a.dtype) != (b.shape, b.dtype):
                raise Mismatch(f"{what}: output {at} is {a.dtype}{a.shape}, and not {b.dtype}{b.shape}")
            close = CLOSE * (np.abs(b) + _size(b)) + 1e-30
            if (differs := ~(np.abs(a - b) <= close)).any():
                if what == "exports" and _overflows(results(None)[1]):
                    self.counts[_LEFT_DOMAIN] += 1
                    return
                exact, spread = results(None)[0][at], 0
                errors = {"ours": np.abs(a - exact), "the stock runtime's": np.abs(b - exact)}
                for draw in range(_DRAWS):
                    spread = np.maximum(spread, np.nan_to_num(np.abs(results(draw)[0][at] - exact), nan=inf))
                    wrong = {
                        who: differs & ~(error <= close + _MARGIN * spread) for who, error in errors.items()
                    }
                    if not any(each.any() for each in wrong.values()):
                        break
                else:
                    who = next(who for who, each in wrong.items() if each.any())
                    worst = np.argmax(np.where(wrong[who], np.nan_to_num(errors[who], nan=inf), -1))
                    raise Mismatch(
                        f"{what}: {who} differ in {wrong[who].sum()} of {b.size} elements of output {at}. Ours "
                        f"{a.flat[worst]:.7g}, stock {b.flat[worst]:.7g}, float64 {exact.flat[worst]:.7g} "
                        f"± {spread.flat[worst]:.2g}"
                    )
            self._tally(what, _size(a - b) / (_size(b) or 1))

    def _merged(self, weights):
        """Returns the file's own weights. An adapter becomes part of its kernel, so no pass adds it."""
        merged = {name: x for name, x in weights.items() if "/lora_" not in name}
        for name in (name.removesuffix("/lora_A") for name in weights if name.endswith("/lora_A")):
            kernel = next(x.real for x in self.model.graph.operands if x.name == name and x.data is not None)
            change = _LORA_SCALE * weights[f"{name}/lora_B"] @ weights[f"{name}/lora_A"]
            merged[name] = Kernels(self.model.graph).layout(name).added(kernel.astype(np.float64), change)
        return merged

    def _check_gradients(self, weights, gradients):
        oracle, weights = (
            self._oracle(self.model),
            {name: x.astype(np.float64) for name, x in weights.items()},
        )
        # A master weight starts anywhere in its rounding cell, and the slope is that at the stored value.
        stored = (x for x in self.model.graph.operands if x.quantization and x.data is not None)
        weights |= {x.name: x.real.astype(np.float64) for x in stored if x.name in weights}
        rounding = _SLOPE_ROUNDING[self.settings["saved_activations"]]
        centre = cache(lambda draw: oracle.results(self._merged(weights), draw))

        # Differences in float64 see no slope below this.
        pairs = zip(centre(None)[0], self.y, strict=True)
        resolution = sum(np.mean((np.abs(a) + 1e-9) * np.abs(a - y)) for a, y in pairs) * 1e-9

        def slopes(name, direction, step, draw=None):
            """Returns the loss's slope on either side."""
            (middle, record), found = centre(draw), []
            for signed in np.array([step, -step]) * (_size(weights[name]) or 1):
                moved = self._merged(weights | {name: weights[name] + signed * direction})
                outputs = zip(oracle.results(moved, draw, rounding, record)[0], middle, self.y, strict=True)
                found.append(sum(np.mean((a - b) * (a + b - 2.0 * y)) for a, b, y in outputs) / signed)
            return np.array(found)

        for name in self.random.permutation(list(gradients))[:_MOST_WEIGHTS].tolist():
            direction = self.random.standard_normal(weights[name].shape)
            ours, exact = np.vdot(gradients[name], direction), slopes(name, direction, 1e-7)
            scale = max(np.linalg.norm(gradients[name].astype(np.float64)), abs(exact.mean()))
            error, spread = abs(ours - exact.mean()), resolution / (_size(weights[name]) or 1)
            for draw in range(_DRAWS + 1):
                if error <= CLOSE_SLOPE * scale + 1e-30 + _MARGIN * spread and np.isfinite(ours):
                    break
                if draw == _DRAWS:
                    raise Mismatch(
                        f"gradients: the slope for {name} is {ours:.7g}, and not {exact.mean():.7g} ± {spread:.2g}"
                    )
                # The sides differ at a kink, and another step shows the error of the differences themselves.
                other = slopes(name, direction, 1e-7 if draw else 1e-8, draw)
                spread = max(spread, abs(other.mean() - exact.mean()), np.ptp(exact) / 2 / _MARGIN)
            if abs(exact.mean()) <= spread or not scale:
                self.counts["compared: gradients of zero"] += 1
            else:
                self._tally("gradients", error / scale)

    def _check_step(self, trainer, gradients):
        before = trainer.weights
        self.rate = 0.05 / max(
            *(_size(g) / (_size(before[name]) or 1) for name, g in gradients.items()), 1e-6
        )
        trainer.step(self.x, self.y)
        for name, after in trainer.weights.items():
            change = np.float32(self.rate) * gradients[name]
            if not (
                np.abs(before[name] - change - after) <= 1e-6 * np.abs(before[name]) + 1e-3 * _size(change)
            ).all():
                raise Mismatch(f"step: {name} did not move by its gradient")
        if self.budget and trainer.plan.peak_bytes > self.budget:
            raise Mismatch(
                f"step: the plan takes {trainer.plan.peak_bytes} bytes of a budget of {self.budget}"
            )
        self.counts["compared: steps"] += 1
        self.counts["with a budget"] += bool(self.budget)
        self.counts["with LoRA"] += self.is_adapted
        self.counts["with recomputation"] += any("again" in each for each in trainer.plan.choices)
        self.counts["with 16 bits in the plan"] += any("wait for" in each for each in trainer.plan.choices)
        self.counts["with several lanes"] += trainer.plan.lanes > 1

    def _check_export(self, trainer):
        trainer.export(path := self.path.with_stem("tuned"))
        stock = self._stock(path)
        if self.is_adapted and self._has("DEQUANTIZE"):
            self.counts["skipped: an export that rounds merged adapters"] += 1
        elif not _are_finite(stock):
            self.counts[_LEFT_DOMAIN] += 1
        else:
            self._compare("exports", _listed(trainer.predict(self.x)), stock, path)


def outcome(case, folder):
    """Returns the finished check, and what went wrong if anything did."""
    check = Check(case, folder)
    try:
        check.run()
    except Mismatch as error:
        return check, str(error)
    except Exception as error:
        return check, f"{type(error).__name__}: {error}"
    return check, None
