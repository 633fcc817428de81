#!/usr/bin/env bash
# Installs what is missing, builds flexkv_bench for this machine alone, and runs it.
# Usage: scripts/bench.sh [FLAG...]; --help lists them.
set -euo pipefail
# shellcheck source-path=SCRIPTDIR source=common.sh
source "$(dirname "$(readlink -f "$0")")/common.sh"

# shellcheck disable=SC2119
configure_here
build flexkv_bench
exec "$build_dir/bin/flexkv_bench" "$@"
