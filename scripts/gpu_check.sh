#!/usr/bin/env bash
# Checks RecKV on a real GPU, which need not be in the machine that builds it.
#
#   scripts/gpu_check.sh [--python PYTHON] [CMAKE_FLAG...]             builds build/reckv-gpu-check.tar.gz
#   reckv-gpu-check/gpu_check.sh [PART...] [--out FOLDER] [FLAG...]    runs it, once unpacked
#
# The parts are tests, sanitizers, python, hits, load, stages and peers; with none named, all run.
# After each step it updates report.txt, which is Markdown and short enough for a bug report, and
# adds the step's output to log.txt. Both keep earlier runs. The flags go to every flexkv_bench.
set -euo pipefail
here=$(dirname "$(readlink -f "$0")")

make_bundle() {
  # shellcheck source-path=SCRIPTDIR source=common.sh
  source "$here/common.sh"
  # The package in the bundle works only under this version of Python.
  local python=python3 venv
  if [[ ${1:-} == --python ]]; then
    python=${2:?--python needs a program, such as python3.12}
    shift 2
  fi
  install_packages python3-dev python3-venv
  venv=$build_dir/gpu-check-$("$python" -c 'import sys; print(sys.implementation.cache_tag)')
  "$venv/bin/pip" --version &>/dev/null || "$python" -m venv --clear "$venv"
  "$venv/bin/pip" install -q --disable-pip-version-check "nanobind>=3.1,<4" >&2
  configure -DRECKV_CUDA=ON -DRECKV_BUILD_PYTHON=ON -DPython_EXECUTABLE="$venv/bin/python" "$@"
  build flexkv_bench reckv cuda_test cuda_ceilings _native

  local bundle=$build_dir/reckv-gpu-check
  rm -rf "$bundle"
  mkdir -p "$bundle"/{bin,lib,python,tests}
  cp "$build_dir"/bin/{flexkv_bench,reckv} "$build_dir"/tests/bin/cuda_{test,ceilings} "$bundle/bin"
  cp -rL "$build_dir/python/reckv" "$bundle/python"
  local binaries
  mapfile -t binaries < <(find "$bundle" -type f \( -path '*/bin/*' -o -name '*.so' \))
  strip "${binaries[@]}"
  # The C and C++ runtimes stay behind, because NVIDIA's libraries and Python need the machine's own.
  ldd "${binaries[@]}" |
    awk '$2 == "=>" && $1 !~ /^lib(c|m|dl|rt|resolv|pthread|gcc_s|stdc\+\+)\.so/ { print $3 }' |
    sort -u | xargs -r cp -L -t "$bundle/lib"
  cp -r "$root"/tests/{conftest.py,data,python,libraries} "$bundle/tests"
  ln -s tests/data/models "$bundle/models"
  cp "$here"/{gpu_check.sh,*.py} "$bundle"
  echo "RecKV $(git -C "$root" describe --always --dirty 2>/dev/null || true), compiled by CUDA" \
    "$(sed -n 's/^set(CMAKE_CUDA_COMPILER_VERSION "\(.*\)")/\1/p' "$build_dir"/CMakeFiles/*/CMakeCUDACompiler.cmake)" \
    "for $(sed -n 's/^CMAKE_CUDA_ARCHITECTURES:.*=//p' "$build_dir/CMakeCache.txt")" >"$bundle/version"
  tar -C "$build_dir" --exclude __pycache__ -czf "$bundle.tar.gz" reckv-gpu-check

  local mib=$(($(stat -c %s "$bundle.tar.gz") >> 20))
  if ((mib >= 50)); then
    say "the bundle takes $mib MiB, over its limit of 50; build for fewer CMAKE_CUDA_ARCHITECTURES"
    return 1
  fi
  say "made $bundle.tar.gz ($mib MiB); on a machine with a GPU, unpack it and run its gpu_check.sh"
}

summary=()
details=''
failures=0

