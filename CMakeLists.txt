cmake_minimum_required(VERSION 3.21)
project(mlx_commit LANGUAGES CXX)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

add_subdirectory(csrc)

nanobind_add_module(_simd NB_STATIC NB_DOMAIN mlx_commit csrc/simd_module.cpp)
target_link_libraries(_simd PRIVATE kernels)
install(TARGETS _simd LIBRARY DESTINATION mlx_commit)

# MLX's own CMake package is not used: in the CUDA wheels it asks for the CUDA toolkit and cuDNN.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import mlx.core as mx, os; print(mx.__version__, os.path.dirname(mx.__file__), sep=';')"
  OUTPUT_VARIABLE mlx_facts
  OUTPUT_STRIP_TRAILING_WHITESPACE
  COMMAND_ERROR_IS_FATAL ANY)
list(GET mlx_facts 0 mlx_version)
list(GET mlx_facts 1 mlx_root)

nanobind_add_module(_primitive NB_STATIC NB_DOMAIN mlx csrc/primitive_module.cpp)
target_include_directories(_primitive SYSTEM PRIVATE "${mlx_root}/include")
target_link_libraries(_primitive PRIVATE runtime "${mlx_root}/lib/libmlx${CMAKE_SHARED_LIBRARY_SUFFIX}")
if(APPLE)
  set_target_properties(_primitive PROPERTIES INSTALL_RPATH "@loader_path/../mlx/lib")
endif()
install(TARGETS _primitive LIBRARY DESTINATION mlx_commit)

# Read before the primitive is loaded, because loading it under another MLX can hang.
file(WRITE "${CMAKE_BINARY_DIR}/_primitive_target.py" "MLX_VERSION = \"${mlx_version}\"\n")
install(FILES "${CMAKE_BINARY_DIR}/_primitive_target.py" DESTINATION mlx_commit)
