"""The command line: `python -m fusedflow info`, `check`, `precompile` and `clear-cache`."""

import argparse
import platform
from importlib.metadata import version
from pathlib import Path

import fusedflow
from fusedflow import _self_check as self_check
from fusedflow._base import gpus
from fusedflow._base.config import current_options
from fusedflow._compiler.backends import cache
from fusedflow._compiler.backends.cpu import host
from fusedflow._features.authoring import discovery
from fusedflow._features.serving import precompiling
from fusedflow._frontend import registry
from fusedflow.errors import FusedFlowError


def info(_: argparse.Namespace) -> None:
    options, cached = current_options(), cache.entries()
    libraries = ", ".join(f"{name} {version(name)}" for name in ("numpy", "numba", "llvmlite"))
    print(f"fusedflow {fusedflow.__version__}, Python {platform.python_version()}, {libraries}")
    print(f"devices: CPU:0 ({host.target().name}, {8 * host.vector_bytes()}-bit vectors, {options.threads} threads)")
    count, reason = gpus.detect_gpus()
    cards = ", ".join(f"GPU:{index}" for index in range(count))
    if gpus.IS_SIMULATED:
        cards += " (simulated)"
    print(f"         {cards or f'no GPU: {reason}'}")
    print(f"plugins: built-in ({len(registry.OPS)} ops)")
    discovery.discover()
    discovery.discover_rewrites()
    for distribution, ops in discovery.FOUND:
        print(f"         {distribution} ({ops})")
    print(f"cache:   {options.cache_dir} ({len(cached)} files, {sum(path.stat().st_size for path in cached):,} bytes)")


def clear_cache(_: argparse.Namespace) -> None:
    print(f"removed {cache.clear()} files from {current_options().cache_dir}")


def check(arguments: argparse.Namespace) -> None:
    raise SystemExit(0 if self_check.check(arguments.device) else 1)


def precompile(arguments: argparse.Namespace) -> None:
    count = precompiling.precompile(arguments.warm_up, arguments.cpu, arguments.output)
    print(f"wrote {count} functions for {arguments.cpu}. Serve with FUSEDFLOW_KERNELS={arguments.output}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m fusedflow", description=fusedflow.__doc__)
    commands = parser.add_subparsers(title="commands")
    commands.add_parser("info", help="show versions, devices, plugins and the cache").set_defaults(run=info)
    commands.add_parser("clear-cache", help="remove the compiled kernels on disk").set_defaults(run=clear_cache)
    checking = commands.add_parser("check", help="compare a device's results with NumPy's, and measure its bandwidth")
    checking.add_argument("--device", choices=("cpu", "gpu"), default="cpu", type=str.lower)
    checking.set_defaults(run=check)
    bundling = commands.add_parser("precompile", help="bundle the kernels that a warm-up function needs")
    bundling.add_argument("warm_up", metavar="MODULE:FUNCTION")
    bundling.add_argument("--cpu", required=True, choices=[name for names in host.BASELINES.values() for name in names])
    bundling.add_argument("--output", required=True, type=Path)
    bundling.set_defaults(run=precompile)
    parser.set_defaults(run=lambda _: parser.print_help())
    try:
        (arguments := parser.parse_args()).run(arguments)
    except (OSError, FusedFlowError) as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()
