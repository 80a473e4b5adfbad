# Builds what it can. Without _primitive the kernels run eagerly; without _simd, pure MLX serves.
cmake_minimum_required(VERSION 3.21)
project(mlx_commit LANGUAGES NONE)

option(MLX_COMMIT_STRICT "Fail unless both native modules build" OFF)
if(MLX_COMMIT_STRICT)
  set(problem FATAL_ERROR)
else()
  set(problem WARNING)
endif()

# CMake cannot mark a target as allowed to fail, so such a one is built by the install step.
function(install_module name)
  if(MLX_COMMIT_STRICT)
    install(TARGETS ${name} LIBRARY DESTINATION mlx_commit)
  else()
    set_target_properties(${name} PROPERTIES EXCLUDE_FROM_ALL ON)
    install(CODE "execute_process(COMMAND [[${CMAKE_COMMAND}]] --build [[${CMAKE_BINARY_DIR}]]
                                          --config $<CONFIG> --target ${name})")
    install(TARGETS ${name} LIBRARY DESTINATION mlx_commit OPTIONAL)
  endif()
endfunction()

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(${problem} "The native CPU backend needs a C++20 compiler.")
  return()
endif()
enable_language(CXX)

find_package(Python 3.11 COMPONENTS Interpreter Development.Module)
if(NOT "cxx_std_20" IN_LIST CMAKE_CXX_COMPILE_FEATURES OR NOT Python_FOUND)
  message(${problem} "The native CPU backend needs a C++20 compiler and Python's headers.")
  return()
endif()
execute_process(
  COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_DIR
  OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

add_subdirectory(csrc EXCLUDE_FROM_ALL)

nanobind_add_module(_simd NB_STATIC NB_DOMAIN mlx_commit csrc/simd_module.cpp)
target_link_libraries(_simd PRIVATE kernels)
install_module(_simd)

# MLX's own CMake package is not used: in the CUDA wheels it asks for the CUDA toolkit and cuDNN.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import mlx.core as mx, os; print(mx.__version__, os.path.dirname(mx.__file__), sep=';')"
  OUTPUT_VARIABLE mlx_facts
  OUTPUT_STRIP_TRAILING_WHITESPACE)
if(NOT mlx_facts)
  message(${problem} "The lazy CPU primitive needs an MLX that can be imported.")
  return()
endif()
list(GET mlx_facts 0 mlx_version)
list(GET mlx_facts 1 mlx_root)

nanobind_add_module(_primitive NB_STATIC NOMINSIZE NB_DOMAIN mlx csrc/primitive_module.cpp)
target_include_directories(_primitive SYSTEM PRIVATE "${mlx_root}/include")
target_link_libraries(_primitive PRIVATE runtime
                      "${mlx_root}/lib/libmlx${CMAKE_SHARED_LIBRARY_SUFFIX}")
# Linux finds libmlx by its name once MLX is imported. macOS looks for @rpath/libmlx.dylib.
if(APPLE)
  set_target_properties(_primitive PROPERTIES INSTALL_RPATH "@loader_path/../mlx/lib")
endif()
install_module(_primitive)

# Read before the primitive is loaded, because loading it under another MLX can hang.
file(WRITE "${CMAKE_BINARY_DIR}/_primitive_target.py" "MLX_VERSION = \"${mlx_version}\"\n")
install(FILES "${CMAKE_BINARY_DIR}/_primitive_target.py" DESTINATION mlx_commit)
