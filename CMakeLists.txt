cmake_minimum_required(VERSION 3.24)
project(torch_detops LANGUAGES CXX)

set(TORCH_ROOT "" CACHE PATH "The torch package's folder, or a libtorch distribution")
option(DETOPS_KERNELS_ONLY "Defines only the CPU kernels' libraries, which need no torch" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
if(NOT PROJECT_IS_TOP_LEVEL)
  # Whatever the parent's build type: the kernels depend on inlining.
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-O3>")
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# A fused multiply-add changes the last bit of an IoU, and with it the result.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off;-fno-math-errno;-Wall;-Wextra>")
include_directories(csrc)

# Compiled once per instruction set, each time into a namespace of its own.
set(CPU_KERNEL_SOURCES
    csrc/cpu/class_means.cpp
    csrc/cpu/decode_boxes.cpp
    csrc/cpu/detection_accumulate.cpp
    csrc/cpu/detection_gradients.cpp
    csrc/cpu/detection_match.cpp
    csrc/cpu/detection_output.cpp
    csrc/cpu/multibox_loss.cpp
    csrc/cpu/multibox_target.cpp
    csrc/cpu/nms.cpp
    csrc/cpu/pad_targets.cpp
    csrc/cpu/suppress.cpp)

# One exponential is a long chain of dependent steps. These flags make GCC interleave several.
set_source_files_properties(csrc/cpu/multibox_loss.cpp PROPERTIES COMPILE_OPTIONS
                            "$<$<CXX_COMPILER_ID:GNU>:-fschedule-insns;-fsched-pressure>")

set(BINDING_SOURCES
    csrc/binding/backend.cpp
    csrc/binding/box_source.cpp
    csrc/binding/checks.cpp
    csrc/binding/class_means.cpp
    csrc/binding/decode_boxes.cpp
    csrc/binding/detection_metrics.cpp
    csrc/binding/detection_output.cpp
    csrc/binding/library.cpp
    csrc/binding/multibox_loss.cpp
    csrc/binding/multibox_target.cpp
    csrc/binding/nms.cpp
    csrc/binding/pad_targets.cpp)

set(CUDA_SOURCES
    csrc/cuda/decode_boxes.cu
    csrc/cuda/detection_accumulate.cu
    csrc/cuda/detection_gradients.cu
    csrc/cuda/detection_match.cu
    csrc/cuda/detection_output.cu
    csrc/cuda/device_sort.cu
    csrc/cuda/multibox_loss.cu
    csrc/cuda/multibox_target.cu
    csrc/cuda/nms.cu
    csrc/cuda/pad_targets.cu
    csrc/cuda/runtime.cu
    csrc/cuda/suppress.cu)

add_library(detops_cpu OBJECT csrc/cpu/dispatch.cpp csrc/cpu/runtime.cpp csrc/cpu/spare_blocks.cpp)
set(CPU_LIBRARIES detops_cpu)

function(add_cpu_kernels isa)
  add_library(detops_${isa} OBJECT ${CPU_KERNEL_SOURCES})
  target_compile_definitions(detops_${isa} PRIVATE DETOPS_ISA=${isa})
  target_compile_options(detops_${isa} PRIVATE ${ARGN})
  set(CPU_LIBRARIES ${CPU_LIBRARIES} detops_${isa} PARENT_SCOPE)
endfunction()

add_cpu_kernels(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(AVX2_FLAGS -mavx2 -mbmi -mbmi2 -mf16c -mpopcnt)
  add_cpu_kernels(avx2 ${AVX2_FLAGS})
  add_cpu_kernels(avx512 ${AVX2_FLAGS} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprfchw)
endif()

if(DETOPS_KERNELS_ONLY)
  return()
endif()

# conda's torch keeps its headers and libraries in the environment's prefix.
set(TORCH_PREFIXES "${TORCH_ROOT}" "${TORCH_ROOT}/../../../..")
find_path(TORCH_INCLUDE_DIR torch/csrc/stable/c/shim.h
          PATHS ${TORCH_PREFIXES} PATH_SUFFIXES include NO_DEFAULT_PATH NO_CACHE)
find_library(TORCH_CPU_LIBRARY torch_cpu
             PATHS ${TORCH_PREFIXES} PATH_SUFFIXES lib NO_DEFAULT_PATH NO_CACHE)
if(NOT TORCH_INCLUDE_DIR OR NOT TORCH_CPU_LIBRARY)
  message(FATAL_ERROR "No torch 2.10 or newer under TORCH_ROOT='${TORCH_ROOT}'")
endif()

function(link_torch_and_cpu_kernels target)
  target_include_directories(${target} SYSTEM PRIVATE "${TORCH_INCLUDE_DIR}")
  target_compile_definitions(${target} PRIVATE TORCH_TARGET_VERSION=0x020a000000000000)
  target_link_libraries(${target} PRIVATE ${CPU_LIBRARIES} "${TORCH_CPU_LIBRARY}" ${CMAKE_DL_LIBS})
  target_link_options(${target} PRIVATE "LINKER:--no-undefined" "LINKER:--exclude-libs,ALL")
endfunction()

include(cmake/cuda_toolkit.cmake)

add_library(torch_detops SHARED ${BINDING_SOURCES})
link_torch_and_cpu_kernels(torch_detops)
set_target_properties(torch_detops PROPERTIES INSTALL_RPATH "$ORIGIN/../torch/lib")
include(torch_detops/torch_detops-config.cmake)

set(CUDA_JSON null)
if(CUDA_VERSION)
  add_library(detops_cuda OBJECT ${CUDA_SOURCES})
  target_compile_options(detops_cuda PRIVATE --fmad=false -Xcompiler=-ffp-contract=off)
  set_target_properties(detops_cuda PROPERTIES CUDA_ARCHITECTURES "${CUDA_ARCHITECTURES}"
                                               CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden)
  # The CUDA runtime is linked statically, so the library also loads where there is no driver.
  set_target_properties(torch_detops PROPERTIES CUDA_RUNTIME_LIBRARY Static)
  target_link_libraries(torch_detops PRIVATE detops_cuda)
  target_sources(torch_detops PRIVATE csrc/binding/cuda_call.cpp)
  target_compile_definitions(torch_detops PRIVATE DETOPS_CUDA)
  set(CUDA_JSON "\"${CUDA_VERSION}\"")
endif()

# Python reads this even when the library will not load, to say what it was built for.
file(STRINGS "${TORCH_INCLUDE_DIR}/torch/headeronly/version.h" TORCH_VERSION_PARTS
     REGEX "#define TORCH_VERSION_(MAJOR|MINOR|PATCH) ")
string(REGEX MATCHALL "[0-9]+" TORCH_VERSION_PARTS "${TORCH_VERSION_PARTS}")
list(JOIN TORCH_VERSION_PARTS "." TORCH_VERSION)
file(CONFIGURE OUTPUT _build_info.json CONTENT [[{"torch": "@TORCH_VERSION@", "cuda": @CUDA_JSON@}]])

install(TARGETS torch_detops LIBRARY DESTINATION . COMPONENT python EXCLUDE_FROM_ALL)
install(FILES "${PROJECT_BINARY_DIR}/_build_info.json"
        DESTINATION . COMPONENT python EXCLUDE_FROM_ALL)

if(PROJECT_IS_TOP_LEVEL AND EXISTS "${PROJECT_SOURCE_DIR}/tests/simt")
  add_subdirectory(tests/simt EXCLUDE_FROM_ALL)
endif()
