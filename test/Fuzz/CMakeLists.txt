# Always compiled, so that they cannot rot, but linked only with ATTN_FUZZERS.
add_library(AttnFuzzers OBJECT Cubin.cpp Npy.cpp Source.cpp)
add_dependencies(AttnFuzzers attn-generated)
if(NOT ATTN_FUZZERS)
  return()
endif()

add_executable(fuzz-source Source.cpp)
target_link_libraries(fuzz-source PRIVATE AttnFrontend)
add_executable(fuzz-cubin Cubin.cpp $<TARGET_OBJECTS:AttnRuntime>)
add_executable(fuzz-npy Npy.cpp $<TARGET_OBJECTS:AttnRuntime>)
foreach(target fuzz-source fuzz-cubin fuzz-npy)
  target_link_options(${target} PRIVATE -fsanitize=fuzzer)
endforeach()
