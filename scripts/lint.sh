#!/usr/bin/env bash
# Runs clang-format, clang-tidy, ruff and shellcheck on all the code, tests too.
# Usage: scripts/lint.sh [PATTERN]. With one, clang-tidy reads only the targets that match it.
set -euo pipefail
# shellcheck source-path=SCRIPTDIR source=common.sh
source "$(dirname "$(readlink -f "$0")")/common.sh"
cd "$root"

install_packages "${build_packages[@]}" "${server_packages[@]}" "${lint_packages[@]}"
work=$build_dir/lint
"$work/venv/bin/ruff" --version &>/dev/null || {
  python3 -m venv --clear "$work/venv"
  "$work/venv/bin/pip" install -q "ruff==0.17.8" "nanobind>=3.1,<4"
}

status=0
git ls-files -z '*.h' '*.cc' '*.cu' '*.cuh' | xargs -0 clang-format --dry-run --Werror || status=1
git ls-files -z '*.sh' .ci/run | xargs -0 shellcheck --external-sources || status=1
"$work/venv/bin/ruff" check || status=1
"$work/venv/bin/ruff" format --check || status=1

# In a unity build clang-tidy reads the headers once for each target rather than for each file. It
# sees the CUDA kernels as the simulator compiles them, and checks the lock annotations too.
# Version 22 is the first that skips the system's headers, which halves its time.
cmake --preset release -B "$work" -DCMAKE_CXX_COMPILER=clang++ -DRECKV_WERROR=ON \
  -DRECKV_BUILD_PYTHON=ON -DPython_EXECUTABLE="$work/venv/bin/python" >/dev/null
python3 - "$work/compile_commands.json" <<'PYTHON'
import json, sys
commands = json.load(open(sys.argv[1]))
ours = [one for one in commands if "nvcc" not in one["command"].split()[0]
        and "nanobind-static.dir" not in one["command"] and ".pb.cc" not in one["file"]]
json.dump(ours, open(sys.argv[1], "w"), indent=1)
PYTHON
compiled=$(sed -n 's/^ *"file": "\(.*\)",\?$/\1/p' "$work/compile_commands.json" | sort -u)
included=$(xargs -d '\n' sed -n 's/^#include "\(\/.*\)"$/\1/p' <<<"$compiled")
# What only other configurations compile takes its flags from its neighbours. cute_test cannot be
# read without CuTe's headers, and is among the compiled files where they are installed.
others=$(git ls-files '*.cc' ':!*/cute_test.cc' | awk -v root="$root" '{ print root "/" $0 }' |
  grep -vxF "$compiled"$'\n'"$included")
nanobind=$("$work/venv/bin/python" -m nanobind --include_dir)
python=$(python3 -c 'import sysconfig; print(sysconfig.get_path("include"))')

# GCC 12's std::stable_sort calls a deprecated function. The builds report any that we call.
tidy() {
  { grep -E "$pattern" || true; } |
    xargs -r -d '\n' -n 1 -P "$(job_count)" clang-tidy-22 --quiet -p "$work" \
      --extra-arg=-Wno-deprecated-declarations "$@" 2>&1 |
    sed '/^[0-9]* warnings\? generated\.$/d'
}
pattern=${1:-}
tidy <<<"$compiled" || status=1
tidy --extra-arg={-I"$root",-I"$root/tests/cuda/sim/include",-isystem"$nanobind",-isystem"$python"} \
  <<<"$others" || status=1
exit "$status"
