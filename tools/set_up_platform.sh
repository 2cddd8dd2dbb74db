#!/usr/bin/env bash
# Makes .venv-PLATFORM, with Python from conda-forge and wheels from PyPI. Its script `run` starts that Python.
# It needs micromamba, and for aarch64 also qemu-aarch64, and for windows wine and MinGW's linker.
set -euo pipefail
cd "$(dirname "$0")/.."
prefix=$PWD/.venv-$1

case $1 in
3.14) subdir=linux-64 version=3.14 abi=cp314 extra=() ;;
3.14t) subdir=linux-64 version=3.14 abi=cp314t extra=(python-freethreading) ;;
aarch64) subdir=linux-aarch64 version=3.13 abi=cp313 extra=(sysroot_linux-aarch64=2.28) ;;
windows) subdir=win-64 version=3.13 abi=cp313 extra=() ;;
*) echo "the platforms are 3.14, 3.14t, aarch64 and windows" >&2 && exit 2 ;;
esac
packages=$prefix/lib/python$version${abi##*[0-9]}/site-packages
case $subdir in
win-64) tags=(win_amd64) packages=$prefix/Lib/site-packages ;;
linux-64) tags=(manylinux_2_{28,27,24,17}_x86_64 manylinux{2014,2010}_x86_64) ;;
linux-aarch64) tags=(manylinux_2_{28,27,24,17}_aarch64 manylinux2014_aarch64) ;;
esac

rm -rf "$prefix"
CONDA_OVERRIDE_GLIBC=2.28 CONDA_OVERRIDE_WIN=10 micromamba create --quiet --yes --no-pyc --prefix "$prefix" \
    --platform $subdir --channel conda-forge python=$version "${extra[@]}"
# This machine's pip installs the wheels, and judges their requirements by its own platform, which lacks the last two.
# Its own Python would also hold NumPy back from the version that a new environment gets.
install=(.venv/bin/pip install --quiet --no-compile --target "$packages" --python-version $version --abi $abi
    "${tags[@]/#/--platform=}" --only-binary :all:)
[ $version = 3.14 ] && install+=(--ignore-requires-python)
# Free-threaded Python has no build of these, nor of grpcio, which TensorBoard needs only to serve.
[ "$1" = 3.14t ] && optional=() || optional=("numba-cuda[cu13]" cupy-cuda13x safetensors)
"${install[@]}" --editable ".[test]" --editable plugins/fusedflow-special --editable plugins/fusedflow-recurrence \
    colorama tzdata "${optional[@]}"
# An older pip would give free-threaded Python protobuf's build for the stable ABI, which crashes it.
[ "$1" = 3.14t ] && install=("${install[@]/#--platform=*/--platform=any}")
"${install[@]}" --no-deps tensorboard absl-py protobuf

case $1 in
# Python takes the script for its own executable, so that its subprocesses are emulated too.
aarch64) start="env QEMU_CPU=neoverse-n1 qemu-aarch64 -L $prefix/aarch64-conda-linux-gnu/sysroot -0 $prefix/run $prefix/bin/python" ;;
windows) start="env WINEPREFIX=$prefix/wine WINEDEBUG=-all WINEDLLOVERRIDES=ucrtbase=n,b WINEPATH=$prefix/Library/bin wine $prefix/python.exe" ;;
*) start=$prefix/bin/python ;;
esac
if [ "$1" = windows ]; then
    WINEPREFIX=$prefix/wine WINEDEBUG=-all wine winecfg -v win10
    rm "$prefix/DLLs/_wmi.pyd" # Wine aborts in it, and Python's `platform` can do without it.
    # Wine 8 lacks the library from which extensions written in Rust get random bytes. An older one has the function.
    printf 'EXPORTS\nProcessPrng = advapi32.SystemFunction036\n' >"$prefix/random.def"
    x86_64-w64-mingw32-ld --shared --entry 0 "$prefix/random.def" -o "$prefix/bcryptprimitives.dll"
fi
# This comes last, because make takes it for a finished environment.
printf '#!/bin/sh\nexec %s "$@"\n' "$start" >"$prefix/run"
chmod +x "$prefix/run"
