# Finds LLVM and MLIR 22, and makes their static libraries usable.

find_package(MLIR CONFIG HINTS /usr/lib/llvm-22/lib/cmake/mlir)
if(NOT MLIR_FOUND)
  message(FATAL_ERROR "Building attn needs LLVM and MLIR 22. scripts/setup.sh installs them.")
endif()
if(NOT LLVM_VERSION_MAJOR EQUAL 22)
  message(FATAL_ERROR "attn needs LLVM and MLIR 22, but found ${LLVM_VERSION} in ${MLIR_DIR}")
endif()
include_directories(SYSTEM ${MLIR_INCLUDE_DIRS} ${LLVM_INCLUDE_DIRS} ${PROJECT_BINARY_DIR}/include)

# Packaged archives name the shared LLVM and MLIR as dependencies, which would add 250 MB. LLVM's
# archives take that place, since GNU ld needs each archive after those that use it.
foreach(target IN LISTS MLIR_EXPORTED_TARGETS)
  get_target_property(libraries ${target} INTERFACE_LINK_LIBRARIES)
  if(libraries)
    list(REMOVE_ITEM libraries MLIR)
    list(TRANSFORM libraries REPLACE "^LLVM$" "LLVMFrontendOpenMP;LLVMPasses;LLVMSupport")
    set_target_properties(${target} PROPERTIES INTERFACE_LINK_LIBRARIES "${libraries}")
  endif()
endforeach()

# attn_tablegen(<input.td> <output> <mlir-tblgen flags>...) appends the output to `generated`.
function(attn_tablegen input output)
  set(path ${CMAKE_CURRENT_BINARY_DIR}/${output})
  get_filename_component(folder ${path} DIRECTORY)
  file(MAKE_DIRECTORY ${folder})
  list(TRANSFORM MLIR_INCLUDE_DIRS PREPEND -I OUTPUT_VARIABLE includes)
  add_custom_command(
    OUTPUT ${path}
    COMMAND mlir-tblgen ${ARGN} ${includes} -I${PROJECT_SOURCE_DIR}/include
            ${CMAKE_CURRENT_SOURCE_DIR}/${input} --write-if-changed -o ${path} -d ${path}.d
    DEPENDS ${input}
    DEPFILE ${path}.d)
  set(generated ${generated} ${path} PARENT_SCOPE)
endfunction()
