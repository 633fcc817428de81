#!/usr/bin/env bash
# Checks RecKV on a real GPU, which need not be in the machine that builds it.
#
#   scripts/gpu_check.sh                     builds build/reckv-gpu-check.tar.gz
#   reckv-gpu-check/gpu_check.sh [FLAG...]   from the unpacked bundle, runs it
#
# It writes report.txt, in Markdown and short enough for a bug report, and all output to log.txt.
# The flags go to every run of flexkv_bench. The time limits of the steps add up to under 8 minutes.
set -euo pipefail
here=$(dirname "$(readlink -f "$0")")

make_bundle() {
  # shellcheck source-path=SCRIPTDIR source=common.sh
  source "$here/common.sh"
  configure -DRECKV_CUDA=ON
  build flexkv_bench cuda_test cuda_ceilings

  local bundle=$build_dir/reckv-gpu-check
  rm -rf "$bundle"
  mkdir -p "$bundle"/{bin,lib}
  cp "$build_dir"/bin/flexkv_bench "$build_dir"/tests/bin/{cuda_test,cuda_ceilings} "$bundle/bin"
  strip "$bundle"/bin/*
  # The C and C++ runtimes stay behind, because NVIDIA's libraries and Python need the machine's own.
  ldd "$bundle"/bin/* |
    awk '$2 == "=>" && $1 !~ /^lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+)\.so/ { print $3 }' |
    sort -u | xargs -r cp -L -t "$bundle/lib"
  cp -r "$root/tests/data/models" "$here"/{gpu_check.sh,torch_peer.py,torch_model.py,peer_engines.py} "$bundle"
  echo "RecKV $(git -C "$root" describe --always --dirty 2>/dev/null || true), compiled by CUDA" \
    "$(sed -n 's/^set(CMAKE_CUDA_COMPILER_VERSION "\(.*\)")/\1/p' "$build_dir"/CMakeFiles/*/CMakeCUDACompiler.cmake)" \
    "for $(sed -n 's/^CMAKE_CUDA_ARCHITECTURES:.*=//p' "$build_dir/CMakeCache.txt")" >"$bundle/version"
  tar -C "$build_dir" -czf "$bundle.tar.gz" reckv-gpu-check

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
# a script for sed -n, prints. If not, it gets the last 30.
step() {
  local name=$1 limit=$2 shown=$3 status=0 start=$SECONDS outcome=passed
  shift 3
  say "$name"
  timeout --kill-after=1 "$limit" "$@" </dev/null >step.txt 2>&1 || status=$?
  { printf '\n==== %s\n$ %s\n' "$name" "$*" && cat step.txt; } >>log.txt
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
  rm step.txt
}

skip() { summary+=("| $1 | skipped: $2 | |"); }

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
  timeout 5 nvidia-smi --format=csv \
    --query-gpu=name,driver_version,memory.total,compute_cap,pcie.link.gen.max,pcie.link.width.max 2>&1 || true
}

