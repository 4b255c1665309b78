"""Saves and loads a trainer's state, in each format, and finds the checkpoint that a run resumes from."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from warnings import warn

from onert_train.compiler.training.weights import find_weights
from onert_train.files.atomic import locked, replacing, staged_file
from onert_train.files.pages import evict_pages
from onert_train.files.snapshots import originals
from onert_train.formats.state.c_state import SavedState, StateLayout, is_c_state, read_c_state
from onert_train.formats.state.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from onert_train.ir.errors import Error, FileError, OptionError
from onert_train.model.model import Model, as_path, destination
from onert_train.optimizers import Optimizer
from onert_train.training.checkpoints.autosave import Schedule, previous
from onert_train.training.checkpoints.provenance import RunData, require_same_classes
from onert_train.training.state import Misfit, TrainState


def _present(path: Path) -> list[Path]:
    """Lists the checkpoint and its predecessor, where they exist. An empty file is only a reserved name."""
    return [each for each in (path, previous(path)) if os.path.isfile(each) and each.stat().st_size]  # noqa: PTH113


class Checkpoints:
    """Reads and writes the checkpoints of one state."""

    def __init__(self, model: Model, state: TrainState, optimizer: Optimizer, seed: int) -> None:
        self.model, self._state, self._optimizer, self._seed = model, state, optimizer, seed
        self.own: set[str] = set()  # The files that were written or loaded.
        self._held: set[str] = set()

    def save(self, path: object, format: str = "safetensors", keeps: Path | None = None) -> None:
        target = destination(path, self.model)
        with self.holding(target):
            self._write(target, format, keeps)

    @contextmanager
    def holding(self, path: Path) -> Iterator[None]:
        """Keeps other trainers from writing the file during the block."""
        with ExitStack() as stack:
            if (real := os.path.realpath(path)) not in self._held:
                stack.enter_context(locked(path))
                self._held.add(real)
                stack.callback(self._held.remove, real)
            yield

    def _write(self, target: Path, format: str, keeps: Path | None) -> None:
        self.own.add(os.path.realpath(target))
        if format == "onert":
            from onert_train.training.checkpoints.onert_files import save_onert_checkpoint

            save_onert_checkpoint(self.model, self._state, self._optimizer, target)
        elif format == "safetensors":
            keeps = keeps and destination(keeps, self.model)
            saved = self._state.checkpoint(self._identity)
            provenance = replace(saved.provenance, classes=self.model.classes or saved.provenance.classes)
            write_checkpoint(replace(saved, provenance=provenance), target, keeps)
            evict_pages(self._state.best_weights.values())
        elif format == "c":
            self._state.require_finite("nothing was saved")
            if self._state.pending:
                raise OptionError(
                    "a C library's state cannot hold gradients that wait for an update. Save after one"
                )
            with replacing(target) as file:
                file.write(self.c_layout().encode(self._state.steps, self._state.updates))
        else:
            raise OptionError(f"a checkpoint's format is 'safetensors', 'onert' or 'c', not {format!r}")

    def load(self, path: Path, weights_only: bool = False, run: RunData | None = None) -> None:
        """Loads a checkpoint of any format. With `run`, it checks that the run can be resumed on that data."""
        from onert_train.training.checkpoints.onert_files import is_onert_checkpoint, load_onert_checkpoint

        try:
            if is_onert_checkpoint(path):
                load_onert_checkpoint(self.model, self._state, self._optimizer, path, weights_only)
                return
            if is_c_state(path):
                self._load_c_state(read_c_state(path), weights_only)
                return
            checkpoint = read_checkpoint(path)
            self._require_own_model(checkpoint, path, weights_only)
            require_same_classes(checkpoint.provenance.classes, self.model.classes, path, weights_only)
            if run and checkpoint.progress and checkpoint.progress.seed != self._seed:
                raise OptionError(
                    f"{path} is from a run with the seed {checkpoint.progress.seed}, which decides the order of the "
                    "samples and any that are held out. Give that seed"
                )
            if run:
                run.require_continues(checkpoint, path)
            self._state.restore(checkpoint, weights_only)
            self.own.add(os.path.realpath(path))
        except Misfit as misfit:
            raise FileError(
                f"{path} does not fit this trainer: {misfit}. Make the trainer with the model, optimizer and "
                "`trainable` of the run that saved it; with weights_only=True the optimizer may differ"
            ) from None

    def schedule(self, path: object, every: int | str) -> Schedule:
        target = destination(path, self.model)
        with staged_file(target) as placeholder:  # A place that cannot be written must not cost any steps.
            placeholder.touch()
        _ = self._identity  # While the model's file is sure to be readable.
        return Schedule(lambda keeps: self.save(target, keeps=keeps), self._state, target, every)

    def start(self, resume: object, schedule: Schedule | None, run: RunData, is_shown: bool) -> bool:
        """Returns whether a run was resumed. True for `resume` means the schedule's file, if there is one yet."""
        if resume is True and schedule is None:
            raise OptionError("resume=True goes on from `checkpoint`, and none is named. Name one in either")
        path = as_path(resume) if resume and resume is not True else None
        if schedule is not None and (found := _present(schedule.path)):
            real = os.path.realpath(schedule.path)
            path = schedule.path if resume is True else path
            if real not in self.own and (path is None or os.path.realpath(path) != real):
                raise OptionError(
                    f"another run's checkpoint is there already. Resume it, choose another name, or remove "
                    f"{' and '.join(map(str, found))}"
                )
        if path is None:
            return False
        loaded = self._load_or_fall_back(path, run)
        if schedule is not None and os.path.realpath(schedule.path) == os.path.realpath(path):
            self.own.add(os.path.realpath(path))
            if loaded == path:
                schedule.note_saved()
            else:
                schedule.set_aside()
        if is_shown:
            state = self._state
            print(
                f"resuming from {loaded}, after {state.epochs:,} epoch(s) and {state.steps:,} step(s)",
                flush=True,
            )
        return True

    def _load_or_fall_back(self, path: Path, run: RunData) -> Path:
        try:
            self.load(path, run=run)
        except FileError as failure:
            try:
                self.load(previous(path), run=run)
            except Error:
                raise failure from None
            warn(f"{str(failure).rstrip('.')}. Going on from {previous(path)}", stacklevel=5)
            return previous(path)
        return path

    def c_layout(self) -> StateLayout:
        state = self._state
        optimizer = self._optimizer.state_identity(state.weights)
        return StateLayout(
            {**state.constants(), **state.scales}, state.optimizer_state(), self.c_model, optimizer
        )

    @cached_property
    def c_model(self) -> str:
        """Identifies the model as a C library's state does: by the constants that layers apply."""
        joined = {weight.name for weight in find_weights(self.model.graph) if weight.is_joined}
        return " ".join(digest for name, digest in sorted(self._identity.items()) if name not in joined)

    def _load_c_state(self, saved: SavedState, weights_only: bool) -> None:
        layout = self.c_layout()
        if saved.identities[0] != layout.identities[0]:
            raise Misfit("it is the state of another model, or of other trainable weights")
        if not weights_only and saved.identities[1] != layout.identities[1]:
            raise Misfit("it was saved with another optimizer")
        try:
            weights, optimizer = (
                layout.views(saved.content, 0),
                None if weights_only else layout.views(saved.content, 1),
            )
        except ValueError:
            raise Misfit("it is too short") from None
        self._state.adopt(weights, optimizer, 0 if weights_only else saved.updates)
        if not weights_only:
            self._state.steps = saved.steps

    @cached_property
    def _identity(self) -> Mapping[str, str]:
        from onert_train.adapt.identity import weight_digests

        if any(file.has_changed for file in originals(self.model.graph)):
            return {}  # The run can still be saved, without the digests.
        if not self.model.is_adapted:
            return weight_digests(self.model)
        from onert_train.adapt.lora import adapter_scale

        return {**weight_digests(self.model), "alpha / rank": repr(adapter_scale(self.model))}

    def _require_own_model(self, checkpoint: Checkpoint, path: Path, weights_only: bool) -> None:
        ours, theirs = self._identity, checkpoint.model
        # Names on one side alone are left to the check of the tensors, unless the two have nothing in common.
        differing = [name for name in ours if theirs.get(name, ours[name]) != ours[name]]
        if weights_only:
            differing = [name for name in differing if name not in self._state.weights]
        if differing or (ours and theirs and ours.keys().isdisjoint(theirs)):
            cause = f"whose file has other values in {differing[0]!r}" if differing else "with other weights"
            raise FileError(
                f"{path} belongs to another model than {self.model.name}, {cause}. "
                "Load the model that its run started from"
            )
