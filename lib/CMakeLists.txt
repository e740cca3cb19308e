# One library for each folder. Each names the floors below it, and no others.

# Precompiled once, for all of them.
file(GENERATE OUTPUT Empty.cpp CONTENT "")
add_library(AttnHeaders OBJECT ${CMAKE_CURRENT_BINARY_DIR}/Empty.cpp)
add_dependencies(AttnHeaders attn-generated)
target_precompile_headers(AttnHeaders PRIVATE Precompiled.h)

# attn_library(<name> <folder> <libraries>...)
# The files of a folder compile as one, so that the compiler and clang-tidy go through MLIR's
# templates once for all of them. Their private names must therefore differ.
function(attn_library name folder)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  foreach(source IN LISTS sources)
    cmake_path(GET source PARENT_PATH parent)
    cmake_path(GET parent FILENAME group)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
  add_library(${name} STATIC ${sources})
  set_target_properties(${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  target_precompile_headers(${name} REUSE_FROM AttnHeaders)
  target_link_libraries(${name} PUBLIC ${ARGN})
endfunction()

attn_library(AttnIR Dialect/Attn/IR MLIRMathDialect MLIRSCFDialect MLIRTransformUtils LLVMCore LLVMSupport)
attn_library(HopperIR Dialect/Hopper/IR AttnIR)
attn_library(AttnAnalysis Dialect/Attn/Analysis AttnIR)
attn_library(AttnTransforms Dialect/Attn/Transforms AttnAnalysis MLIRTransforms)
attn_library(HopperTransforms Dialect/Hopper/Transforms HopperIR AttnTransforms)
attn_library(AttnFormats Formats HopperIR MLIRParser)
attn_library(AttnFrontend Frontend AttnIR)
attn_library(AttnGradient Gradient AttnTransforms)
attn_library(AttnConversion Conversion AttnTransforms HopperTransforms
  MLIRArithToLLVM MLIRControlFlowToLLVM MLIRNVVMToLLVM MLIRSCFToControlFlow)
attn_library(AttnInterpreter Interpreter AttnTransforms AttnFormats)
attn_library(AttnTarget Target AttnConversion AttnFormats AttnFrontend AttnGradient
  MLIRBuiltinToLLVMIRTranslation MLIRLLVMIRTransforms MLIRLLVMToLLVMIRTranslation
  MLIRNVVMToLLVMIRTranslation
  LLVMFrontendOpenMP LLVMNVPTXCodeGen LLVMNVPTXDesc LLVMNVPTXInfo LLVMObject LLVMPasses)
attn_library(AttnTools Tools AttnInterpreter AttnTarget MLIROptLib)
attn_library(AttnCAPI CAPI AttnInterpreter AttnTarget)
file(CONFIGURE OUTPUT Toolchain.h CONTENT "#define ATTN_TOOLCHAIN_BIN \"${ATTN_TOOLCHAIN_BIN}\"\n")
target_include_directories(AttnTarget PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
# Any program may import what the examples share.
set(common ${PROJECT_SOURCE_DIR}/examples/common.attn)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${common})
file(READ ${common} source)
file(CONFIGURE OUTPUT Common.h CONTENT "constexpr char kCommonSource[] = R\"attn(@source@)attn\";\n" @ONLY)
target_include_directories(AttnFrontend PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
install(DIRECTORY ${PROJECT_SOURCE_DIR}/examples/ DESTINATION gallery COMPONENT compiler
        FILES_MATCHING PATTERN "*.attn" PATTERN c EXCLUDE PATTERN distributed EXCLUDE PATTERN python EXCLUDE)

# One shared library holds the compiler, the runtime and the tools.
function(attn_shared_library name)
  add_library(${name} SHARED ${ARGN}
    $<TARGET_OBJECTS:AttnRuntime> $<TARGET_OBJECTS:AttnTools> $<TARGET_OBJECTS:AttnCAPI>)
  target_link_libraries(${name} PRIVATE AttnTools ${CMAKE_DL_LIBS})
  target_link_options(${name} PRIVATE -Wl,--version-script=${CMAKE_CURRENT_SOURCE_DIR}/CAPI/Exports.map)
  if(NOT ATTN_FUZZERS)
    target_link_options(${name} PRIVATE -Wl,--no-undefined)
  endif()
endfunction()
attn_shared_library(attn)
# A build with g++ links with GNU ld, which is stricter about order. `make lint` tries that.
attn_shared_library(attn-gnu-ld EXCLUDE_FROM_ALL)
set_target_properties(attn-gnu-ld PROPERTIES ATTN_GNU_LD ON)
if(CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  # A library that uses one above it is an error.
  target_link_options(attn PRIVATE -Wl,--warn-backrefs,--fatal-warnings
                      "-Wl,--warn-backrefs-exclude=*libLLVM*" "-Wl,--warn-backrefs-exclude=*libMLIR*")
endif()
attn_make_portable(attn)
attn_make_portable(attn-runtime)
target_sources(attn-runtime PRIVATE CAPI/OldGlibc.cpp)
target_link_options(attn-runtime PRIVATE -Wl,--exclude-libs,ALL)
set_target_properties(attn PROPERTIES BUILD_RPATH "$ORIGIN")
install(TARGETS attn DESTINATION lib COMPONENT compiler)

if(ATTN_EMULATOR)
  add_subdirectory(Emulator)
endif()
