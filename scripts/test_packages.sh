#!/usr/bin/env bash
# Tests what users install: the Python package, the C++ package, the examples and the docs' snippets.
# Installs what is missing, and leaves a wheel in build/wheels.
# Usage: scripts/test_packages.sh [--compile-all]
#
# pip and the subprojects each configure and link RecKV afresh, but take its objects from build/.
# With --compile-all they compile it too, as a user's would, which takes several times as long.
set -euo pipefail
# shellcheck source-path=SCRIPTDIR source=common.sh
source "$(dirname "$(readlink -f "$0")")/common.sh"
cd "$root"

if [[ $* != "" && $* != --compile-all ]]; then
  say "unknown flag $*; the only one is --compile-all"
  exit 2
fi
stage() { say "$SECONDS s: $*"; }

install_packages git mount python3-dev python3-venv redis-server openssl "${fleet_packages[@]}"
work=$build_dir/packages
venv=$work/venv
"$venv/bin/pip" --version &>/dev/null || python3 -m venv --clear "$venv" # Or it was moved.
"$venv/bin/pip" install -q "uv>=0.13"
# With its CUDA libraries PyTorch is gigabytes, which uv unpacks several times sooner than pip does.
# Triton is only for its compiler.
install_python() { "$venv/bin/uv" pip install -q --python "$venv" --system-certs "$@"; }
install_python -r pyproject.toml --extra test --excludes <(echo triton) &
installing=$!
trap 'kill "$installing" 2>/dev/null || true' EXIT

# shellcheck disable=SC2119
configure_all
build reckv flexkv_bench reckv_cuda_sim
rm -rf "$work/objects" "$work/simulated" "$build_dir/wheels"
export CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$(job_count)}
if (($# == 0)); then
  export RECKV_BUILT=$build_dir RECKV_OBJECTS=$work/objects
  export CMAKE_CXX_COMPILER_LAUNCHER=$root/tests/package/reuse_object.sh
  export CMAKE_CUDA_COMPILER_LAUNCHER=$CMAKE_CXX_COMPILER_LAUNCHER
fi

stage "the wheel"
scripts/wheel.sh "$build_dir/wheels" --config-settings=cmake.define.RECKV_WERROR=ON
wait "$installing"
trap - EXIT
install_python --no-deps --reinstall "$build_dir"/wheels/*.whl

stage "building the extension over simulated GPUs"
cmake -S . -B "$work/simulated" -G Ninja -DRECKV_BUILD_PYTHON=ON -DRECKV_BUILD_PROGRAMS=OFF \
  -DCMAKE_UNITY_BUILD=ON -DRECKV_CUDA=OFF -DPython_EXECUTABLE="$venv/bin/python" >/dev/null
cmake --build "$work/simulated" --target python_simulated -- --quiet
PYTHONPATH=$work/simulated/tests/python/simulated "$venv/bin/pytest" -q tests/python/simulated

stage "mypy, the installed Python package and server; installs, subprojects, examples and snippets"
"$venv/bin/pytest" -q -p no:cacheprovider tests/package >"$work/package.log" &
packages=$!
status=0
"$venv/bin/pytest" -q tests/python tests/release --ignore tests/python/simulated || status=1
"$venv/bin/pytest" -q tests/server || status=1
"$venv/bin/mypy" --cache-dir "$work/mypy" python/reckv deploy examples/grocery || status=1
wait "$packages" || status=1
cat "$work/package.log"
((status == 0)) || exit 1
stage "passed"
