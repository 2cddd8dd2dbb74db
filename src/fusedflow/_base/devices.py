"""Device names, nested device scopes, and the resolution of a partial name to a device that exists."""

from __future__ import annotations

import dataclasses
import functools
import re
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

from fusedflow._base import gpus
from fusedflow._base.contexts import setting
from fusedflow._base.locations import Location, located, user_location
from fusedflow.errors import DTypeError, InvalidArgumentError

_FIELD = re.compile(
    r"job:(?P<job>[^:]*)|replica:(?P<replica>\d+)|task:(?P<task>\d+)"
    r"|device:(?P<device_type>[^:]*):(?P<device_index>\d+|\*)"
    r"|(?P<short_type>(?i:cpu|gpu|tpu))(?::(?P<short_index>\d+|\*))?"
)


@dataclasses.dataclass(frozen=True)
class DeviceSpec:
    """All or part of a device's name, such as `/job:worker/replica:0/task:1/device:GPU:0`.

    A spec is immutable, and a field that is None matches any device.

    Args:
        job: the name of a group of tasks in a cluster. This process is `"localhost"`.
        replica: the index of the job's replica.
        task: the index of the task within the job.
        device_type: `"CPU"` or `"GPU"`.
        device_index: the index among the task's devices of that type.

    Example:
        >>> ff.DeviceSpec.from_string("/job:worker/gpu:1").replace(task=0).to_string()
        '/job:worker/task:0/device:GPU:1'
    """

    job: str | None = None
    replica: int | None = None
    task: int | None = None
    device_type: str | None = None
    device_index: int | None = None

    def __post_init__(self) -> None:
        for name in ("replica", "task", "device_index"):
            if (value := getattr(self, name)) is not None:
                if not str(value).isdecimal():
                    raise InvalidArgumentError(located(f"a device's {name} must be a whole number, not {value!r}"))
                object.__setattr__(self, name, int(value))
        if self.device_type in ("cpu", "gpu"):
            object.__setattr__(self, "device_type", self.device_type.upper())

    @classmethod
    def from_string(cls, spec: str) -> DeviceSpec:
        """Parses a full or partial device name, such as `/job:worker/task:1` or `GPU:0`."""
        fields: dict[str, Any] = {}
        for part in filter(None, spec.split("/")):
            match = _FIELD.fullmatch(part)
            found = {name: text for name, text in match.groupdict().items() if text is not None} if match else {}
            if "short_type" in found:
                found = {"device_type": found["short_type"].upper(), "device_index": found.get("short_index", "*")}
            if not found or ("device_type" in found and "device_type" in fields):
                expected = "/job:NAME/replica:N/task:N/device:TYPE:N, or parts of that"
                raise InvalidArgumentError(located(f"cannot read {part!r} in the device {spec!r}. Write {expected}"))
            fields |= found
        return cls(**{name: text for name, text in fields.items() if (name, text) != ("device_index", "*")})

    def parse_from_string(self, spec: str) -> DeviceSpec:
        """Returns `from_string(spec)`. The result takes no field from this spec."""
        return self.from_string(spec)

    def to_string(self) -> str:
        """Returns the canonical name, without the fields that are None."""
        index = "*" if self.device_index is None else self.device_index
        device = None if self.device_type is None else f"{self.device_type}:{index}"
        parts = {"job": self.job, "replica": self.replica, "task": self.task, "device": device}
        return "".join(f"/{name}:{value}" for name, value in parts.items() if value is not None)

    __str__ = to_string

    def replace(self, **fields: Any) -> DeviceSpec:
        """Returns a copy with the given fields changed."""
        return dataclasses.replace(self, **fields)

    def make_merged_spec(self, dev: DeviceSpec) -> DeviceSpec:
        """Returns a copy in which each field that `dev` sets overrides this spec's."""
        return self.replace(**{name: value for name, value in vars(dev).items() if value is not None})


ANYWHERE = DeviceSpec()
LOCAL_CPU = DeviceSpec("localhost", 0, 0, "CPU", 0)
LOCAL_CPU_NAME = str(LOCAL_CPU)

_REQUESTED = ContextVar("fusedflow_device", default=ANYWHERE)
requested_device = _REQUESTED.get
#: The cluster whose tasks ops may be placed on.
CLUSTER: ContextVar[Any] = ContextVar("fusedflow_cluster", default=None)
#: If true, placement assumes that a GPU exists, so that a GPU plan can be explained on a machine without one.
ASSUME_GPU = ContextVar("fusedflow_imagines_gpu", default=False)

