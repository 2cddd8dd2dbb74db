"""Real Dask workers, on loopback. Starting them is slow, so most tests share one cluster."""

import contextlib
import copy
import gc
import math
import os
import runpy
import signal
import socket
import ssl
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dask
import distributed
import numpy as np
import psutil
import pytest
from helpers import assert_same, count_halvings, normal, run_python

import fusedflow as ff
from fusedflow._features.cluster import worker
from fusedflow._features.cluster.connection import Connection
from fusedflow._features.cluster.tls import LocalSecurity

PS, FIRST, SECOND = "/job:ps", "/job:worker/task:0", "/job:worker/task:1"
EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples/data_parallel.py"))


def workers_of_this_process():
    return [child for child in psutil.Process().children(recursive=True) if "spawn_main" in " ".join(child.cmdline())]


@pytest.fixture(scope="module")
def started():
    environment = {name: os.environ.get(name) for name in ("OMP_NUM_THREADS", "PYTHONHASHSEED")}
    cluster = ff.Cluster.local({"ps": 1, "worker": 2})
    assert {name: os.environ.get(name) for name in environment} == environment
    yield cluster
    assert len(workers_of_this_process()) == 3
    cluster.close()
    assert not workers_of_this_process()
    with pytest.raises(ff.errors.FailedPreconditionError, match="closed"), cluster:
        pass


@pytest.fixture
def cluster(started):
    with started.as_default():
        yield started


@pytest.fixture
def traffic(monkeypatch):
    """Records the sizes of the arrays that the client sends and receives, and the partitions that it sends."""
    seen, submit, gather = {"arrays": [], "parts": []}, Connection.submit, Connection.gather

    def submitting(self, device, addresses, payload, *args, **fields):
        seen["arrays"] += [array.size for array in payload.values.values()]
        if payload.part:
            seen["parts"].append(device)
        return submit(self, device, addresses, payload, *args, **fields)

    def gathering(*args):
        messages = gather(*args)
        seen["arrays"] += [array.size for message in messages for array in message.values()]
        return messages

    monkeypatch.setattr(Connection, "submit", submitting)
    monkeypatch.setattr(Connection, "gather", gathering)
    return seen


def python_op(function, dtype=float):
    return ff.array_op(function, result=lambda x: ff.TensorSpec((), dtype), name="probe")


def process_of(device):
    with ff.device(device):
        return int(python_op(lambda x: np.int64(os.getpid()), int)(0))


def test_tasks_are_processes_on_loopback_with_tls(cluster):
    names = ["/job:ps/replica:0/task:0", "/job:worker/replica:0/task:0", "/job:worker/replica:0/task:1"]
    assert ff.Session(cluster).list_devices()[-3:] == cluster.list_devices() == [f"{n}/device:CPU:0" for n in names]
    assert len({os.getpid(), *map(process_of, (PS, FIRST, SECOND))}) == 4
    assert all(address.startswith("tls://127.0.0.1:") for address in cluster.client.nthreads())
    sockets = [s for process in (psutil.Process(), *workers_of_this_process()) for s in process.net_connections()]
    assert {end.ip for s in sockets for end in (s.laddr, s.raddr) if end} == {"127.0.0.1"}


def test_nothing_samples_the_frames_of_a_workers_threads(cluster):
    callbacks = cluster.client.run(lambda dask_worker: list(dask_worker.periodic_callbacks))
    assert all("heartbeat" in names and "profile" not in names for names in callbacks.values())


def test_training_matches_one_process_and_variables_stay_on_their_tasks(cluster, traffic):
    graph, initializer, step, loss, weights = EXAMPLE["build"]([PS, FIRST, SECOND])
    session = ff.Session(cluster, graph)
    session.run(initializer)
    losses = [session.run([step, loss])[1]]
    transfers = [transfer.reason for transfer in session.explain(step).steps if transfer.name == "transfer"]
    assert len(transfers) == 4
    assert all("/job:ps" in reason for reason in transfers)
    traffic["arrays"].clear()
    traffic["parts"].clear()
    losses += [session.run([step, loss])[1] for _ in range(EXAMPLE["STEPS"] - 1)]
    assert (set(traffic["arrays"]), traffic["parts"]) == ({1}, [])
    assert_same([losses, session.run(weights)], EXAMPLE["train"](None, [""] * 3), rtol=1e-10)
    assert losses[-1] < losses[0] / 2


