find_package(nlohmann_json 3.10 REQUIRED)

add_library(AttnRuntime OBJECT Arithmetic.cpp Call.cpp CAPI.cpp Chip.cpp Counters.cpp Cubin.cpp Description.cpp
            Driver.cpp Element.cpp Kernel.cpp Npy.cpp Overlap.cpp Parameters.cpp Workspace.cpp)
set_target_properties(AttnRuntime PROPERTIES UNITY_BUILD ON)
target_compile_options(AttnRuntime PRIVATE -O2)
target_link_libraries(AttnRuntime PRIVATE nlohmann_json::nlohmann_json)

add_library(attn-runtime SHARED $<TARGET_OBJECTS:AttnRuntime>)
target_link_libraries(attn-runtime PRIVATE ${CMAKE_DL_LIBS})
target_include_directories(attn-runtime INTERFACE $<INSTALL_INTERFACE:include>)
set_target_properties(attn-runtime PROPERTIES EXPORT_NAME runtime)

include(CMakePackageConfigHelpers)
write_basic_package_version_file(attnConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(TARGETS attn-runtime EXPORT attn DESTINATION lib COMPONENT runtime)
install(EXPORT attn NAMESPACE attn:: FILE attnConfig.cmake DESTINATION lib/cmake/attn COMPONENT runtime)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/attnConfigVersion.cmake DESTINATION lib/cmake/attn COMPONENT runtime)
install(FILES ${PROJECT_SOURCE_DIR}/include/attn/attn.h DESTINATION include/attn COMPONENT runtime)
