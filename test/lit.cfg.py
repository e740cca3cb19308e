# ruff: noqa: F821 (lit defines `config`)
import os
import shutil
from pathlib import Path

import lit.formats

root = Path(__file__).resolve().parents[1]
config.name = "attn"
config.test_format = lit.formats.ShTest()
config.suffixes = [".attn", ".mlir", ".test"]
config.test_source_root = str(root / "test")
config.test_exec_root = str(root / "build" / "lit")
config.substitutions.append(("%examples", str(root / "examples")))

# conda-forge keeps FileCheck in libexec.
utilities = Path(shutil.which("mlir-tblgen") or "/usr/bin/.").parents[1] / "libexec" / "llvm"
folders = [root / "build" / "bin", utilities, os.environ["PATH"]]
config.environment["PATH"] = os.pathsep.join(map(str, folders))
config.excludes = ["Inputs", "Formats"]
# The tools would otherwise compile for this machine's GPU.
config.environment["CUDA_VISIBLE_DEVICES"] = ""
