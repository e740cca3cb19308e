#!/usr/bin/env bash
# Installs what is missing, and says so. `setup.sh build` is enough to compile;
# `setup.sh test` adds the test tools. All but Debian's packages goes into .toolchain.
set -euo pipefail
cd "$(dirname "$0")/.."
toolchain=$PWD/.toolchain
export PATH=$toolchain/conda/bin:/usr/lib/llvm-22/bin:$PATH:${CUDA_HOME:-/usr/local/cuda}/bin

has() { command -v "$1" >/dev/null; }

from_conda() {
  local manager action=create prefix=${into:-$toolchain/conda}
  manager=$(command -v micromamba mamba conda | head -n1) || true
  if [[ -z $manager ]]; then
    echo "setup: $* must come from conda-forge; install micromamba, mamba or conda first" >&2
    return 1
  fi
  echo "setup: installing from conda-forge into $prefix: $*"
  [[ -d $prefix/conda-meta ]] && action=install
  "$manager" $action --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "$@"
}

from_debian() {
  local missing=() sudo=() package
  has apt-get || return 1
  for package in "$@"; do
    [[ $(dpkg-query -W -f='${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  ((EUID == 0)) || sudo=(sudo -n)
  "${sudo[@]}" apt-get update -qq || return 1
  echo "setup: installing with apt-get: ${missing[*]}"
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "${missing[@]}" >/dev/null
}

if [[ ! -d $toolchain/conda/lib/cmake/mlir ]]; then
  from_debian cmake ninja-build clang-22 lld-22 llvm-22-dev llvm-22-tools libmlir-22-dev mlir-22-tools \
    clang-format-22 clang-tidy-22 libclang-rt-22-dev nlohmann-json3-dev libzstd-dev zlib1g-dev ||
    from_conda cmake ninja clangxx=22 clang-tools=22 lld=22 llvmdev=22 mlir=22 lit nlohmann_json zlib zstd
fi
[[ $(ptxas --version 2>/dev/null) == *"release 13."* ]] || from_conda cuda-nvcc-tools=13.0
[[ ${1:-build} == test ]] || exit 0

has nvdisasm || from_conda cuda-nvdisasm=13.0
[[ -d $toolchain/glibc ]] || into=$toolchain/glibc from_conda sysroot_linux-64=2.28 ||
  echo "setup: without an older glibc, the wheel will need 2.34"
if [[ ! -x $toolchain/python/bin/pip ]]; then
  # A PyTorch that is installed already is used as it is.
  python3 -m venv --system-site-packages "$toolchain/python" 2>/dev/null ||
    { from_debian python3-venv && python3 -m venv --system-site-packages "$toolchain/python"; }
fi
packages=(attn-gym==0.0.17 auditwheel expecttest jax mypy==1.19.* numpy onnx patchelf pytest pytest-xdist ruff==0.14.*
  scikit-build-core torch transformers)
if [[ $(cat "$toolchain/python/installed" 2>/dev/null) != "${packages[*]}" ]]; then
  echo "setup: installing with pip into $toolchain/python: ${packages[*]}"
  "$toolchain/python/bin/pip" install --quiet --disable-pip-version-check --no-compile "${packages[@]}"
  echo "${packages[*]}" >"$toolchain/python/installed"
fi
