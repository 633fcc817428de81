#!/usr/bin/env bash
# Installs what is missing, builds everything and runs the tests.
# Usage: [RECKV_EXTRA_DATA_DIR=FOLDER] scripts/test.sh [CTEST_FLAG...]
set -euo pipefail
# shellcheck source-path=SCRIPTDIR source=common.sh
source "$(dirname "$(readlink -f "$0")")/common.sh"

install_packages redis-server openssl # The tests of the remote tier start their own servers.
# With a CUDA toolkit, one test compares the simulator with the tables in NVIDIA's CuTe.
if PATH=$PATH:/usr/local/cuda/bin have nvcc && [[ ! -d $build_dir/cutlass ]]; then
  install_packages python3-pip
  if python3 -m pip install -q --no-deps --no-compile --root-user-action ignore \
    --target "$build_dir/cutlass" nvidia-cutlass==4.2.0.0 >&2; then
    touch -c "$build_dir/CMakeCache.txt" # So that CMake looks again.
  else
    say "could not install nvidia-cutlass; cute_test is left out"
  fi
fi
if [[ -n ${RECKV_EXTRA_DATA_DIR:-} ]]; then
  configure_all -DRECKV_EXTRA_DATA_DIR="$(realpath -m "$RECKV_EXTRA_DATA_DIR")"
else
  configure_all
fi
build all
exec ctest --test-dir "$build_dir" --output-on-failure --no-tests=error --parallel "$(job_count)" "$@"
