import collections
import json
import os
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from helpers import DTYPES, assert_same, normal

import fusedflow as ff
from fusedflow._features.train.atomic_files import replacing
from fusedflow.errors import DataLossError, FailedPreconditionError, NotFoundError


def safetensors():
    """The format's own library checks our files."""
    return pytest.importorskip("safetensors.numpy", reason="it has no build for free-threaded Python")


def test_a_graphs_variables_round_trip(tmp_path):
    with ff.Session() as session:
        w, step = ff.Variable([1.0, 2.0], name="layer/w"), ff.Variable(7, trainable=False, name="step")
        ff.Variable(0, collections=[ff.GraphKeys.LOCAL_VARIABLES])
        saver, later = ff.Saver(), ff.Variable(0)
        with pytest.raises(FailedPreconditionError):
            saver.save(session, tmp_path / "m")
        ff.global_variables_initializer().run()
        assert saver.save(session, tmp_path / "m") == str(tmp_path / "m")
        paths = [saver.save(session, tmp_path / "m", global_step=given) for given in (7, step, step + 0, "step:0")]
        assert paths == [str(tmp_path / "m-7")] * 4
        assert sorted(path.name for path in tmp_path.iterdir()) == [
            "checkpoint.json",
            "m-7.safetensors",
            "m.safetensors",
        ]
        assert set(safetensors().load_file(tmp_path / "m.safetensors")) == {"layer/w", "step"}
        fresh = ff.Session()
        assert saver.restore(fresh, ff.latest_checkpoint(tmp_path)) is None
        ff.Saver({"step": later}).restore(fresh, tmp_path / "m.safetensors")
        assert_same(fresh.run([w, step, later]), [np.array([1.0, 2.0]), np.int64(7), np.int64(7)])
        assert ff.get_collection(ff.GraphKeys.SAVERS) == []


def every_dtype():
    dtypes = DTYPES
    arrays = {
        dtype.name: (np.arange(6).reshape(2, 3) * (1 + 2j if dtype.kind == "c" else 1)).astype(dtype).T
        for dtype in dtypes
    }
    return arrays | {"odd": [np.array(-0.0), np.array(1j), np.empty((0, 2)), np.array([np.nan, np.inf])]}


def as_variables(nest, blank):
    if isinstance(nest, np.ndarray):
        return ff.Variable(np.ones_like(nest) if blank else nest)
    return (
        [as_variables(a, blank) for a in nest]
        if isinstance(nest, list)
        else {k: as_variables(a, blank) for k, a in nest.items()}
    )


def test_every_dtype_round_trips_and_format_1_still_opens(tmp_path):
    saved = ff.Saver(as_variables(every_dtype(), blank=False)).save(None, tmp_path / "all")
    for path in (saved, ff.latest_checkpoint(Path(__file__).parent / "checkpoints" / "format-1")):
        variables, expected = as_variables(every_dtype(), blank=True), every_dtype()
        ff.Saver(variables).restore(None, path)
        assert_same([v.numpy() for v in variables.pop("odd")], expected.pop("odd"))
        assert_same([v.numpy() for v in variables.values()], list(expected.values()))


def test_eager_variables_are_keyed_by_path_and_a_restored_run_continues_exactly(tmp_path):
    layer = collections.namedtuple("Layer", "weight bias")
    state = {"layers": [layer(ff.Variable(normal(4)), ff.Variable(0.0))], "step": ff.Variable(0)}
    (weight, bias), saver = state["layers"][0], ff.Saver(state)
    train = ff.function(
        lambda: (weight.assign(np.sin(weight) + bias), bias.assign_add(weight.mean()), state["step"].assign_add(1))
    )
    train()
    path = saver.save(None, tmp_path / "run", state["step"])
    assert set(safetensors().load_file(tmp_path / "run-1.safetensors")) == {
        "layers/0/weight",
        "layers/0/bias",
        "step",
    }
    unbroken = [train() for _ in range(3)]
    saver.restore(None, path)
    assert_same([train() for _ in range(3)], unbroken)


def test_max_to_keep_goes_by_this_savers_order(tmp_path):
    variables = [ff.Variable(1)]
    assert ff.latest_checkpoint(tmp_path) is ff.latest_checkpoint(tmp_path / "absent") is None
    for keeps_all in (None, 0):
        saver = ff.Saver(variables, max_to_keep=keeps_all)
        for step in range(7):
            saver.save(None, tmp_path / "other", step)
    saver = ff.Saver(variables, max_to_keep=2)
    for step in (1, 9, 3, 3):
        saver.save(None, tmp_path / "m", step)
    assert sorted(path.stem for path in tmp_path.glob("m*")) == ["m-3", "m-9"]
    assert (len(list(tmp_path.glob("other*"))), ff.latest_checkpoint(tmp_path)) == (7, str(tmp_path / "m-3"))


