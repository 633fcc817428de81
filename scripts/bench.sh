#!/usr/bin/env bash
# Installs what is missing, builds flexkv_bench and runs it.
# Usage: scripts/bench.sh [FLAG...]; --help lists them.
set -euo pipefail
# shellcheck source-path=SCRIPTDIR source=common.sh
source "$(dirname "$(readlink -f "$0")")/common.sh"

log_file=$build_dir/setup.log
mkdir -p "$build_dir"
: >"$log_file"
# shellcheck disable=SC2119 # The arguments are not for CMake.
configure
build flexkv_bench
exec "$build_dir/bin/flexkv_bench" "$@"
