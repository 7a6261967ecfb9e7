cmake_minimum_required(VERSION 3.18...3.31)
project(treadle LANGUAGES C CXX)

if(WIN32)
  message(FATAL_ERROR "Treadle does not support Windows: its core uses POSIX threads.")
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(Threads REQUIRED)

# The core never sees Python's headers, so streams, graphs and foreign runtimes can call it from any thread.
file(GLOB core_sources CONFIGURE_DEPENDS native/src/core/*.cpp native/src/cpu/*.cpp native/src/cuda/*.cpp)
add_library(treadle_core STATIC ${core_sources})
target_include_directories(treadle_core PUBLIC native/include native/src)
target_compile_options(treadle_core PUBLIC $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra>)
target_link_libraries(treadle_core PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

add_custom_command(
  OUTPUT binding.c
  COMMAND Python::Interpreter ${PROJECT_SOURCE_DIR}/native/generate_binding.py binding.c
  DEPENDS native/generate_binding.py native/include/treadle.h
  VERBATIM)

file(GLOB python_sources CONFIGURE_DEPENDS native/src/python/*.cpp)
Python_add_library(_core MODULE binding.c ${python_sources})
set_target_properties(_core PROPERTIES SUFFIX .abi3.so)
target_compile_definitions(_core PRIVATE Py_LIMITED_API=0x030b0000)
target_link_libraries(_core PRIVATE treadle_core)

# At exit, glibc unwinds daemon threads with libgcc. If libc++ brought LLVM's unwinder in first, the mix would crash.
if(CMAKE_SYSTEM_NAME STREQUAL "Linux" AND CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  target_link_libraries(_core PRIVATE gcc_s)
endif()

install(TARGETS _core LIBRARY DESTINATION treadle/_native)
