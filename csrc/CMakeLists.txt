# The SIMD kernels and their runtime, as static libraries that need neither Python nor MLX.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
find_package(Threads REQUIRED)

add_library(runtime STATIC runtime.cpp thread_pool.cpp)
target_include_directories(runtime PUBLIC .)
target_compile_features(runtime PUBLIC cxx_std_20)
target_link_libraries(runtime PUBLIC Threads::Threads)

add_library(kernels STATIC instruction_sets.cpp)
target_link_libraries(kernels PUBLIC runtime)

file(GLOB simd_sources CONFIGURE_DEPENDS simd/*.cpp)

# Compiles the one source again, with the given flags, into the namespace `name`.
function(add_instruction_set name)
  add_library(simd_${name} OBJECT ${simd_sources})
  target_compile_definitions(simd_${name} PRIVATE MLX_COMMIT_ISA=${name})
  target_compile_options(simd_${name} PRIVATE -ffp-contract=off -fno-math-errno -Wall -Wno-psabi ${ARGN})
  target_sources(kernels PRIVATE $<TARGET_OBJECTS:simd_${name}>)
endfunction()

add_instruction_set(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" AND NOT MLX_COMMIT_BASELINE_ONLY)
  set(avx2_flags -mavx2 -mfma -mf16c -mpopcnt)
  add_instruction_set(avx2 ${avx2_flags})
  # GCC 12 warns of the deliberately undefined values in its own AVX-512 header.
  add_instruction_set(avx512 ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl
                      -Wno-uninitialized $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
  target_compile_definitions(kernels PRIVATE MLX_COMMIT_X86_BUILDS=1)
endif()
