#!/usr/bin/env bash
# Runs every kernel under compute-sanitizer's three tools at once. Arguments choose ops.
set -u
cd "$(dirname "$0")/.."
# One allocation for each buffer, so that an access past its end is seen.
export XLA_PYTHON_CLIENT_ALLOCATOR=platform
# XLA's autotuner reads memory that nothing wrote.
export XLA_FLAGS="${XLA_FLAGS:-} --xla_gpu_autotune_level=0"

sanitize() {
  local tool=$1 filter=(--kernel-name kns=jax_ops)
  shift
  # initcheck has to see what XLA's kernels write.
  [ "$tool" = initcheck ] && filter=()
  compute-sanitizer --tool "$tool" "${filter[@]}" --target-processes application-only --error-exitcode 1 \
    --report-api-errors no --print-limit 20 \
    "${PYTHON:-python}" -m tests.paths "$@" 2>&1 | sed -u "s/^/$tool: /"
  return "${PIPESTATUS[0]}"
}

jobs=()
for tool in memcheck racecheck initcheck; do
  sanitize "$tool" "$@" &
  jobs+=($!)
done
status=0
for job in "${jobs[@]}"; do wait "$job" || status=1; done
exit "$status"