_parsed, _name_of = functools.lru_cache(1024)(DeviceSpec.from_string), functools.lru_cache(1024)(DeviceSpec.to_string)


def requested_name() -> str:
    """The device that the enclosing scopes request, or an empty string if they request none."""
    request = requested_device()
    return "" if request is ANYWHERE else _name_of(request)


def is_local(device: str) -> bool:
    return _parsed(device).job == LOCAL_CPU.job


def gpu_index(device: str) -> int | None:
    spec = _parsed(device)
    return spec.device_index if spec.device_type == "GPU" else None


def short_name(device: str) -> str:
    """Abbreviates a local device to a name like `GPU:0`, and a cluster's device to the name of its task."""
    task, _, own = device.partition("/device:")
    return own if is_local(device) else task


def as_device_spec(device: str | DeviceSpec) -> DeviceSpec:
    if not isinstance(device, str | DeviceSpec):
        raise DTypeError(located(f"a device is a string or a DeviceSpec, not {type(device).__name__}"))
    return _parsed(device) if isinstance(device, str) else device


@contextmanager
def requesting(device: str | DeviceSpec | None) -> Iterator[DeviceSpec]:
    """Merges `device` into the request of the enclosing scopes. None clears the request instead."""
    merged = ANYWHERE if device is None else requested_device().make_merged_spec(as_device_spec(device))
    with setting(_REQUESTED, merged):
        yield merged


def on_device(device: str) -> AbstractContextManager[object]:
    """Requests `device`, overriding the enclosing scopes. An empty name changes nothing."""
    return setting(_REQUESTED, _parsed(device)) if device else nullcontext()


def _available_devices(with_gpus: bool) -> list[DeviceSpec]:
    count, cluster = max(gpus.detect_gpus()[0], ASSUME_GPU.get()) if with_gpus else 0, CLUSTER.get()
    local_gpus = (LOCAL_CPU.replace(device_type="GPU", device_index=index) for index in range(count))
    return [LOCAL_CPU, *local_gpus, *(cluster._devices if cluster else ())]


def list_devices() -> list[str]:
    """Returns the full names of the devices that ops can run on.

    This machine's CPU comes first, then its GPUs, and then the tasks of the cluster, if one is in use.

    Example:
        >>> ff.list_devices()[0]
        '/job:localhost/replica:0/task:0/device:CPU:0'
    """
    if cluster := CLUSTER.get():
        cluster._look_for_tasks()
    return list(map(str, _available_devices(with_gpus=True)))


def _find(request: DeviceSpec, neighbour: DeviceSpec = LOCAL_CPU) -> DeviceSpec | None:
    # Looking for GPUs loads CUDA, so it is done only when one is asked for.
    candidates = (neighbour, *_available_devices(with_gpus=request.device_type == "GPU"))
    return next((device for device in candidates if device.make_merged_spec(request) == device), None)


def _task_of(request: DeviceSpec) -> DeviceSpec:
    return request.replace(device_type=None, device_index=None)


def nearest_device(request: DeviceSpec, neighbour: str = LOCAL_CPU_NAME) -> str:
    """The available device that best matches `request`, preferring `neighbour` if several do.

    If none matches in full, it tries the request's task alone, then its device alone, and then the local CPU.
    """
    choices = (request, _task_of(request), request.replace(job=None, replica=None, task=None))
    return str(next(filter(None, (_find(choice, _parsed(neighbour)) for choice in choices)), LOCAL_CPU))


class Placer:
    """Resolves requests to devices. With soft placement, a missing device is replaced by the nearest one."""

    def __init__(self, is_soft: bool) -> None:
        self._is_soft = is_soft
        self._has_warned = False

    def place(self, request: DeviceSpec, subject: str, location: Location | None = None) -> str:
        is_tolerated = self._is_soft and (self._has_warned or _find(_task_of(request)))
        if not (is_tolerated or _find(request)):
            present = list_devices()
            if not _find(request):  # A task may have just joined.
                self._report_missing(
                    f"{subject} asks for {request}, but the devices present are: {', '.join(present)}",
                    request,
                    location,
                )
        return nearest_device(request)

    def _report_missing(self, problem: str, request: DeviceSpec, location: Location | None) -> None:
        if self._is_soft:
            self._has_warned = True
            message = f"{problem}. Ops for absent jobs and tasks run on this machine"
            warnings.warn_explicit(message, RuntimeWarning, *(location or user_location()))
            return
        if request.device_type == "GPU" and _find(_task_of(request)) == LOCAL_CPU:
            gpus.check_extra()
            if reason := gpus.detect_gpus()[1]:
                problem += f". {reason}"
        raise InvalidArgumentError(located(problem, location))