def test_a_graph_leaves_a_task_and_comes_back(cluster, traffic):
    @ff.function
    def program(x):
        for device in (FIRST, SECOND, FIRST):
            with ff.device(device):
                x = np.cumsum(x.T * 2, 0)
        x = x[:2]
        with ff.device("/job:localhost"):
            x = x + 1
        with ff.device(PS):
            return x.sum(), x, x

    x = normal(500, 400)
    total, first, second = program(x)
    assert sorted(traffic["arrays"]) == [1, 1000, 1000, x.size]
    assert first is second
    with ff.options(jit=False):
        assert_same((total, first, second), program(x), rtol=1e-12)


def test_control_edges_hold_and_independent_parts_overlap(cluster, tmp_path):
    def meeting(name, other):
        def wait(_):
            (tmp_path / name).touch()
            deadline = time.time() + 20
            while not (tmp_path / other).exists() and time.time() < deadline:
                time.sleep(0.01)
            time.sleep(0.2)
            (tmp_path / f"{name} has met {other}").touch() if (tmp_path / other).exists() else None
            return np.float64(0)

        return python_op(wait)

    with ff.Graph().as_default() as graph:
        x, both = ff.placeholder(float, ()), []
        for device, names in ((FIRST, "ab"), (SECOND, "ba")):
            with ff.device(device):
                both.append(meeting(*names)(x))
        with ff.device(PS), ff.control_dependencies([ff.group(both)]):
            met = python_op(lambda _: np.float64(len(list(tmp_path.glob("* has met *")))))(x)
    assert ff.Session(cluster, graph).run(met, {x: 0}) == 2


def test_eager_ops_tapes_and_plugins(cluster, capsys):
    @ff.elementwise_op(gradient=lambda g, y, x, *, scale: g * scale / (1 + np.exp(-x)))
    def softplus(x, *, scale):
        return scale * math.log1p(math.exp(x))

    halvings = ff.elementwise_op(count_halvings)

    with ff.device(PS):
        w = ff.Variable([0.0, 5.0])
    with ff.device(FIRST), ff.GradientTape() as tape:
        y = softplus(w, scale=2)
        counts = ff.function(lambda y: ff.scan(lambda c, x: (c + halvings(x), c), 0.0, ff.stop_gradient(y))[0])(y)
        ff.print(counts)
    gradient = tape.gradient(y, w)
    assert y.device == gradient.device == counts.device == cluster.list_devices()[1]
    assert_same(gradient.numpy(), 2 / (1 + np.exp([0.0, -5.0])), rtol=1e-14)
    assert capsys.readouterr().out == "5.0\n"
    w.assign_sub(gradient)
    assert (w.device, w[0].item()) == (cluster.list_devices()[0], -1)


def test_errors_name_the_line_and_the_task(cluster):
    with ff.device(PS):
        v = ff.Variable([1, 2])

    @ff.function
    def program(i):
        new = v.assign_add([1, 1])
        with ff.device(SECOND):
            return new[i]

    with pytest.raises(IndexError, match=r"return new\[i\]"):
        program(np.int64(2))
    assert (v.tolist(), program(np.int64(1)), v.tolist()) == ([2, 3], 4, [3, 4])
    with pytest.raises(ff.errors.InvalidArgumentError, match=r"task:7, but .*/job:ps.*task:0.*task:1"):
        ff.function(np.sin, device="/job:worker/task:7")(1.0)
    with ff.device(PS), pytest.raises(StopIteration, match="on the task /job:ps"):
        python_op(lambda x: next(iter(())))(0.0)
    with ff.device(PS), pytest.raises(ff.errors.InvalidArgumentError, match="never see a change to the variable"):
        python_op(lambda x: v.numpy()[0])(0.0)
    lock = threading.Lock()
    with ff.device(PS), pytest.raises(ff.errors.InvalidArgumentError, match="cannot send the ops probe to /job:ps"):
        python_op(lambda x: x + lock.locked())(0.0)


