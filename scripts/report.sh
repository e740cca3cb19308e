#!/usr/bin/env bash
# Checks and times attn on this machine's GPU, and prints a report that its owner can send us.
set -uo pipefail
cd "$(dirname "$0")/.." || exit
export PYTHONPATH=python${PYTHONPATH:+:$PYTHONPATH}

nvidia-smi -L >/dev/null 2>&1 || {
  echo "The report needs an NVIDIA GPU, and nvidia-smi finds none." >&2
  exit 1
}
rm -rf build/report
mkdir -p build/report
# A step that fails is part of the report, so the others still run.
{
  nvidia-smi --query-gpu=name,compute_cap,driver_version,memory.total,power.limit --format=csv
  python -m pytest -q -m 'gpu and not emulator' --tb=line -n 4 \
    test/python/compiler/test_chips.py test/python/language/test_gallery.py
  python -m bench chips chips_backward -o build/report
} 2>&1 | tee build/report/report.txt
echo "The report is in build/report. Please attach its files to an issue."
