#!/usr/bin/env bash
# Compiles the first example, checks it and times it.
set -euo pipefail
cd "$(dirname "$0")/.."

build/bin/attn-translate examples/attention.attn --emit=cubin -o build/attention.cubin
echo "Compiled examples/attention.attn to build/attention.cubin."
capability=$(nvidia-smi -i 0 --query-gpu=compute_cap --format=csv,noheader 2>/dev/null) || capability=0
if ((${capability%.*} >= 8)); then
  build/bin/attn-run build/attention.cubin --shape B=2,H=16,G=16,M=8192,N=8192 --check
else
  echo "There is no GPU of sm_80 or newer here, so nothing is timed. A small shape runs on the CPU"
  echo "interpreter, and the GPU code runs on the emulator."
  for options in --device=interpreter "--device=emulator --check"; do
    # shellcheck disable=SC2086
    build/bin/attn-run build/attention.cubin --shape B=1,H=2,G=1,M=300,N=500 $options
  done
fi
