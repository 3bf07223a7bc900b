#!/bin/sh
# Runs the C++ tests, and the backend on the simulated GPU, under ASan with UBSan, and under TSan.
set -eu
cd "$(dirname "$0")/.."
# Now, or a stale package would be installed from a sanitizer's build.
make --silent "${VENV:-.venv}/.package"
for sanitizer in ${1:-address,undefined thread}; do
  export BUILD=build/${sanitizer%,*}
  cmake -S . -B "$BUILD" -G Ninja --log-level=WARNING -DADASUM_TESTS=ON -DADASUM_SANITIZER="$sanitizer"
  cmake --build "$BUILD" --parallel "$(nproc)" --target core_tests
  # TSan cannot follow the fibers that stand in for CUDA's threads.
  [ "$sanitizer" = thread ] && skip='~[kernels]~[report]' runtimes=libtsan.so ||
    skip= runtimes='libasan.so libubsan.so'
  # It needs a predictable address space.
  setarch -R "$BUILD/test/cpp/core_tests" $skip

  # Ranks are forked and killed, so reports go to files. Python and torch are not instrumented.
  reports=$(mktemp -d)
  export ASAN_OPTIONS="log_path=$reports/report detect_leaks=0 alloc_dealloc_mismatch=0"
  export UBSAN_OPTIONS="log_path=$reports/report"
  export TSAN_OPTIONS="log_path=$reports/report die_after_fork=0 report_thread_leaks=0 \
    ignore_noninstrumented_modules=1 suppressions=$PWD/test/tsan-suppressions.txt"
  preload="$(for each in $runtimes libstdc++.so; do c++ -print-file-name=$each; done | xargs)"
  tools/on-simulated-gpu sh -c 'exec setarch -R env LD_PRELOAD="$0 $LD_PRELOAD" "$@"' "$preload" \
    pytest -q test/python/gpu/test_waiting.py test/python/gpu/test_failures.py \
    test/python/gpu/test_other_groups.py \
    -k 'not raises_exits and not foreseen'
  if grep -rs -A30 -e ERROR: -e 'WARNING: Thread' -e 'runtime error' "$reports"; then
    exit 1
  fi
  unset ASAN_OPTIONS UBSAN_OPTIONS TSAN_OPTIONS
done
