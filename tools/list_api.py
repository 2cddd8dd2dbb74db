"""Writes `docs/api.md` from the public objects' signatures and docstrings.

python tools/list_api.py
"""

import dataclasses
import inspect
from pathlib import Path

import numpy as np

import fusedflow as ff
import fusedflow.testing
from fusedflow._base.counters import Stats
from fusedflow._compiler.explain.profile import Profile, ProfileRow
from fusedflow._compiler.explain.report import Report, StepReport
from fusedflow._features.serving.batched import BatchedFunction, BatchStats
from fusedflow._jit.function import Function

INTRODUCTION = """# API reference

Everything here keeps working in later releases, and nothing else is public. `ff` also has each
[supported NumPy function](supported.md) and dtype under NumPy's name, and `ff.plugins` the ops of installed plugins.
[Errors](functions.md#errors) are in `ff.errors`. `ff.hookimpl` marks [a plugin's hook](plugins.md).
`help()` tells more of each entry. `tools/list_api.py` writes this page.
"""
MODULES = {"ff": ff, "ff.optimizers": ff.optimizers, "ff.random": ff.random, "fusedflow.testing": fusedflow.testing}
#: Users get these from calls, and never make them.
RETURNED = {
    "What `ff.function` gives": Function,
    "What `explain` gives": Report,
    "A step of a report": StepReport,
    "What `profile` gives": Profile,
    "A row of a profile": ProfileRow,
    "What `ff.stats` gives": Stats,
    "A batched function": BatchedFunction,
    "What a batched function's `stats` gives": BatchStats,
}


def signature(item):
    found = inspect.signature(item)
    parameters = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    text = str(found.replace(parameters=parameters, return_annotation=found.empty))
    return text.replace("<class 'numpy.", "np.").replace("'>", "")


def summary(item):
    return " ".join((item.__doc__ or "").strip().split("\n\n")[0].split())


def members(kind):
    """Each one's name, with its parameters if it has any, and its summary."""
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    inherited = {ff.Variable: {*dir(ff.Tensor)}, ff.Tensor: {*dir(np.ndarray)} - {"device", "to_device"}}.get(
        kind, set()
    )
    for name in sorted({*dir(kind), *fields, *getattr(kind, "__annotations__", ())} - inherited - {"count", "index"}):
        if not name.startswith("_"):
            member = getattr(kind, name, None)
            is_described = callable(member) or isinstance(member, property)
            yield name + (signature(member) if callable(member) else ""), summary(member) if is_described else ""


def sections():
    """Each heading, its summary, and its entries."""
    for prefix, module in MODULES.items():
        items = {
            name: getattr(module, name)
            for name in module.__all__
            if module is not ff or name not in ff._ARRAY_FUNCTIONS
        }
        ours = {name: item for name, item in items.items() if getattr(item, "__module__", "").startswith("fusedflow")}
        functions = [
            (name + signature(item), summary(item)) for name, item in ours.items() if not inspect.isclass(item)
        ]
        if functions:
            yield f"`{prefix}`", "", functions
        for name, kind in ours.items():
            if inspect.isclass(kind):
                is_made = kind not in (ff.Tensor, ff.Operation, ff.GraphKeys, ff.random.Generator)
                yield f"`{prefix}.{name}{signature(kind) * is_made}`", summary(kind), list(members(kind))
    for heading, kind in RETURNED.items():
        yield heading, "", list(members(kind))


def page():
    parts = [INTRODUCTION]
    for heading, text, entries in sections():
        described = [f"- `{name}`: {about}" for name, about in entries if about]
        others = ", ".join(f"`{name}`" for name, about in entries if not about)
        parts += [f"## {heading}\n", *(f"{part}\n" for part in (text, "\n".join(described), others) if part)]
    return "\n".join(parts)


if __name__ == "__main__":
    (Path(__file__).parents[1] / "docs/api.md").write_text(page(), encoding="utf-8")