# step NAME SECONDS SHOWN COMMAND... If it passes, the report gets the lines of its output that SHOWN,
# a script for sed -n, prints. If not, it gets the last 30. It leaves the command's `status`.
step() {
  local name=$1 limit=$2 shown=$3 start=$SECONDS outcome=passed
  status=0
  shift 3
  say "$name"
  printf '\n==== %s\n$ %s\n' "$name" "$*" >>"$out/log.txt"
  timeout --kill-after=1 "$limit" "$@" </dev/null 2>&1 | tee -a "$out/log.txt" >step.txt || status=$?
  local passed skipped excerpt
  passed=$(sed -n 's/^\[  PASSED  \] \([0-9]*\) .*/\1/p' step.txt)
  skipped=$(sed -n 's/^\[  SKIPPED \] \([0-9]*\) test.*/\1/p' step.txt)
  if [[ -n $passed ]]; then outcome="$passed tests passed, ${skipped:-0} skipped"; fi
  excerpt=$(sed -n "$shown" step.txt)
  if ((status != 0)); then
    failures=$((failures + 1))
    excerpt=$(tail -n 30 step.txt)
    outcome="**failed** with status $status"
    if ((status == 124 || status == 137)); then outcome="**failed**: it was stopped"; fi
  fi
  summary+=("| $name | $outcome | $((SECONDS - start)) |")
  if [[ -n $excerpt ]]; then details+=$(printf '$ %s\n%s\n' "$*" "$excerpt" | section "$name")$'\n'; fi
  write_report
}

skip() {
  summary+=("| $1 | skipped: $2 | |")
  write_report
}

# section TITLE quotes its input.
section() {
  printf '\n### %s\n\n````\n' "$1"
  cut -c 1-250
  printf '````\n'
}

describe_machine() {
  cat version
  echo "$(date -u '+%F %T UTC'), $(uname -srm), $(sed -n 's/^PRETTY_NAME=//p' /etc/os-release)"
  echo "$(nproc) cores of $(sed -n '/^model name/{s/.*: //p;q}' /proc/cpuinfo)"
  timeout 20 nvidia-smi --format=csv \
    --query-gpu=name,driver_version,memory.total,compute_cap,pcie.link.gen.max,pcie.link.width.max 2>&1 || true
}

