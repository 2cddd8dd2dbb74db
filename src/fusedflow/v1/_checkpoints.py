"""Savers and readers with TensorFlow's signatures. The files are fusedflow's, not TensorFlow's."""

import os
from types import SimpleNamespace
from typing import Any

import fusedflow as ff
from fusedflow._features.train import checkpoint
from fusedflow.v1._graph import building

__all__ = """NewCheckpointReader Saver checkpoint_exists get_checkpoint_state latest_checkpoint list_variables
load_checkpoint load_variable""".split()  # noqa: PLE0605

latest_checkpoint = ff.latest_checkpoint


class Saver(ff.Saver):
    """An `ff.Saver`. The options that only choose among TensorFlow's formats have no effect."""

    def __init__(
        self,
        var_list: Any = None,
        *,
        sharded: bool = False,
        max_to_keep: int | None = 5,
        name: Any = None,
        write_version: Any = None,
        save_relative_paths: bool = False,
    ) -> None:
        with building(var_list):
            super().__init__(var_list, max_to_keep)

    @property
    def last_checkpoints(self) -> list[str]:
        return [str(path).removesuffix(checkpoint.SUFFIX) for path in self._saved]

    def save(self, sess: Any, save_path: Any, global_step: Any = None, *, write_meta_graph: bool = True) -> str:
        return super().save(sess, save_path, global_step)

    def restore(self, sess: Any, save_path: Any) -> None:
        super().restore(sess, save_path)


def get_checkpoint_state(checkpoint_dir: str | os.PathLike[str]) -> Any:
    """Returns an object whose `model_checkpoint_path` is the latest checkpoint, or None if there is none."""
    return (path := latest_checkpoint(checkpoint_dir)) and SimpleNamespace(model_checkpoint_path=path)


def checkpoint_exists(checkpoint_prefix: str) -> bool:
    return os.path.isfile(f"{checkpoint_prefix}{checkpoint.SUFFIX}")


class NewCheckpointReader:
    """The arrays of a checkpoint, or of the latest one in a folder."""

    def __init__(self, ckpt_dir_or_file: str | os.PathLike[str]) -> None:
        self._arrays = checkpoint.load_arrays(_prefix(ckpt_dir_or_file), None)

    def has_tensor(self, name: str) -> bool:
        return name in self._arrays

    def get_tensor(self, name: str) -> Any:
        return self._arrays[name][()].copy()

    def get_variable_to_shape_map(self) -> dict[str, list[int]]:
        return {name: list(array.shape) for name, array in self._arrays.items()}

    def get_variable_to_dtype_map(self) -> dict[str, Any]:
        return {name: array.dtype for name, array in self._arrays.items()}


load_checkpoint = NewCheckpointReader


def _prefix(path: str | os.PathLike[str]) -> str:
    return latest_checkpoint(path) or os.fspath(path)


def list_variables(ckpt_dir_or_file: str | os.PathLike[str]) -> list[tuple[str, list[int]]]:
    return sorted(NewCheckpointReader(ckpt_dir_or_file).get_variable_to_shape_map().items())


def load_variable(ckpt_dir_or_file: str | os.PathLike[str], name: str) -> Any:
    key = name.removesuffix(":0")
    return checkpoint.load_arrays(_prefix(ckpt_dir_or_file), [key])[key][()]
