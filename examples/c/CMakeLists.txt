# Builds against an installed runtime: cmake -S . -B build -DCMAKE_PREFIX_PATH=PREFIX
cmake_minimum_required(VERSION 3.22)
project(launch LANGUAGES C)

find_package(attn REQUIRED)
find_package(CUDAToolkit REQUIRED)
foreach(example launch serve)
  add_executable(${example} ${example}.c)
  target_link_libraries(${example} PRIVATE attn::runtime CUDA::cudart_static)
endforeach()
