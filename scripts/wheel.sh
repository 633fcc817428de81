#!/usr/bin/env bash
# Builds a wheel that carries its shared libraries, and so installs without the build's packages.
# Usage: scripts/wheel.sh [FOLDER [PIP_FLAG...]]. The folder is dist/ unless you name one.
set -euo pipefail
# shellcheck source-path=SCRIPTDIR source=common.sh
source "$(dirname "$(readlink -f "$0")")/common.sh"

folder=${1:-$root/dist}
install_packages "${build_packages[@]}" "${server_packages[@]}" python3-dev python3-venv
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
python3 -m venv "$work/venv"
export PATH=$work/venv/bin:$PATH
export CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$(job_count)}
pip install -q --disable-pip-version-check "auditwheel>=6.1" patchelf

say "building the wheel"
pip wheel -q --disable-pip-version-check --no-deps --wheel-dir "$work" "${@:2}" "$root"
log_file=$work/repair.log
quietly "adding its libraries" auditwheel repair --wheel-dir "$work/repaired" "$work"/*.whl
mkdir -p "$folder"
for wheel in "$work"/repaired/*.whl; do
  mv "$wheel" "$folder"
  say "made $folder/${wheel##*/}"
done
