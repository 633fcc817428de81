# shellcheck shell=bash
# Sourced by the other scripts. Nothing here writes to stdout, reads stdin or changes directory, so
# a program's output stays clean and a relative path keeps its meaning.

root=$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")
build_dir=$root/build

# What the build needs, by Debian 12's names.
build_packages=(
  g++ cmake ninja-build pkg-config libabsl-dev liburing-dev libxxhash-dev libhwy-dev libcli11-dev
  nlohmann-json3-dev libyaml-cpp-dev libgtest-dev libgmock-dev libbenchmark-dev libhiredis-dev
  libssl-dev zlib1g-dev libsimdjson-dev libnuma-dev libcurl4-openssl-dev
)
# What `reckv serve` needs besides.
server_packages=(libgrpc++-dev libprotobuf-dev protobuf-compiler libboost-dev)
# shellcheck disable=SC2034 # What deploy/run.sh needs besides both.
fleet_packages=(haproxy prometheus python3)
# shellcheck disable=SC2034 # What lint.sh needs besides both.
lint_packages=(git clang clang-format clang-tidy-22 shellcheck python3-dev python3-venv)

say() { echo "${0##*/}: $*" >&2; }
have() { command -v "$1" >/dev/null; }

# quietly LABEL COMMAND... runs it with its output on stderr. If the script has set `log_file`, the
# output goes there, and stderr gets only a build's progress and a failure's last lines.
quietly() {
  local label=$1
  shift
  if [[ -z ${log_file:-} ]]; then
    "$@" </dev/null >&2
  elif ! NINJA_STATUS='[%f/%t] ' "$@" </dev/null 2>&1 | tee -a "$log_file" | show_progress "$label"; then
    tail -n 30 "$log_file" >&2
    say "$label failed; all of its output is in $log_file"
    return 1
  fi
}

# show_progress LABEL reads Ninja's output. On a terminal it rewrites one line, and elsewhere it
# prints one for each quarter of the steps.
show_progress() {
  local line step steps quarter=-1 start=$SECONDS
  while IFS= read -r line; do
    [[ $line =~ ^\[([0-9]+)/([1-9][0-9]*)\] ]] || continue
    step=${BASH_REMATCH[1]} steps=${BASH_REMATCH[2]}
    if [[ -t 2 ]]; then
      printf '\r%s: %s, step %d of %d, %d s ' "${0##*/}" "$1" "$step" "$steps" $((SECONDS - start)) >&2
    elif ((4 * step / steps > quarter)); then
      say "$1, step $step of $steps"
    fi
    quarter=$((4 * step / steps))
  done
  if [[ -t 2 ]] && ((quarter >= 0)); then echo >&2; fi
}

