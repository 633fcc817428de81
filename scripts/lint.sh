#!/usr/bin/env bash
# Runs clang-format, clang-tidy, ruff and shellcheck on all the code, tests too.
# Usage: scripts/lint.sh
set -euo pipefail
# shellcheck source-path=SCRIPTDIR source=common.sh
source "$(dirname "$(readlink -f "$0")")/common.sh"
cd "$root"

install_packages "${build_packages[@]}" git clang clang-format clang-tidy shellcheck python3-venv
tools=$build_dir/lint-venv
[[ -x $tools/bin/ruff ]] || { python3 -m venv "$tools" && "$tools/bin/pip" install -q "ruff==0.17.8"; }

git ls-files -z '*.h' '*.cc' '*.cu' '*.cuh' | xargs -0 clang-format --dry-run --Werror
git ls-files -z '*.sh' .ci/run | xargs -0 shellcheck --external-sources
"$tools/bin/ruff" check
"$tools/bin/ruff" format --check

# The asan preset is a unity build, where clang-tidy reads the headers once for each target rather
# than for each file. It has the CUDA sources too, through the simulator.
cmake --preset asan >/dev/null
listed() { sed -n 's/^ *"file": "\(.*\)",\?$/\1/p' "$1/compile_commands.json" | sort -u; }
tidy() { xargs -r -d '\n' -n 1 -P "$(job_count)" clang-tidy --quiet "$@"; }
listed build-asan | tidy -p build-asan

# What only other configurations compile takes its flags from its neighbours.
covered=$(listed build-asan | xargs -d '\n' grep -h '^#include "/' | cut -d '"' -f 2; listed build-asan)
git ls-files '*.cc' | sed "s|^|$root/|" | grep -vxF "$covered" | tidy -p build-asan
