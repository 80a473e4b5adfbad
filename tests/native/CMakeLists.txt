cmake_minimum_required(VERSION 3.21)
project(kernel_server LANGUAGES CXX)

set(MLX_COMMIT_BASELINE_ONLY ON)
add_subdirectory(../../csrc csrc)
target_precompile_headers(simd_baseline PRIVATE ../../csrc/simd/vector.h)
add_executable(server server.cpp)
target_link_libraries(server PRIVATE kernels)