# Sets the medians of hits.csv beside the targets, which are for an H100 and fail nothing.
compare_with_targets() {
  [[ -s hits.csv && -s ceilings.txt ]] || return 0
  awk -F, -v bus="$(awk '/^upload.*contiguous/ { print $6 }' ceilings.txt)" '
    # A quoted cell, such as "cuda:0,1", may hold a comma.
    { gsub(/"[^"]*"/, "") }
    NR == 1 { for (i = 1; i <= NF; ++i) column[$i] = i; next }
    $column["restore"] != "auto" { ms[$column["scenario"]] = $column["p50_ms"] }
    function show(name, target) {
      if (!(name in ms)) return
      verdict = ms[name] <= target ? "met" : "missed"
      printf "%-8s %9.3f ms, target %.3f: %s\n", name, ms[name], target, verdict
    }
    END {
      show("no_cache", 1.5)
      show("gpu_hit", 0.6)
      show("cpu_hit", 1.15 * (ms["gpu_hit"] > bus + 0 ? ms["gpu_hit"] : bus))
    }' hits.csv | section 'Against the targets for an H100'
}

run_checks() {
  rm -f hits.csv ceilings.txt log.txt
  # The tests would skip without a GPU, and so pass. This does not.
  step "bus and GEMM ceilings" 20 p bash -o pipefail -c 'bin/cuda_ceilings | tee ceilings.txt'
  if [[ ! -s ceilings.txt ]]; then
    skip "all the rest" "no GPU works"
    return
  fi

  local tests=(bin/cuda_test --gtest_brief=1)
  local variants='*Variant*:*Stack*' codecs='*Inputs*:*Codec*' engine='*Engine*' application='Application.*'
  step "kernels, goldens and tiers" 55 '' "${tests[@]}" \
    --gtest_filter="-$variants:$codecs:$engine:$application"
  step "model variants" 20 '' "${tests[@]}" --gtest_filter="$variants"
  step "codecs" 20 '' "${tests[@]}" --gtest_filter="$codecs"
  step "the engine" 15 '' "${tests[@]}" --gtest_filter="$engine"
  step "a capture beside a running cache" 10 '' "${tests[@]}" --gtest_filter="$application"

  local sanitizer
  if sanitizer=$(PATH=$PATH:/usr/local/cuda/bin command -v compute-sanitizer); then
    # The tests provoke errors from the API on purpose, and check every result themselves.
    local sanitize=("$sanitizer" --error-exitcode 1 --report-api-errors no)
    step "memcheck" 50 '' "${sanitize[@]}" --tool memcheck "${tests[@]}" \
      --gtest_filter='Attention.*:GpuModel.AnyShape*:*EveryTier*/cuda'
    step "racecheck" 40 '' "${sanitize[@]}" --tool racecheck "${tests[@]}" --gtest_filter='Attention.*'
  else
    skip "memcheck and racecheck" "compute-sanitizer is not installed"
  fi

  local bench=(bin/flexkv_bench --device cuda --warmup-iters 3)
  local hit=(--only-onboard --history-len 1024 --timed-iters 50) codec
  local table='/^Device/p; /^scenario/,/^$/p'
  step "hits" 25 "$table" "${bench[@]}" "${hit[@]}" --csv hits.csv "$@"
  step "hits without graphs" 15 "$table" "${bench[@]}" "${hit[@]}" --disable-cudagraph \
    --scenarios no_cache,gpu_hit,cpu_hit "$@"
  for codec in inputs inputs_int8 int8; do
    step "hits from $codec" 15 "$table" "${bench[@]}" "${hit[@]}" --offload-codec "$codec" \
      --scenarios no_cache,cpu_hit,ssd_hit "$@"
  done
  step "sweep" 70 "$table" "${bench[@]}" --history-len 256,1024,4096 --batch-size 1,4 --timed-iters 5 "$@"
  step "a workload from three threads" 20 '/^Traffic/,/^Checked/p' bin/flexkv_bench --device cuda --concurrency 3 \
    --data population=50,samples=500,prompt_tokens=1024 "$@"

  # Python needs the machine's libraries, and not the bundle's.
  local python=(env LD_LIBRARY_PATH="$machine_libraries" python3)
  local probe='import safetensors, torch; assert torch.cuda.is_available()'
  if timeout 20 "${python[@]}" -c "$probe" 2>>log.txt; then
    step "PyTorch peer" 35 '1,30p' "${python[@]}" torch_peer.py --device cuda --warmup-iters 3 \
      --golden-model models/context
  else
    skip "PyTorch peer" "python3 did not import safetensors and a torch that sees a GPU; see log.txt"
  fi
}

write_report() {
  echo "## RecKV GPU check: $failures steps failed, in $SECONDS s"
  describe_machine | section "Machine"
  printf '\n| Step | Outcome | Seconds |\n| --- | --- | --- |\n'
  printf '%s\n' "${summary[@]}"
  compare_with_targets
  printf '%s' "$details"
}

if [[ -e $here/common.sh ]]; then
  if (($# > 0)); then
    echo "gpu_check.sh: $1 is for the copy in the bundle; making the bundle takes no arguments" >&2
    exit 2
  fi
  make_bundle
else
  cd "$here"
  machine_libraries=${LD_LIBRARY_PATH:-}
  export LD_LIBRARY_PATH=$here/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
  say() { echo "gpu_check.sh: $*" >&2; }
  run_checks "$@"
  report=$(write_report)
  echo "${report//"$here"/.}" | tee report.txt
  ((failures == 0))
fi
