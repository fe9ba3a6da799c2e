cmake_minimum_required(VERSION 3.24)
project(precision_plugin LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(OpenMP COMPONENTS CXX)
include_directories(csrc)

nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS csrc/bind/module.cpp)
install(TARGETS _native LIBRARY DESTINATION precision_plugin/_kernels)
# NVRTC reads the kernels from beside the extension, so that both come from one build.
install(DIRECTORY csrc DESTINATION precision_plugin/_kernels FILES_MATCHING PATTERN "*.h"
        PATTERN bind EXCLUDE PATTERN cpu EXCLUDE)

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
  if(OpenMP_CXX_FOUND)
    target_link_libraries(${name} PUBLIC OpenMP::OpenMP_CXX)
  endif()
  target_link_libraries(_native PRIVATE ${name})
endfunction()

add_cpu_driver(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" AND NOT MSVC)
  add_cpu_driver(avx2 -mavx2 -mf16c)
  add_cpu_driver(avx512 -mavx512f -mf16c)
  target_compile_definitions(_native PRIVATE PP_HAS_X86)
endif()
