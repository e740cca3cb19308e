file(GLOB_RECURSE sources CONFIGURE_DEPENDS
     CAPI/*.cpp Conversion/*.cpp Dialect/*.cpp Frontend/*.cpp Interpreter/*.cpp Target/*.cpp
     Tools/*.cpp)
add_library(AttnCompiler OBJECT ${sources})
add_dependencies(AttnCompiler attn-generated)
target_precompile_headers(AttnCompiler PRIVATE Precompiled.h)
target_link_libraries(AttnCompiler PUBLIC
  MLIRArithToLLVM MLIRBuiltinToLLVMIRTranslation MLIRControlFlowToLLVM MLIRLLVMIRTransforms
  MLIRLLVMToLLVMIRTranslation MLIRMathDialect MLIRNVVMToLLVM MLIRNVVMToLLVMIRTranslation MLIROptLib
  MLIRSCFToControlFlow MLIRTransforms
  LLVMFrontendOpenMP LLVMNVPTXCodeGen LLVMNVPTXDesc LLVMNVPTXInfo LLVMPasses)
target_compile_definitions(AttnCompiler PRIVATE ATTN_TOOLCHAIN_BIN="${ATTN_TOOLCHAIN_BIN}")

# One library holds the compiler, the runtime and the tools.
add_library(attn SHARED $<TARGET_OBJECTS:AttnRuntime>)
target_link_libraries(attn PRIVATE AttnCompiler ${CMAKE_DL_LIBS})
target_link_options(attn PRIVATE -Wl,--version-script=${CMAKE_CURRENT_SOURCE_DIR}/CAPI/Exports.map)
if(NOT ATTN_FUZZERS)
  target_link_options(attn PRIVATE -Wl,--no-undefined)
endif()
set_target_properties(attn PROPERTIES BUILD_RPATH "$ORIGIN")
install(TARGETS attn DESTINATION lib COMPONENT compiler)

if(ATTN_EMULATOR)
  add_subdirectory(Emulator)
endif()
