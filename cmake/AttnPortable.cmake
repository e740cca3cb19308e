# Links what the wheel holds so that it needs only an old glibc and zlib.

set(ATTN_SYSROOT "" CACHE PATH "An older glibc to link against")

find_library(ATTN_STATIC_ZSTD libzstd.a)
if(ATTN_STATIC_ZSTD AND TARGET zstd::libzstd_shared)
  get_target_property(libraries LLVMSupport INTERFACE_LINK_LIBRARIES)
  list(TRANSFORM libraries REPLACE "^zstd::libzstd_shared$" ${ATTN_STATIC_ZSTD})
  set_target_properties(LLVMSupport PROPERTIES INTERFACE_LINK_LIBRARIES "${libraries}")
endif()

function(attn_make_portable target)
  if(NOT ATTN_FUZZERS)
    target_link_options(${target} PRIVATE -static-libstdc++)
    # Only the newest shared one converts halves.
    target_link_libraries(${target} PRIVATE -lgcc)
  endif()
  if(ATTN_SYSROOT)
    # The compiler's own libraries are not in the sysroot.
    execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=libgcc.a OUTPUT_VARIABLE libgcc)
    execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=libgcc_s.so.1 OUTPUT_VARIABLE unwinder)
    get_filename_component(gcc "${libgcc}" DIRECTORY)
    get_filename_component(system "${unwinder}" DIRECTORY)
    target_link_options(${target} PRIVATE --sysroot=${ATTN_SYSROOT} --gcc-install-dir=${gcc} -pthread
                        -B${ATTN_SYSROOT}/usr/lib64 -L${ATTN_SYSROOT}/usr/lib64 -L${system} -Wl,--allow-shlib-undefined)
  endif()
endfunction()
