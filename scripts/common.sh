# shellcheck shell=bash
# Sourced by the other scripts. Nothing here writes to stdout, reads stdin or changes directory, so
# a program's output stays clean and a relative path keeps its meaning.

root=$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")
build_dir=$root/build

# What the build needs, by Debian 12's names.
build_packages=(
  g++ cmake ninja-build pkg-config libabsl-dev liburing-dev libxxhash-dev libhwy-dev libcli11-dev
  nlohmann-json3-dev libyaml-cpp-dev libgtest-dev libgmock-dev libbenchmark-dev libopenblas-dev
  libhiredis-dev
)

say() { echo "${0##*/}: $*" >&2; }
have() { command -v "$1" >/dev/null; }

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

  say "installing ${missing[*]}"
  if ((EUID != 0)); then as_root=(sudo); fi
  local apt=("${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -q -o DPkg::Lock::Timeout=120)
  if ((EUID == 0)) || { have sudo && sudo true; }; then
    # One unreachable source fails the update, though the packages may come from another.
    "${apt[@]}" update </dev/null >&2 || true
    "${apt[@]}" install -y --no-install-recommends "${missing[@]}" </dev/null >&2 && return 0
  fi
  say "cannot install packages; as root, run: apt-get update && apt-get install ${missing[*]}"
  return 1
}

# Prints how many compilers to run at once: one for each core, as far as each can have a GiB.
job_count() {
  local jobs memory_gib limit_file limit quota period
  jobs=$(nproc)
  if read -r quota period 2>/dev/null </sys/fs/cgroup/cpu.max && [[ $quota != max ]]; then
    quota=$(((quota + period - 1) / period))
    jobs=$((quota < jobs ? quota : jobs))
  fi
  memory_gib=$(awk '/^MemAvailable:/ { print int($2 / 1048576) }' /proc/meminfo)
  for limit_file in /sys/fs/cgroup/memory.max /sys/fs/cgroup/memory/memory.limit_in_bytes; do
    if read -r limit 2>/dev/null <"$limit_file" && [[ $limit != max ]]; then
      memory_gib=$((limit >> 30 < memory_gib ? limit >> 30 : memory_gib))
    fi
  done
  jobs=$((memory_gib < jobs ? memory_gib : jobs))
  echo $((jobs > 0 ? jobs : 1))
}

# configure [CMAKE_FLAG...] installs what is missing and makes build/ ready. A tree that is already
# configured keeps its settings.
configure() {
  install_packages "${build_packages[@]}"
  if ! have cmake; then
    say "cmake is missing; install CMake 3.25 or later"
    return 1
  fi
  # A checkout that was moved or copied has a build tree that points at the old place.
  if ! grep -qsxF "CMAKE_HOME_DIRECTORY:INTERNAL=$root" "$build_dir/CMakeCache.txt" ||
    [[ ! -e $build_dir/build.ninja && ! -e $build_dir/Makefile ]]; then
    cmake -S "$root" --preset release --fresh "$@" </dev/null >&2
  elif (($# > 0)); then
    cmake -S "$root" -B "$build_dir" "$@" </dev/null >&2
  fi
}

# build TARGET...
build() {
  cmake --build "$build_dir" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(job_count)}" \
    --target "$@" </dev/null >&2
}
