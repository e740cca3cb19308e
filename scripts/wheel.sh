#!/usr/bin/env bash
# Builds dist/*.whl, installs it away from the checkout and tries it there.
set -euo pipefail
cd "$(dirname "$0")/.."
unset PYTHONPATH
checkout=$PWD
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

glibc=$checkout/.toolchain/glibc/x86_64-conda-linux-gnu/sysroot
platform=manylinux_2_34_x86_64
if [[ -d $glibc ]]; then
  platform=manylinux_2_28_x86_64
  cmake -B build -DATTN_SYSROOT="$glibc" >/dev/null
  cmake --build build
fi

# The wheel is made from the build that the tests run on, so nothing compiles twice.
python -m pip wheel --quiet --no-deps --no-build-isolation --wheel-dir "$scratch" . \
  --config-settings build-dir="$scratch/build" --config-settings cmake.define.ATTN_PREBUILT="$checkout/build"
rm -f dist/attn-*.whl
auditwheel repair --plat $platform --only-plat --wheel-dir dist "$scratch"/attn-*.whl 2>"$scratch/log" ||
  { cat "$scratch/log" && false; }
wheel=$(ls "$checkout"/dist/attn-*.whl)
(($(stat -c %s "$wheel") < 40000000))

cd "$scratch"
python -m venv fresh
fresh/bin/pip install --quiet --disable-pip-version-check "$wheel" numpy
# With no toolkit in sight, ptxas and nvdisasm can only come from NVIDIA's wheels.
export PATH=$scratch/fresh/bin:/usr/bin:/bin CUDA_HOME=$scratch
attn-translate "$checkout/examples/attention.attn" -o attention.cubin
attn-translate "$checkout/examples/attention.attn" | attn-opt --attn-pipeline -o /dev/null
# That ptxas is the newest. The inner loops are shaped for an older one, and must suit it too.
for width in 64 128 256; do
  attn-translate "$checkout/examples/attention.attn" -D D=$width --explain >explained 2>warned
  grep -q HGMMA explained
  grep -q '^spills: 0 bytes' explained
  [[ ! -s warned ]] || { cat warned && false; }
done
attn-run attention.cubin --device=interpreter --shape B=1,H=1,G=1,M=9,N=9
python -c '
import attn, numpy
q, k, v = numpy.random.randn(3, 1, 2, 50, 64).astype("float16")
assert (attn.custom_attention_forward(q, k, v)[:, :, 0] == v[:, :, 0]).all()
assert attn.load(attn.gallery / "window.attn").check(q, k, v, 9)["backward"]
print("the wheel works from", attn.__path__[0])'
