cmake_minimum_required(VERSION 3.16)
project(scene C CXX)

# A product would check the exported folder in, and then need no Python to build.
find_package(Python3 REQUIRED COMPONENTS Interpreter)
set(exported "${CMAKE_CURRENT_BINARY_DIR}/exported")
execute_process(COMMAND "${Python3_EXECUTABLE}" "${CMAKE_CURRENT_SOURCE_DIR}/kernels.py" "${exported}" RESULT_VARIABLE failed)
if(failed)
  message(FATAL_ERROR "The export failed. Python3_EXECUTABLE must name a Python that has Treadle.")
endif()
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS kernels.py)
add_subdirectory("${exported}" exported_build)

add_executable(scene main.cpp)
target_compile_features(scene PRIVATE cxx_std_11)
target_link_libraries(scene PRIVATE motion contact)
