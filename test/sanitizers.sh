#!/bin/sh
# Runs the C++ tests under ASan with UBSan, and under TSan.
set -eu
cd "$(dirname "$0")/.."
torch=$(python -c 'import importlib.util as u; print(u.find_spec("torch").submodule_search_locations[0])')
for sanitizer in ${1:-address,undefined thread}; do
  build=build/${sanitizer%,*}
  cmake -S . -B "$build" -G Ninja --log-level=WARNING -DADASUM_TESTS=ON -DADASUM_TORCH_DIR="$torch" \
    -DCMAKE_CXX_FLAGS="-O1 -g1 -fsanitize=$sanitizer -fno-sanitize-recover=all"
  cmake --build "$build" --parallel "$(nproc)" --target core_tests stream_tests
  # TSan cannot follow the fibers that stand in for CUDA's threads. The [race] test races on purpose.
  [ "$sanitizer" = thread ] && skip='~[kernels]~[report]' || skip=
  # TSan needs a predictable address space, and cannot see the barriers of torch's OpenMP.
  setarch -R "$build/test/cpp/core_tests" $skip
  OMP_NUM_THREADS=1 setarch -R "$build/test/cpp/stream_tests" '~[race]'
done
