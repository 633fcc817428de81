#!/usr/bin/env bash
# Installs what is missing, and serves a month of grocery shopping; docs/example.md explains it.
# Usage: examples/grocery/run.sh [FLAG...]; --help lists them.
set -euo pipefail
# shellcheck source-path=SCRIPTDIR source=../../scripts/common.sh
source "$(dirname "$(readlink -f "$0")")/../../scripts/common.sh"

install_packages haproxy python3-venv
wheels=$build_dir/wheels
if compgen -G "$wheels/*.whl" >/dev/null; then
  say "using the RecKV in $wheels; remove that folder to build it again"
else
  "$root/scripts/wheel.sh" "$wheels"
fi

venv=$build_dir/grocery-venv
"$venv/bin/pip" --version &>/dev/null || python3 -m venv --clear "$venv"
say "installing RecTools and the log in $venv"
# uv unpacks PyTorch several times sooner than pip does. Triton is only for PyTorch's compiler.
"$venv/bin/pip" install -q --disable-pip-version-check "uv>=0.13"
"$venv/bin/uv" pip install -q --python "$venv" --system-certs --excludes <(echo triton) \
  --reinstall-package reckv "$wheels"/*.whl -r "$root/examples/grocery/requirements.txt"
PYTHONPATH=$root/deploy exec "$venv/bin/python" "$root/examples/grocery/month.py" "$@"
