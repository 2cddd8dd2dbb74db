"""Starts a Dask scheduler, and a worker process for each task, on loopback."""

import functools
import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import dask
from distributed import Client, Nanny, Scheduler, Security, SpecCluster

from fusedflow._base.config import current_options
from fusedflow._base.locations import located
from fusedflow._features.cluster.tls import LocalSecurity
from fusedflow.errors import FailedPreconditionError

_LOOPBACK = "127.0.0.1"
_BLAS_THREADS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


class _PatientCluster(SpecCluster):  # type: ignore[misc]
    """Dask's own gives up on a worker that takes 15 s to restart, which a busy machine can."""

    def _update_worker_status(self, op: str, message: Any) -> None:
        super(SpecCluster, self)._update_worker_status(op, message)


def _restore(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def start(names: Sequence[str], threads: int, tls: bool, cleanup: ExitStack) -> Any:
    """Starts the processes, and returns a client for them. A Dask nanny restarts any worker that dies."""
    security = LocalSecurity.temporary() if tls else Security()
    listening = {"host": _LOOPBACK, "protocol": "tls" if tls else "tcp", "security": security, "dashboard": False}
    listening["dashboard_address"] = f"{_LOOPBACK}:0"
    scheduler = {"cls": Scheduler, "options": {**listening, "port": 0, "allowed_failures": 0}}
    # Dask cannot spill the arrays that we store on a worker, so its memory limit would only pause or kill the worker.
    worker_options = {"nthreads": threads, "memory_limit": 0, "silence_logs": logging.CRITICAL}
    # Dask's profiler reads the frames of running threads, which can crash free-threaded Python.
    nanny_options = {**listening, **worker_options, "config": {"distributed.worker.profile.enabled": False}}
    workers = {name: {"cls": Nanny, "options": {**nanny_options, "name": name}} for name in names}
    environment = dict.fromkeys(_BLAS_THREADS, str(threads)) | {"FUSEDFLOW_CACHE_DIR": str(current_options().cache_dir)}
    # A nanny sets these variables in this process, each time that it starts its worker.
    restore = functools.partial(_restore, {name: os.environ.get(name) for name in (*environment, "PYTHONHASHSEED")})
    cleanup.callback(restore)
    with dask.config.set({"distributed.nanny.pre-spawn-environ": environment}):
        try:
            processes = _PatientCluster(workers, scheduler, security=security, silence_logs=logging.CRITICAL)
        except RuntimeError as error:
            hint = 'Each imports the main script, so call Cluster.local under `if __name__ == "__main__":`'
            raise FailedPreconditionError(located(f"the workers did not start ({error}). {hint}")) from None
    restore()
    cleanup.enter_context(processes)
    return cleanup.enter_context(Client(processes, security=security, set_as_default=False))
