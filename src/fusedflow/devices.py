"""Naming devices, asking for them in nested scopes, and finding the one that a request means."""

from __future__ import annotations

import dataclasses
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from fusedflow.contexts import setting
from fusedflow.errors import DTypeError, InvalidArgumentError
from fusedflow.locations import Location, located, user_location

_FIELD = re.compile(
    r"job:(?P<job>[^:]*)|replica:(?P<replica>\d+)|task:(?P<task>\d+)"
    r"|device:(?P<device_type>[^:]*):(?P<device_index>\d+|\*)"
    r"|(?P<short_type>(?i:cpu|gpu|tpu))(?::(?P<short_index>\d+|\*))?"
)


@dataclasses.dataclass(frozen=True)
class DeviceSpec:
    """All or part of a device's name, such as `/job:worker/replica:0/task:1/device:GPU:0`."""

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
        """A fresh spec, as from `from_string`. Nothing is taken from this one."""
        return self.from_string(spec)

    def to_string(self) -> str:
        index = "*" if self.device_index is None else self.device_index
        device = None if self.device_type is None else f"{self.device_type}:{index}"
        parts = {"job": self.job, "replica": self.replica, "task": self.task, "device": device}
        return "".join(f"/{name}:{value}" for name, value in parts.items() if value is not None)

    __str__ = to_string

    def replace(self, **fields: Any) -> DeviceSpec:
        return dataclasses.replace(self, **fields)

    def make_merged_spec(self, dev: DeviceSpec) -> DeviceSpec:
        """This spec, overridden by each field that `dev` sets."""
        return self.replace(**{name: value for name, value in vars(dev).items() if value is not None})


LOCAL_CPU = DeviceSpec("localhost", 0, 0, "CPU", 0)

_REQUESTED = ContextVar("fusedflow_device", default=DeviceSpec())  # noqa: B039 (DeviceSpec is immutable)
requested_device = _REQUESTED.get


def as_device_spec(device: str | DeviceSpec) -> DeviceSpec:
    if not isinstance(device, str | DeviceSpec):
        raise DTypeError(located(f"a device is a string or a DeviceSpec, not {type(device).__name__}"))
    return DeviceSpec.from_string(device) if isinstance(device, str) else device


@contextmanager
def requesting(device: str | DeviceSpec | None) -> Iterator[DeviceSpec]:
    """Merges `device` into the request of the enclosing scopes, which None discards."""
    merged = DeviceSpec() if device is None else requested_device().make_merged_spec(as_device_spec(device))
    with setting(_REQUESTED, merged):
        yield merged


def list_devices() -> list[str]:
    """The full names of the devices that ops can run on."""
    return [LOCAL_CPU.to_string()]


class Placer:
    """Finds the device for each request. A soft one settles for what there is."""

    def __init__(self, is_soft: bool) -> None:
        self._is_soft = is_soft
        self._has_warned = False

    def place(self, request: DeviceSpec, subject: str, location: Location | None = None) -> DeviceSpec:
        if LOCAL_CPU.make_merged_spec(request) == LOCAL_CPU:
            return LOCAL_CPU
        absence = f"{subject} asks for {request}, but the devices present are: {', '.join(list_devices())}"
        if not self._is_soft:
            raise InvalidArgumentError(located(absence, location))
        task = request.replace(device_type=None, device_index=None)
        if LOCAL_CPU.make_merged_spec(task) != LOCAL_CPU and not self._has_warned:
            self._has_warned = True
            message = f"{absence}. Ops for absent jobs and tasks run on this machine"
            warnings.warn_explicit(message, RuntimeWarning, *(location or user_location()))
        return LOCAL_CPU
