# Warnings, optimisation and sanitizers.

add_compile_options(-Wall -Wextra -Wno-unused-parameter -Wno-missing-field-initializers -Wno-missing-braces
                    -ffunction-sections -fdata-sections)
add_compile_definitions(ATTN_VERSION="${PROJECT_VERSION}")
add_link_options(-Wl,--gc-sections -Wl,--as-needed)

# Most time goes to LLVM's own libraries, so -O1 with assertions costs little and builds fast.
if(NOT CMAKE_BUILD_TYPE)
  add_compile_options(-O1)
endif()

if(CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  add_link_options("$<IF:$<BOOL:$<TARGET_PROPERTY:ATTN_GNU_LD>>,-fuse-ld=bfd,-fuse-ld=lld;LINKER:--icf=all>")
endif()

if(ATTN_FUZZERS)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize=vptr,function -fno-sanitize-recover=all)
  add_compile_options(${sanitizers} -fsanitize=fuzzer-no-link -gline-tables-only)
  add_link_options(${sanitizers})
endif()
