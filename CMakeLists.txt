# Builds the CPU kernels. pip runs this through scikit-build-core; see pyproject.toml.
cmake_minimum_required(VERSION 3.18...3.31)
project(headrace LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(SOURCES gpu_worker/engine/backends/csrc)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

option(SANITIZE "Build for AddressSanitizer, as `make sanitize` does" OFF)
set(OPTIMISE -O3)
if(SANITIZE)
  set(OPTIMISE -Og)  # Higher levels unroll the tiles, which then take minutes to instrument.
  add_compile_options(-fsanitize=address -g1)
  add_link_options(-fsanitize=address)
endif()

nanobind_add_module(_cpu_kernels NOMINSIZE ${SOURCES}/module.cpp ${SOURCES}/team.cpp)
target_link_libraries(_cpu_kernels PRIVATE Threads::Threads)

function(add_instruction_set name)
  add_library(${name} OBJECT ${SOURCES}/kernels.cpp)
  target_compile_definitions(${name} PRIVATE INSTRUCTION_SET=${name})
  target_compile_options(${name} PRIVATE
    ${OPTIMISE} -Wall -Wextra -ffp-contract=fast -fno-math-errno ${ARGN})
  target_link_libraries(_cpu_kernels PRIVATE ${name})
endfunction()

add_instruction_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(AVX2 -mavx2 -mfma)
  set(AVX512 ${AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_instruction_set(avx2 ${AVX2})
  add_instruction_set(avx2_vnni ${AVX2} -mavxvnni)
  add_instruction_set(avx512 ${AVX512})
  add_instruction_set(avx512_vnni ${AVX512} -mavx512vnni)
  add_instruction_set(avx512_bf16 ${AVX512} -mavx512vnni -mavx512bf16)
  add_instruction_set(avx512_winograd ${AVX512} -mavx512vnni -mavx512bf16 -DWINOGRAD)
  add_instruction_set(amx ${AVX512} -mavx512vnni -mavx512bf16 -mamx-tile -mamx-bf16 -mamx-int8)
endif()

install(TARGETS _cpu_kernels LIBRARY DESTINATION gpu_worker/engine/backends)