# install_packages NAME... installs those that are missing. Without apt it only names them.
install_packages() {
  if ! have apt-get || ! have dpkg-query; then
    say "no apt here; if something is missing, install your system's equivalents of: $*"
    return 0
  fi
  local package missing=() as_root=()
  for package in "$@"; do
    if [[ $(dpkg-query -W -f='${Status}\n' "$package" 2>/dev/null) != *" ok installed"* ]]; then
      missing+=("$package")
    fi
  done
  ((${#missing[@]} > 0)) || return 0

  if [[ -n ${log_file:-} ]] && ((${#missing[@]} > 3)); then
    say "installing ${#missing[@]} packages with apt"
  else
    say "installing ${missing[*]}"
  fi
  if ((EUID != 0)); then as_root=(sudo); fi
  local apt=("${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -q -o DPkg::Lock::Timeout=120)
  if ((EUID == 0)) || { have sudo && sudo true; }; then
    # One unreachable source fails the update, though the packages may come from another.
    quietly "apt-get update" "${apt[@]}" update || true
    quietly installing "${apt[@]}" install -y --no-install-recommends "${missing[@]}" && return 0
  fi
  say "cannot install packages; as root, run: apt-get update && apt-get install ${missing[*]}"
  return 1
}

# Prints how many compilers to run at once: one for each core, as far as each can have a GiB. A
# container finds its own limits at the top of /sys/fs/cgroup.
job_count() {
  cat /proc/meminfo /sys/fs/cgroup/{cpu.max,memory.max,memory/memory.limit_in_bytes} 2>/dev/null |
    awk -v jobs="$(nproc)" 'function at_most(limit) { if (limit < jobs) jobs = limit }
      /^MemAvailable:/  { at_most($2 / 2^20) } # In KiB.
      /^[0-9]+$/        { at_most($1 / 2^30) } # A memory limit, in bytes.
      /^[0-9]+ [0-9]+$/ { at_most($1 / $2) }   # A CPU quota and its period.
      END               { print (jobs < 1 ? 1 : int(jobs)) }' || true # Some of the files are absent.
}

# Prints the best kernels that this processor runs, and its GPUs, as a value for RECKV_ONLY_FOR.
this_machine() {
  local machine=portable capabilities capability
  case $(grep -m 1 '^flags' /proc/cpuinfo || true) in
    *avx512vl*) machine=AVX3 ;;
    *avx2*) machine=AVX2 ;;
    *sse4_2*) machine=SSE4 ;;
  esac
  capabilities=$(timeout 20 nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null </dev/null |
    grep -xE '[0-9]+\.[0-9]' | tr -d . | sort -nu || true)
  for capability in $capabilities; do
    if ((capability >= 80)); then machine+=";sm_$capability"; fi # The kernels need no less.
  done
  # A container may have a GPU without nvidia-smi.
  if [[ -z $capabilities && (-e /dev/nvidiactl || -e /dev/dxg) ]]; then machine+=";sm_unknown"; fi
  echo "$machine"
}

# A checkout that was moved or copied has a build tree that points at the old place.
is_configured() {
  grep -qsxF "CMAKE_HOME_DIRECTORY:INTERNAL=$root" "$build_dir/CMakeCache.txt" &&
    [[ -e $build_dir/build.ninja || -e $build_dir/Makefile ]]
}

# Prints the one machine that the configured tree is for, or nothing if it is for any.
configured_machine() { sed -n 's/^RECKV_ONLY_FOR:[A-Z]*=//p' "$build_dir/CMakeCache.txt"; }

# configure_for MACHINE [CMAKE_FLAG...] installs what is missing and makes build/ ready. MACHINE is
# the value of RECKV_ONLY_FOR. A tree that is already configured keeps its other settings.
configure_for() {
  local machine=$1
  shift
  install_packages "${build_packages[@]}"
  if ! have cmake; then
    say "cmake is missing; install CMake 3.25 or later"
    return 1
  fi
  if ! is_configured; then
    say "configuring $build_dir"
    quietly configuring cmake -S "$root" --preset release --fresh -DRECKV_ONLY_FOR="$machine" "$@"
  elif (($# > 0)) || [[ $(configured_machine) != "$machine" ]]; then
    quietly configuring cmake -S "$root" -B "$build_dir" -DRECKV_ONLY_FOR="$machine" "$@"
  fi
}

# configure [CMAKE_FLAG...] does so for any machine.
configure() { configure_for "" "$@"; }

# configure_here [CMAKE_FLAG...] does so for this machine alone, which builds soonest. From here on
# the tools' output goes to a log.
configure_here() {
  log_file=$build_dir/setup.log
  mkdir -p "$build_dir"
  : >"$log_file"
  # A tree for any machine is left so, because narrowing it would compile its kernels again.
  if is_configured && [[ -z $(configured_machine) ]]; then
    configure "$@"
  else
    configure_for "$(this_machine)" "$@"
  fi
}

# configure_all [CMAKE_FLAG...] is configure with the server, unless the tree or a flag turns it off.
configure_all() {
  if [[ $* != *RECKV_BUILD_SERVER=OFF* ]] &&
    ! grep -qsx 'RECKV_BUILD_SERVER:.*=OFF' "$build_dir/CMakeCache.txt"; then
    install_packages "${server_packages[@]}"
    # A tree that was configured without them must look again.
    if grep -qs '^RECKV_.*-NOTFOUND$' "$build_dir/CMakeCache.txt"; then
      set -- -DRECKV_BUILD_SERVER=AUTO "$@"
    fi
  fi
  configure "$@"
}

# build TARGET...
build() {
  quietly building cmake --build "$build_dir" \
    --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(job_count)}" --target "$@"
}
