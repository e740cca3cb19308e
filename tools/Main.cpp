//===- Main.cpp - The entry point of each tool ----------------------------===//

#include "attn/Tools/Tools.h"

int main(int argc, char **argv) { return ATTN_TOOL_MAIN(argc, argv); }
