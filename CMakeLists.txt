cmake_minimum_required(VERSION 3.24)
project(precision_plugin LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
include_directories(csrc)
if(MSVC)
  # The kernels are many small template functions, which generic lambdas choose with `if constexpr`.
  add_compile_options(/bigobj /Zc:lambda)
endif()

nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS csrc/bind/module.cpp)
install(TARGETS _native LIBRARY DESTINATION precision_plugin/_kernels)
# NVRTC reads the kernels from beside the extension, so that both come from one build.
install(DIRECTORY csrc DESTINATION precision_plugin/_kernels FILES_MATCHING PATTERN "*.h"
        PATTERN bind EXCLUDE PATTERN cpu EXCLUDE)

# The kernels must run on the OpenMP runtime that torch has loaded before them. A second one would have threads of its
# own, and on macOS it would abort the process. On Linux, both ask for libgomp.so.1, and so get the same file.
add_library(openmp INTERFACE)
if(APPLE AND CMAKE_CXX_COMPILER_ID MATCHES "Clang")
  # No runtime is linked. Its functions are found in torch's when the extension is imported.
  target_compile_options(openmp INTERFACE "SHELL:-Xclang -fopenmp")
  target_link_options(openmp INTERFACE "LINKER:-undefined,dynamic_lookup")
elseif(MSVC AND PP_OPENMP_LIBRARY)
  # This names the import library of Intel's runtime, which torch brings, and which can stand in for Microsoft's.
  cmake_path(ABSOLUTE_PATH PP_OPENMP_LIBRARY)
  target_compile_options(openmp INTERFACE /openmp)
  target_link_options(openmp INTERFACE /NODEFAULTLIB:vcomp)
  target_link_libraries(openmp INTERFACE "${PP_OPENMP_LIBRARY}")
else()
  find_package(OpenMP COMPONENTS CXX)
  target_link_libraries(openmp INTERFACE $<TARGET_NAME_IF_EXISTS:OpenMP::OpenMP_CXX>)
endif()

function(add_cpu_driver name)
  add_library(${name} OBJECT csrc/cpu/driver.cpp)
  target_compile_definitions(${name} PRIVATE PP_DRIVER=${name})
  if(NOT MSVC)
    # Without contraction, every instruction set rounds alike.
    target_compile_options(${name} PRIVATE -ffp-contract=off -fno-math-errno -fno-strict-aliasing ${ARGN})
  endif()
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND ARGN)
    # Moves the tests of a tensor's settings out of the long loops, which gains a tenth with 8-bit moments.
    target_compile_options(${name} PRIVATE --param=max-unswitch-insns=400)
  endif()
  target_link_libraries(${name} PUBLIC openmp)
  target_link_libraries(_native PRIVATE ${name})
endfunction()

add_cpu_driver(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" AND NOT MSVC)
  add_cpu_driver(avx2 -mavx2 -mf16c)
  add_cpu_driver(avx512 -mavx512f -mf16c)
  target_compile_definitions(_native PRIVATE PP_HAS_X86)
endif()
