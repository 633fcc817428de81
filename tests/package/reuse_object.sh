#!/usr/bin/env bash
# A compiler launcher that lets each package test do all but compile RecKV again. It copies the
# object from the up-to-date tree in RECKV_BUILT, or else compiles it once, into RECKV_OBJECTS.
set -euo pipefail

object=
previous=
for word in "$@"; do
  if [[ $previous == -o ]]; then object=$word; fi
  previous=$word
done
# Its name within RecKV's own tree, wherever a project has put that and pip has put nanobind.
name=${object#reckv/}
name=${name#_deps/reckv-build/}
name=${name/nanobind-static.dir\/*\/nanobind\//nanobind-static.dir/}
# The tests' own programs and CMake's probes lie at the top of their trees.
if [[ $name != */CMakeFiles/* ]]; then exec "$@"; fi

# A unity object keeps its name whichever files it holds. Its source, beside it, lists them.
members() { { grep -so '[^/]*"$' "${1%.o}" || true; } | cksum; }
kept=$RECKV_OBJECTS/$(members "$object")/$name
built=$RECKV_BUILT/$name

if [[ -e $kept ]]; then exec cp "$kept" "$object"; fi
# Nothing keeps the bindings in that tree up to date.
if [[ -e $built && $name != *python/* && $(members "$built") == "$(members "$object")" ]]; then
  exec cp "$built" "$object"
fi
"$@"
install -D -m 644 "$object" "$kept"