def test_values_keep_to_their_devices(cluster, capsys):
    server, first, _ = cluster.list_devices()
    with ff.device(PS):
        v = ff.Variable([1.0])
    with ff.options(jit=False):
        v.assign_add([1.0])
    assert (v.device, copy.deepcopy(v).device, ff.function(lambda x: x, device=FIRST)(v).device) == (
        server,
        server,
        first,
    )
    with ff.Graph().as_default() as graph:
        step = ff.negative(v.assign([3.0], name="set"), name="follower")
    ff.Session(cluster, graph, log_device_placement=True).run(step)
    assert capsys.readouterr().out.splitlines() == [f"set: (Assign): {server}", f"follower: (Neg): {server}"]

    with ff.Cluster(cluster.client), ff.device(PS):
        other = ff.Variable([5.0])
        with pytest.raises(ff.errors.InvalidArgumentError, match="two clusters"):
            ff.function(lambda: (v.assign(other), other.assign(v)))()
        v.assign(other)
    assert v.tolist() == [5]


def test_a_tensor_on_a_worker_may_meet_arrays_of_any_length(cluster):
    compiled, x = ff.function(lambda x, y: x * y.sum()), ff.constant(np.ones(3)).to_device(FIRST)
    for length in 40, 40, 41, 41:
        assert compiled(x, np.ones(length)).tolist() == [length] * 3


def test_workers_let_go_of_old_values(cluster):
    def held(dask_worker):
        return sum(
            getattr(item, "size", 0) == 77 for store in dask_worker.fusedflow_stores.values() for item in store.values()
        )

    with ff.device(PS):
        v = ff.Variable(np.zeros(77))

    @ff.function
    def step(i):
        new = v.assign_add(np.ones(77))
        with ff.device(FIRST):
            return new[i]

    for _ in range(10):
        step(np.int64(0))
        with pytest.raises(IndexError):
            step(np.int64(77))
    gc.collect()
    assert v.numpy()[0] == 20
    assert sum(cluster.client.run(held, on_error="ignore").values()) == 1


def test_a_killed_task_is_reported_and_training_resumes(cluster, tmp_path, monkeypatch):
    monkeypatch.setitem(dask.config.get("distributed.deploy"), "lost-worker-timeout", "0s")  # Any restart is then slow.
    with ff.Graph().as_default() as graph:
        with ff.device(PS):
            w = ff.Variable(1.0)
        with ff.device(FIRST):
            new = w * 2
            stuck = python_op(lambda x: time.sleep(60))(w)
        step, saver = w.assign(new), ff.Saver()
    session = ff.Session(cluster, graph)
    session.run(w.initializer)
    session.run(step)
    path = saver.save(session, tmp_path / "model")

    killer = threading.Timer(0.5, psutil.Process(process_of(FIRST)).kill)
    server = process_of(PS)
    killer.start()
    start = time.monotonic()
    with pytest.raises(ff.errors.UnavailableError, match="/job:worker/replica:0/task:0 has died"):
        session.run(stuck)
    assert time.monotonic() - start < 10
    psutil.Process(server).kill()
    with pytest.raises(ff.errors.UnavailableError, match="/job:ps"):
        session.run(step)
    cluster.client.wait_for_workers(3)
    with pytest.raises(ff.errors.UnavailableError, match=r"/job:ps.* has been restarted"):
        session.run(step)
    saver.restore(session, path)
    assert (session.run(step), session.run(step)) == (4, 8)
    assert not any(cluster.client.run(lambda dask_worker: "profile" in dask_worker.periodic_callbacks).values())


