//===- Tools.h - The tools' main functions ----------------------*- C++ -*-===//
//
// They live in the one shared library, so that LLVM is linked only once.
//
//===----------------------------------------------------------------------===//

#ifndef ATTN_TOOLS_TOOLS_H
#define ATTN_TOOLS_TOOLS_H

#include "attn/attn.h"

extern "C" {
ATTN_API int attnOptMain(int argc, char **argv);
ATTN_API int attnTranslateMain(int argc, char **argv);
ATTN_API int attnRunMain(int argc, char **argv);
}

#endif // ATTN_TOOLS_TOOLS_H
