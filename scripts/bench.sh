#!/usr/bin/env bash
# Installs what is missing, builds flexkv_bench for this machine alone, and runs it.
# Usage: scripts/bench.sh [FLAG...]; --help lists them.
set -euo pipefail
# shellcheck source-path=SCRIPTDIR source=common.sh
source "$(dirname "$(readlink -f "$0")")/common.sh"

log_file=$build_dir/setup.log
mkdir -p "$build_dir"
: >"$log_file"
# A tree for any machine is left so, because narrowing it would compile its kernels again.
if is_configured && [[ -z $(configured_machine) ]]; then
  configure_for ""
else
  configure_for "$(this_machine)"
fi
build flexkv_bench
exec "$build_dir/bin/flexkv_bench" "$@"
