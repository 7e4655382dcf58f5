# Builds the layers that need no torch, and their tests. Users never run this: the package compiles
# itself at first import.
cmake_minimum_required(VERSION 3.18)
project(torch_ipcrc LANGUAGES CXX)

set(IPCRC_SANITIZE "" CACHE STRING "What to pass to -fsanitize: address,undefined or thread")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
add_compile_options(-Wall -Wextra -Werror)
if(IPCRC_SANITIZE)
  add_compile_options(-fsanitize=${IPCRC_SANITIZE} -fno-sanitize-recover=all -g1)
  if(NOT IPCRC_SANITIZE MATCHES fuzzer)
    # These checks of every pointer are two fifths of the compile. ASan still reports a bad access.
    add_compile_options(-fno-sanitize=null,alignment,vptr,pointer-overflow)
  endif()
  add_compile_definitions(_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=${IPCRC_SANITIZE})
endif()

find_package(Threads REQUIRED)

file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS csrc/*.cpp)
# The table needs LMDB from the Python package, so pytest covers it.
list(FILTER core_sources EXCLUDE REGEX "/csrc/(torch|kv)/")
# These need cuda.h, and the package's own compile covers them.
list(FILTER core_sources EXCLUDE REGEX "/cuda_[^/]*$")
add_library(ipcrc_core STATIC ${core_sources})
target_include_directories(ipcrc_core PUBLIC csrc)
target_compile_definitions(ipcrc_core PUBLIC IPCRC_CHECKED IPCRC_STEPS)
target_link_libraries(ipcrc_core PUBLIC Threads::Threads)
set_target_properties(ipcrc_core PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 12)
if(IPCRC_SANITIZE)
  # One unit instruments each template once. So no two of these files may define the same name.
  set_target_properties(ipcrc_core PROPERTIES UNITY_BUILD_BATCH_SIZE 0)
endif()

add_library(test_driver STATIC test/core/test_driver.cpp)
target_include_directories(test_driver PUBLIC test/core)
target_link_libraries(test_driver PUBLIC ipcrc_core)

add_executable(replay EXCLUDE_FROM_ALL tools/replay.cpp)
target_link_libraries(replay PRIVATE test_driver)

# The tests need doctest's header (Debian: doctest-dev).
file(GLOB test_sources CONFIGURE_DEPENDS test/core/*_test.cpp)
add_executable(core_tests test/core/main.cpp)
target_link_libraries(core_tests PRIVATE test_driver)
target_compile_definitions(core_tests PRIVATE DOCTEST_CONFIG_SUPER_FAST_ASSERTS)
if(IPCRC_SANITIZE)
  # Instrumenting the same templates for each file is most of this build, so the files are compiled
  # as one. Each gets a namespace, so that their names can't clash. Their headers must come first,
  # outside those namespaces.
  foreach(source ${test_sources})
    get_filename_component(name ${source} NAME_WE)
    file(STRINGS ${source} includes REGEX "^#include")
    list(JOIN includes "\n" includes)
    string(APPEND headers "${includes}\n")
    string(APPEND bodies "namespace ${name} {\n#include \"${source}\"\n}\n")
  endforeach()
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${test_sources})
  file(GENERATE OUTPUT all_tests.cpp CONTENT "${headers}${bodies}")
  target_sources(core_tests PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/all_tests.cpp)
  # GCC takes a class in an included file for one that several units may share.
  target_compile_options(core_tests PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
else()
  # File by file, so that an edit compiles quickly.
  target_sources(core_tests PRIVATE ${test_sources})
  target_precompile_headers(core_tests PRIVATE <doctest/doctest.h> <thread> test/core/test_driver.h)
  set_source_files_properties(test/core/main.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
endif()

# A program of its own, since it forks, and so may have no other thread.
add_executable(protocol_tests test/protocol/puppet.cpp test/protocol/steps_test.cpp
               test/protocol/checks_test.cpp test/protocol/together_test.cpp)
target_link_libraries(protocol_tests PRIVATE test_driver)
target_compile_definitions(protocol_tests PRIVATE DOCTEST_CONFIG_SUPER_FAST_ASSERTS)

# These need clang, and IPCRC_SANITIZE to include fuzzer-no-link: see tools/fuzz/run.
foreach(target message ticket server)
  add_executable(fuzz_${target} EXCLUDE_FROM_ALL tools/fuzz/${target}.cpp)
  target_link_libraries(fuzz_${target} PRIVATE test_driver -fsanitize=fuzzer)
endforeach()

enable_testing()
add_test(NAME protocol COMMAND protocol_tests)
add_test(NAME core COMMAND core_tests)
