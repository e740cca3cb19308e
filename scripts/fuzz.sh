#!/usr/bin/env bash
# Runs the three fuzzers at once for so many seconds. Inputs that fail land in build-fuzz.
set -euo pipefail
cd "$(dirname "$0")/../build-fuzz"

mkdir -p corpus/{source,cubin,npy}
cp ../examples/*.attn corpus/source
cp ../test/Formats/*.cubin corpus/cubin
printf "\x93NUMPY\x01\x00\x3b\x00%s\n%024d" "{'descr': '<f4', 'fortran_order': False, 'shape': (2, 3),}" 0 >corpus/npy/seed
# LLVM's packaged libraries are not sanitized, so they neither undo nor respect manual poisoning.
export ASAN_OPTIONS=allow_user_poisoning=0:detect_container_overflow=0
jobs=()
for target in source cubin npy; do
  bin/fuzz-$target -max_total_time="$1" -timeout=25 corpus/$target 2>$target.log &
  jobs+=($!)
done
status=0
for job in "${jobs[@]}"; do wait "$job" || status=1; done
tail -n 2 source.log cubin.log npy.log
exit $status