write_report() {
  report=$(
    echo "## RecKV GPU check: $failures steps failed, in $SECONDS s"
    section "Machine" <<<"$machine"
    printf '\n| Step | Outcome | Seconds |\n| --- | --- | --- |\n'
    printf '%s\n' "${summary[@]}"
    printf '%s' "$details"
  )
  report=${report//"$here"/.}
  echo "$earlier$report" >"$out/report.txt"
}

gtest=(bin/cuda_test --gtest_brief=1)
table='/^Device/p; /^scenario/,/^$/p'

part_tests() { step "kernels, goldens, tiers, codecs and the engine" 120 '/^largest/p' "${gtest[@]}"; }

part_sanitizers() {
  local sanitizer
  if ! sanitizer=$(PATH=$PATH:/usr/local/cuda/bin command -v compute-sanitizer); then
    skip "memcheck and racecheck" "compute-sanitizer is not installed"
    return
  fi
  # The tests provoke errors from the API on purpose, and check every result themselves.
  local sanitize=("$sanitizer" --error-exitcode 1 --report-api-errors no)
  step "memcheck" 60 '' "${sanitize[@]}" --tool memcheck "${gtest[@]}" \
    --gtest_filter='Attention.*:GpuModel.AnyShape*:*EveryTier*/cuda'
  step "racecheck" 60 '' "${sanitize[@]}" --tool racecheck "${gtest[@]}" --gtest_filter='Attention.*'
}

# The targets on an H100 are 0.6 ms for gpu_hit and 1.5 ms for no_cache. That of cpu_hit is 1.15 times
# the larger of gpu_hit and the bus's time for 64 MiB.
part_hits() {
  local bench=(bin/flexkv_bench --device cuda --warmup-iters 5 --only-onboard) codec
  step "hits" 40 "$table" "${bench[@]}" --timed-iters 50 --restore load,auto "${flags[@]}"
  step "hits without graphs" 15 "$table" "${bench[@]}" --timed-iters 50 --disable-cudagraph \
    --scenarios no_cache,gpu_hit,cpu_hit "${flags[@]}"
  for codec in inputs inputs_int8 int8; do
    step "hits from $codec" 15 "$table" "${bench[@]}" --timed-iters 50 --offload-codec "$codec" \
      --restore load,auto --scenarios no_cache,cpu_hit "${flags[@]}"
  done
  step "sweep" 80 "$table" "${bench[@]}" --history-len 256,1024,4096 --batch-size 1,8 \
    --restore auto --scenarios no_cache,gpu_hit,cpu_hit "${flags[@]}"
}

part_load() {
  local bench=(bin/flexkv_bench --device cuda --restore auto --gpu-cache-gb 4 --cpu-cache-gb 10)
  local users=population=200,prompt_tokens=2048
  step "a workload from three threads" 30 '/^Traffic/,/^Checked/p' "${bench[@]}" --concurrency 3 \
    --data "$users,samples=2000" "${flags[@]}"
  step "the engine over two tiers" 90 "/^Traffic/,\$p" "${bench[@]}" --slo-ms 10 \
    --data "$users,samples=1500" --warmup-requests 500 "${flags[@]}"
}

# python_step NAME SECONDS SHOWN ARGUMENT...
python_step() {
  if [[ -z ${python_works:-} ]]; then
    python_works=no
    local probe='import reckv, safetensors, torch; assert torch.cuda.is_available()'
    if timeout 60 python3 -c "$probe" 2>>"$out/log.txt"; then python_works=yes; fi
  fi
  if [[ $python_works == yes ]]; then
    step "${@:1:3}" python3 "${@:4}"
  else
    skip "$1" "python3 did not import reckv, safetensors and a torch that sees a GPU; see log.txt"
  fi
}

part_python() {
  local pytest=(-m pytest -q --tb=short --disable-warnings --continue-on-collection-errors --device=cuda)
  python_step "the Python package" 120 "\$p" "${pytest[@]}" tests/python
  if python3 -c 'import rectools, torch_rechub' 2>/dev/null; then
    python_step "other libraries' models" 120 "\$p" "${pytest[@]}" tests/libraries
  else
    skip "other libraries' models" "RecTools and torch-rechub are not installed"
  fi
}

part_stages() { python_step "each kernel's time" 120 '/ us\b\|loads/p' gpu_stages.py; }
part_peers() {
  local peers=(torch_peer.py --device cuda --engines all --warmup-iters 3)
  python_step "peers" 120 '/^{/!p' "${peers[@]}" --batch-size 1,8,32
  python_step "peers in fp32" 60 '/^{/!p' "${peers[@]}" --dtype fp32
}

run_checks() {
  local all=(tests sanitizers python hits load stages peers) parts=() part
  flags=() out=$here
  for (( ; $# > 0; )); do
    if [[ $1 == --out && $# -gt 1 ]]; then
      out=$(readlink -m "$2")
      shift
    elif [[ $1 == -* || ${#flags[@]} -gt 0 ]]; then
      flags+=("$1")
    elif [[ " ${all[*]} " == *" $1 "* ]]; then
      parts+=("$1")
    else
      say "there is no part $1; name some of: ${all[*]}"
      exit 2
    fi
    shift
  done
  if ((${#parts[@]} == 0)); then parts=("${all[@]}"); fi
  mkdir -p "$out"
  earlier=''
  if [[ -s $out/report.txt ]]; then earlier=$(<"$out/report.txt")$'\n\n'; fi
  cd "$here"
  export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$here/lib
  export PYTHONPATH=$here/python${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
  machine=$(describe_machine)

  # The tests would skip without a GPU, and so pass. This does not.
  step "the bus and the linears" 60 p bin/cuda_ceilings
  if ((status == 3)); then
    skip "all the rest" "no GPU works"
  else
    for part in "${parts[@]}"; do "part_$part"; done
  fi
  echo "$report"
  ((failures == 0))
}

if [[ -e $here/common.sh ]]; then
  make_bundle "$@"
else
  say() { echo "gpu_check.sh: $*" >&2; }
  run_checks "$@"
fi
