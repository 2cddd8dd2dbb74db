"""What has been released must keep working. A line of `public_api.txt` may only gain optional parameters."""

import runpy
from pathlib import Path

import fusedflow as ff

HERE = Path(__file__).parent
PINNED = set((HERE / "public_api.txt").read_text(encoding="utf-8").splitlines())


def public_lines():
    for heading, _, entries in runpy.run_path(str(HERE.parent / "tools/list_api.py"))["sections"]():
        owner = heading.replace("`", "")
        yield owner
        yield from (f"{owner.partition('(')[0]}: {entry}" for entry, _ in entries)
    for name in ff.errors.__all__:
        yield f"ff.errors.{name}: {' '.join(base.__name__ for base in getattr(ff.errors, name).__bases__)}"
    yield from (f"ff.{name}" for name in ff.__all__ if name not in ff._ARRAY_FUNCTIONS)


def test_names_and_signatures():
    # Which other names NumPy has for its functions depends on its version.
    found = set(public_lines())
    assert sorted(found - PINNED) == []
    assert sorted(PINNED - found - {f"ff.{name}" for name in ff.__all__}) == []
