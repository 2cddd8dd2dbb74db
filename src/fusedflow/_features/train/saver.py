"""`ff.Saver`, which saves variables to checkpoints and restores them."""

import operator
import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from fusedflow._base.locations import located, numpy_errors
from fusedflow._base.structure import as_container, next_depth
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


def _leaves_with_paths(nest: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[str, Variable | Stateful]]:
    if container := as_container(nest):
        next_depth(len(path))
        for label, child in zip(container.labels or range(len(container.children)), container.children, strict=True):
            yield from _leaves_with_paths(child, (*path, label))
    elif isinstance(nest, Variable | Stateful):
        yield "/".join(map(str, path or [0])), nest
    else:
        place = f" at {'/'.join(map(str, path))!r}" if path else ""
        raise DTypeError(
            located(
                f"var_list may hold only Variables, optimizers and generators, but has a {type(nest).__name__}{place}"
            )
        )


def _unique_keys(pairs: Iterable[tuple[str, Variable]]) -> dict[str, Variable]:
    variables: dict[str, Variable] = {}
    for key, variable in pairs:
        if variables.setdefault(key, variable) is not variable or key == "__metadata__":
            raise InvalidArgumentError(located(f"the key {key!r} is taken, so a variable cannot be saved under it"))
    return variables


def _direct_variables(nest: Any, pairs: Iterable[tuple[str, Variable | Stateful]]) -> dict[str, Variable]:
    """Keys the variables among `pairs` by path, or by name if `nest` is a flat list with a graph's variables."""
    direct = [(key, item) for key, item in pairs if isinstance(item, Variable)]
    is_flat_list = not isinstance(nest, dict) and all(key.isdecimal() for key, _ in direct)
    if is_flat_list and any(variable._graph for _, variable in direct):
        direct = [(variable._name, variable) for _, variable in direct]
    return _unique_keys(direct)


class Saver:
    """Saves variables to checkpoint files, and restores them.

    Args:
        var_list: what to save. The default is the global variables that the graph has so far. A list of a graph's
            variables is keyed by their names. Any other nest of variables, optimizers and generators is keyed by the
            path to each.
        max_to_keep: how many checkpoints it keeps: of its own, and of those that an earlier Saver with a limit
            saved under the same path. None or 0 keeps all.

    Example:
        >>> import tempfile
        >>> total = ff.Variable(1.0)
        >>> saver = ff.Saver({"total": total})
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = saver.save(None, f"{folder}/model")
        ...     _ = total.assign(5.0)
        ...     saver.restore(None, path)
        >>> total.tolist()
        1.0
    """

    def __init__(self, var_list: Any = None, max_to_keep: int | None = 5) -> None:
        nest = global_variables() if var_list is None else var_list
        pairs = list(_leaves_with_paths(nest))
        if not pairs:
            raise InvalidArgumentError(
                located("there are no variables to save. Outside a graph, pass them as var_list")
            )
        self._stateful = {key: item for key, item in pairs if isinstance(item, Stateful)}
        self._direct = _direct_variables(nest, pairs)
        with numpy_errors():
            self._max_to_keep = operator.index(max_to_keep or 0)
        if self._max_to_keep < 0:
            raise InvalidArgumentError(located(f"max_to_keep cannot be {max_to_keep}"))
        #: The checkpoints that count towards the limit, with their serial numbers, oldest first.
        self._saved: dict[Path, int] = {}
        self._paths: set[Path] = set()
        self._lock = threading.Lock()

    def save(self, sess: Session | None, path: str | os.PathLike[str], global_step: Any = None) -> str:
        """Writes a checkpoint named `path`, or `path-STEP`, plus ".safetensors". Returns the path for `restore`.

        Pass None as `sess` for variables that are in no graph.
        """
        variables = self._variables()
        slots, prefix = _slots(variables, sess), _as_path(path)
        base = Path(prefix + checkpoint.SUFFIX).absolute().with_suffix("")
        if global_step is not None:
            is_fetch = isinstance(global_step, GraphMember | str) and sess is not None
            with numpy_errors():
                prefix += f"-{operator.index(sess.run(global_step) if sess and is_fetch else global_step)}"
        with self._lock:
            if self._max_to_keep and base not in self._paths:
                self._paths.add(base)
                self._saved = (
                    dict(sorted(checkpoint.rotated_files(base).items(), key=lambda pair: pair[1])) | self._saved
                )
            arrays = dict(zip(variables, map(on_host, state.read_all(slots)), strict=True))
            serial = max(self._saved.values(), default=0) + 1
            checkpoint.save_arrays(prefix, arrays, serial if self._max_to_keep else None)
            self._saved.pop(file := Path(prefix + checkpoint.SUFFIX).resolve(), None)
            self._saved[file] = serial
            while self._max_to_keep and len(self._saved) > self._max_to_keep:
                (oldest := next(iter(self._saved))).unlink(missing_ok=True)
                del self._saved[oldest]
        return prefix

    def restore(self, sess: Session | None, path: str | os.PathLike[str]) -> None:
        """Gives every variable its saved value, or raises and changes none. They need not be initialised first."""
        variables, prefix = self._variables(), _as_path(path)
        slots = _slots(variables, sess)
        arrays = checkpoint.load_arrays(prefix, self._direct, key_prefixes=self._stateful)
        for owner_path, owner in self._stateful.items():
            omitted = owner._omitted(_subtree(owner_path, arrays), self._direct)
            arrays |= {f"{owner_path}/{key}": array for key, array in omitted.items()}
        for key, variable in variables.items():
            if key not in arrays:
                raise NotFoundError(located(f"the checkpoint {prefix!r} lacks {key}"))
            if (spec := Spec(arrays[key].shape, arrays[key].dtype)) != variable._spec:
                error = ShapeError if spec.shape != variable.shape else InvalidArgumentError
                raise error(located(f"{key!r} is {spec} in the checkpoint, but the variable is {variable._spec}"))
        with state.write_locks(slots):
            state.commit(slots, [arrays[key] for key in variables])
        for owner_path, owner in self._stateful.items():
            owner._adopt(_subtree(owner_path, arrays), self._direct)

    def _variables(self) -> dict[str, Variable]:
        """Returns all the variables to save, by key. An optimizer creates most of its own at its first step."""
        states = {path: owner._state(self._direct) for path, owner in self._stateful.items()}
        owned = ((f"{path}/{key}", variable) for path, own in states.items() for key, variable in own.items())
        return _unique_keys([*self._direct.items(), *owned])


def _subtree(path: str, arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Returns the arrays whose keys are under `path`, with that prefix removed."""
    return {key.removeprefix(f"{path}/"): array for key, array in arrays.items() if key.startswith(f"{path}/")}


def _slots(variables: Mapping[str, Variable], sess: Session | None) -> list[state.Slot]:
    if current_trace() is not None:
        raise TraceError(located("a Saver cannot be used inside ff.function. Save and restore between calls"))
    if isinstance(sess, Session):
        return [sess._slot(variable) for variable in variables.values()]
    if sess is not None or any(variable._graph for variable in variables.values()):
        raise DTypeError(located("the first argument must be a Session, or None for variables that are in no graph"))
    return [variable._slot for variable in variables.values()]


def _as_path(path: object) -> str:
    if not isinstance(path, str | os.PathLike):
        hint = ". ff.latest_checkpoint gives None when there is no checkpoint" if path is None else ""
        raise InvalidArgumentError(located(f"a checkpoint's path cannot be {path!r}{hint}"))
    return str(os.fspath(path))
