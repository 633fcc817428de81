#!/usr/bin/env bash
# Installs what is missing, builds the server, and runs a fleet on loopback.
# Usage: deploy/run.sh [FLAG...]; --help lists them.
set -euo pipefail
# shellcheck source-path=SCRIPTDIR source=../scripts/common.sh
source "$(dirname "$(readlink -f "$0")")/../scripts/common.sh"

install_packages "${server_packages[@]}" "${fleet_packages[@]}"
configure_here -DRECKV_BUILD_SERVER=AUTO # It may have been configured without those packages.
build reckv flexkv_bench
exec python3 "$root/deploy/fleet.py" "$@"
