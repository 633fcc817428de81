#!/usr/bin/env bash
# Trains tiny models in RecTools and torch-rechub, and compares RecKV's scores with theirs.
# Also runs the short form of examples/grocery.
# Run scripts/test_packages.sh first: this uses its wheel and its uv.
set -euo pipefail
# shellcheck source-path=SCRIPTDIR source=common.sh
source "$(dirname "$(readlink -f "$0")")/common.sh"
cd "$root"

# RecTools needs an old NumPy, so the libraries get an environment of their own.
venv=$build_dir/packages/libraries-venv
python3 -m venv --clear --without-pip "$venv"
"$build_dir/packages/venv/bin/uv" pip install -q --python "$venv" --system-certs \
  --excludes <(echo triton) "$build_dir"/wheels/*.whl \
  -r examples/grocery/requirements.txt "torch-rechub==0.9.*" pytest
"$venv/bin/pytest" -q --disable-warnings tests/libraries
