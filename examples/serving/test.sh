#!/usr/bin/env bash
# Tests the served example. Installs PyTriton into the virtual environment, which must have reckv.
# Usage: examples/serving/test.sh VIRTUAL_ENVIRONMENT
set -euo pipefail
here=$(dirname "$(readlink -f "$0")")
# shellcheck source-path=SCRIPTDIR source=../../scripts/common.sh
source "$here/../../scripts/common.sh"

if (($# != 1)) || ! "$1/bin/python" -c 'import reckv' 2>/dev/null; then
  say "give one argument: a virtual environment in which reckv is installed"
  exit 2
fi
install_packages redis-server "libpython$("$1/bin/python" -c 'import sys; print("%d.%d" % sys.version_info[:2])')"
"$1/bin/python" -m pip install --quiet "uv>=0.13"
"$1/bin/uv" pip install --quiet --python "$1" --system-certs -r "$here/requirements.txt"
# Triton starts a Python of its own, which must be this one and not the system's.
libraries=$("$1/bin/python" -c 'import sysconfig; print(sysconfig.get_config_var("LIBDIR"))')
export LD_LIBRARY_PATH=$libraries${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
PATH=$(readlink -f "$1")/bin:$PATH exec python "$here/test_replicas.py"
