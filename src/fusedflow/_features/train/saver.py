"""Saving variables to checkpoints, and restoring them."""

import operator
import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from fusedflow._base.locations import located, numpy_errors
from fusedflow._base.structure import as_container, deeper
from fusedflow._features.session.collections import global_variables
from fusedflow._features.session.session import Session
from fusedflow._features.train import checkpoint
from fusedflow._frontend.tracing import state
from fusedflow._frontend.tracing.recording import GraphMember
from fusedflow._frontend.tracing.trace import current_trace
from fusedflow._frontend.tracing.variable import Stateful, Variable
from fusedflow._ir.resident import on_host
from fusedflow._ir.spec import Array, Spec
from fusedflow.errors import DTypeError, InvalidArgumentError, NotFoundError, ShapeError, TraceError


def _by_path(nest: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[str, Variable | Stateful]]:
    if container := as_container(nest):
        deeper(len(path))
        for label, child in zip(container.labels or range(len(container.children)), container.children, strict=True):
            yield from _by_path(child, (*path, label))
    elif isinstance(nest, Variable | Stateful):
        yield "/".join(map(str, path or [0])), nest
    else:
        place = f" at {'/'.join(map(str, path))!r}" if path else ""
        raise DTypeError(
            located(
                f"var_list may hold only Variables, optimizers and generators, but has a {type(nest).__name__}{place}"
            )
        )


def _keyed(pairs: Iterable[tuple[str, Variable]]) -> dict[str, Variable]:
    variables: dict[str, Variable] = {}
    for key, variable in pairs:
        if variables.setdefault(key, variable) is not variable or key == "__metadata__":
            raise InvalidArgumentError(located(f"the key {key!r} is taken, so a variable cannot be saved under it"))
    return variables


class Saver:
    """Saves and restores variables.

    Args:
        var_list: by default, the graph's global variables as of now. A list of a graph's variables is keyed by
            their names; any other nest of variables, optimizers and generators by the path to each.
        max_to_keep: how many of its own checkpoints this Saver keeps. None or 0 keeps all.
    """

    def __init__(self, var_list: Any = None, max_to_keep: int | None = 5) -> None:
        nest = global_variables() if var_list is None else var_list
        pairs = list(_by_path(nest))
        if not pairs:
            raise InvalidArgumentError(
                located("there are no variables to save. Outside a graph, pass them as var_list")
            )
        self._owners = {key: item for key, item in pairs if isinstance(item, Stateful)}
        own = [(key, item) for key, item in pairs if isinstance(item, Variable)]
        if not isinstance(nest, dict) and all(key.isdecimal() for key, _ in own) and any(v._graph for _, v in own):
            own = [(variable._name, variable) for _, variable in own]
        self._own = _keyed(own)
        with numpy_errors():
            self._max_to_keep = operator.index(max_to_keep or 0)
        if self._max_to_keep < 0:
            raise InvalidArgumentError(located(f"max_to_keep cannot be {max_to_keep}"))
        self._saved: list[Path] = []
        self._saving = threading.Lock()

    def save(self, sess: Session | None, path: str | os.PathLike[str], global_step: Any = None) -> str:
        """Writes `path`, or `path-STEP`, plus ".safetensors". Returns the path to give to `restore`.

        `sess` is None for variables that are in no graph.
        """
        variables = self._variables()
        slots, prefix = _slots(variables, sess), _as_path(path)
        if global_step is not None:
            is_fetch = isinstance(global_step, GraphMember | str) and sess is not None
            with numpy_errors():
                prefix += f"-{operator.index(sess.run(global_step) if sess and is_fetch else global_step)}"
        with self._saving:
            checkpoint.write(prefix, dict(zip(variables, map(on_host, state.read_all(slots)), strict=True)))
            file = Path(prefix + checkpoint.SUFFIX).resolve()
            self._saved = [*(other for other in self._saved if other != file), file]
            while self._max_to_keep and len(self._saved) > self._max_to_keep:
                self._saved.pop(0).unlink(missing_ok=True)
        return prefix

    def restore(self, sess: Session | None, path: str | os.PathLike[str]) -> None:
        """Gives every variable its saved value or, if that raises, changes none. They need not be initialised."""
        variables, prefix = self._variables(), _as_path(path)
        slots = _slots(variables, sess)
        arrays = checkpoint.read(prefix, self._own, folders=self._owners)
        for folder, owner in self._owners.items():
            omitted = owner._omitted(_under(folder, arrays), self._own)
            arrays |= {f"{folder}/{key}": array for key, array in omitted.items()}
        for key, variable in variables.items():
            if key not in arrays:
                raise NotFoundError(located(f"the checkpoint {prefix!r} lacks {key}"))
            if (spec := Spec(arrays[key].shape, arrays[key].dtype)) != variable._spec:
                error = ShapeError if spec.shape != variable.shape else InvalidArgumentError
                raise error(located(f"{key!r} is {spec} in the checkpoint, but the variable is {variable._spec}"))
        with state.taking_turns(slots):
            state.commit(slots, [arrays[key] for key in variables])
        for folder, owner in self._owners.items():
            owner._adopt(_under(folder, arrays), self._own)

    def _variables(self) -> dict[str, Variable]:
        """An optimizer makes most of its variables at its first step."""
        states = {path: owner._state(self._own) for path, owner in self._owners.items()}
        owned = ((f"{path}/{key}", variable) for path, own in states.items() for key, variable in own.items())
        return _keyed([*self._own.items(), *owned])


def _under(path: str, arrays: Mapping[str, Array]) -> dict[str, Array]:
    return {key.removeprefix(f"{path}/"): array for key, array in arrays.items() if key.startswith(f"{path}/")}


def _slots(variables: Mapping[str, Variable], sess: Session | None) -> list[state.Slot]:
    if current_trace() is not None:
        raise TraceError(located("a Saver cannot be used inside ff.function. Save and restore between calls"))
    if isinstance(sess, Session):
        return [sess._slot(variable) for variable in variables.values()]
    if sess is not None or any(variable._graph for variable in variables.values()):
        raise DTypeError(located("the first argument must be a Session, or None for variables that are in no graph"))
    return [variable._slot for variable in variables.values()]


def _as_path(path: Any) -> str:
    if not isinstance(path, str | os.PathLike):
        hint = ". ff.latest_checkpoint gives None when there is no checkpoint" if path is None else ""
        raise InvalidArgumentError(located(f"a checkpoint's path cannot be {path!r}{hint}"))
    return str(os.fspath(path))