def test_a_bad_checkpoint_restores_nothing(tmp_path):
    a, b = ff.Variable([0.0, 0.0]), ff.Variable([0.0, 0.0])
    saver, file = ff.Saver({"a": a, "b": b}), tmp_path / "m.safetensors"

    def save(**arrays):
        ff.Saver({key: ff.Variable(array) for key, array in ({"a": np.ones(2)} | arrays).items()}).save(
            None, tmp_path / "m"
        )
        return file.read_bytes()

    good = save(b=np.ones(2))
    for content, error, message in (
        (save(b=np.ones(3)), ValueError, r"'b' is float64\[3\] in the checkpoint, but the variable is float64\[2\]"),
        (save(b=np.ones(2, "f4")), ValueError, r"'b' is float32\[2\]"),
        (save(c=np.ones(2)), NotFoundError, "lacks b. It holds: a, c"),
        (good[:-1], DataLossError, "damaged or cut short"),
        (good[:20], DataLossError, "damaged or cut short"),
        (b"", DataLossError, "damaged or cut short"),
        (good[:-1] + b"\1", DataLossError, "fails its checksum"),
        (good.replace(b'"format_version":"1"', b'"format_version":"2"'), ValueError, "format version 2. Upgrade"),
        (
            b'8\0\0\0\0\0\0\0{"a":{"dtype":"F64","shape":[2],"data_offsets":[0,16]}} ' + bytes(16),
            ValueError,
            "not written by fusedflow",
        ),
    ):
        file.write_bytes(content)
        with pytest.raises(error, match=message):
            saver.restore(None, tmp_path / "m")
    for path, message in (
        (None, "cannot be None"),
        (tmp_path / "absent", "no checkpoint"),
        (tmp_path, "latest_checkpoint"),
    ):
        with pytest.raises(ValueError, match=message):
            saver.restore(None, path)
    assert a.tolist() == b.tolist() == [0, 0]
    (tmp_path / "checkpoint.json").write_text(json.dumps([]))
    with pytest.raises(DataLossError):
        ff.latest_checkpoint(tmp_path)


def test_bad_savers(tmp_path):
    v = ff.Variable(1)
    for make, error, message in (
        (ff.Saver, ValueError, "no variables"),
        (lambda: ff.Saver([]), ValueError, "no variables"),
        (lambda: ff.Saver({"a": [v, np.ones(1)]}), TypeError, "ndarray at 'a/1'"),
        (lambda: ff.Saver({"a": [v], "a/0": ff.Variable(2)}), ValueError, "'a/0' is taken"),
        (lambda: ff.Saver(v).save(None, tmp_path / "absent" / "m"), ValueError, "does not exist"),
        (lambda: ff.Saver(v).save(tmp_path / "m", 1), TypeError, "must be a Session"),
    ):
        with pytest.raises(error, match=message):
            make()


KILLED = """
import os, sys, numpy as np, fusedflow as ff
folder, fatal_call, step = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
v = ff.Variable(np.full(1000, 1))
saver = ff.Saver([v], max_to_keep=1)
saver.save(None, folder + "/m", 1)
v.assign_add(1)
calls = 0

def hook(event, args):
    global calls
    if event in ("open", "os.rename", "os.remove") and str(args[0]).startswith(folder):
        calls += 1
        if calls == fatal_call:
            os._exit(9)

sys.addaudithook(hook)
saver.save(None, folder + "/m", step)
"""


@pytest.mark.parametrize("step", [1, 2], ids=["overwriting", "next step"])
def test_a_kill_at_any_point_of_a_save_leaves_a_whole_checkpoint(tmp_path, step):
    seen = []
    for fatal_call in range(1, 30):
        (folder := tmp_path / str(fatal_call)).mkdir()
        status = subprocess.run(
            [sys.executable, "-c", KILLED, folder, str(fatal_call), str(step)], check=False
        ).returncode
        v = ff.Variable(np.full(1000, 0))
        ff.Saver([v]).restore(None, ff.latest_checkpoint(folder))
        (value,) = set(v.tolist())
        seen.append(value)
        if status != 9:
            break
    assert (status, seen[0], seen[-1], seen) == (0, 1, 2, sorted(seen))
    for folder in tmp_path.iterdir():
        for partial in folder.glob(".*"):
            os.utime(partial, (0, 0))
        saver = ff.Saver([v], max_to_keep=1)
        saver.save(None, folder / "m", 3)
        assert sorted(path.name for path in folder.iterdir()) == ["checkpoint.json", "m-3.safetensors"]


def test_a_later_run_removes_only_what_was_saved_under_a_limit(tmp_path):
    variables = [ff.Variable(1)]
    ff.Saver(variables, max_to_keep=None).save(None, tmp_path / "m", 1)
    ff.Saver(variables).save(None, tmp_path / "m-best")
    for step in (9, 3, 4, 5):
        ff.Saver(variables, max_to_keep=2).save(None, tmp_path / "m", step)
        shutil.copy(tmp_path / f"m-{step}.safetensors", tmp_path / "m-100.safetensors")
    assert sorted(path.stem for path in tmp_path.glob("m*")) == ["m-1", "m-100", "m-4", "m-5", "m-best"]


def test_a_save_leaves_another_writers_partial_file(tmp_path):
    with replacing(tmp_path / "other") as file:
        file.write(bytes(1 << 20))
        ff.Saver([ff.Variable(1)]).save(None, tmp_path / "m")
    assert (tmp_path / "other").stat().st_size == 1 << 20


def test_saving_copies_nothing_and_restoring_makes_one_copy(tmp_path):
    saver, peaks = ff.Saver([ff.Variable(np.ones(1 << 20)), ff.Variable(np.ones(1 << 19, complex))]), []
    for action in (saver.save, saver.restore):
        tracemalloc.start()
        action(None, tmp_path / "m")
        peaks.append(tracemalloc.get_traced_memory()[1] / (16 << 20))
        tracemalloc.stop()
    assert peaks == pytest.approx([0, 1], abs=0.05)