def test_joining_a_dask_cluster():
    listening = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    names = ["/job:worker/task:0", "/job:worker/replica:1/task:0", "unrelated"]
    workers = {name: {"cls": distributed.Worker, "options": {**listening, "name": name}} for name in names}
    scheduler = {"cls": distributed.Scheduler, "options": {**listening, "port": 0, "dashboard": False}}
    with contextlib.ExitStack() as stack:
        client = stack.enter_context(
            distributed.Client(stack.enter_context(distributed.SpecCluster(workers, scheduler)))
        )
        with ff.Cluster(client) as cluster, ff.device("/replica:1"):
            x = ff.constant([1, 2]) * 2
            assert (len(cluster.list_devices()), x.device) == (2, "/job:worker/replica:1/task:0/device:CPU:0")
            assert x.tolist() == [2, 4]
        assert not any(client.run(lambda dask_worker: dask_worker.fusedflow_stores).values())
        with pytest.raises(ff.errors.FailedPreconditionError, match="closed"):
            x.numpy()


@pytest.mark.parametrize("jobs", [{}, ["worker"], {"worker": 0}, {"worker": 1.5}, {"a/b": 1}, {"localhost": 1}])
def test_bad_jobs(jobs):
    with pytest.raises(ff.errors.FusedFlowError, match=r"job.*\n.*test_cluster"):
        ff.Cluster.local(jobs)


def test_ctrl_c_stops_the_worker_too(cluster):
    def endless(x, steps):
        return ff.fori_loop(0, steps, lambda _, y: np.sin(y) + 1, x)

    compiled = ff.function(endless, device=FIRST)
    expected = compiled(np.ones(3), np.int64(2))
    threading.Timer(1.0, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        compiled(np.ones(3), np.int64(2**50))
    assert_same(compiled(np.ones(3), np.int64(2)), expected)


def test_a_worker_survives_a_run_that_is_given_up_while_it_imports_numba(tmp_path, monkeypatch):
    def give_up_during_the_import(dask_worker):
        def hook(event, args):
            if event == "import" and args[0] == "numba.core.types.scalars":
                for run in list(dask_worker.fusedflow_runs._running.values()):
                    dask_worker.fusedflow_runs.abandon(run)

        worker._runs(dask_worker)
        sys.addaudithook(hook)

    monkeypatch.setenv("FUSEDFLOW_CACHE_DIR", str(tmp_path))
    with ff.Cluster.local({"worker": 1}) as fresh:
        fresh._connection.client.run(give_up_during_the_import)
        assert_same(ff.function(np.negative, device=FIRST)(np.ones(3)), -np.ones(3))


def test_a_broken_connection_leaves_others_alone():
    security = LocalSecurity.temporary()
    contexts = [
        security.get_listen_args("scheduler")["ssl_context"],
        security.get_connection_args("client")["ssl_context"],
    ]

    def connected():
        ends = socket.socketpair()
        with ThreadPoolExecutor() as pool:
            return list(pool.map(lambda context, *rest: context.wrap_socket(*rest), contexts, ends, [True, False]))

    (broken, gone), (healthy, idle) = connected(), connected()
    with broken, healthy, idle:
        gone.close()
        with pytest.raises(OSError):
            while True:
                broken.send(b"x")
        healthy.setblocking(False)
        with pytest.raises(ssl.SSLWantReadError):
            healthy.recv(1)


def test_a_worker_can_be_traced_after_its_runs():
    code = """
        import contextlib, sys
        from fusedflow._features.cluster import worker
        runs = worker._Runs()
        with runs.interruptible("finished"):
            pass
        with contextlib.suppress(worker.AbandonedError), runs.interruptible("abandoned"):
            runs.abandon("abandoned")
        sys.settrace(lambda *_: None)
        print((lambda: "done")())
    """
    assert run_python(code) == "done"
