# find_package(OpenPTO) defines the target OpenPTO::tilefwk: the headers of the C++ front end.
# Programs start the compiler in OpenPTO_PYTHON, by default the Python that this file belongs to.

include(CMakeFindDependencyMacro)
find_dependency(Threads)

get_filename_component(_openpto_cpp "${CMAKE_CURRENT_LIST_DIR}" DIRECTORY)
get_filename_component(_openpto_site "${_openpto_cpp}/../.." ABSOLUTE)
string(REGEX MATCH "python3\\.[0-9]+" _openpto_version "${_openpto_site}")
# PREFIX/lib/python3.N/site-packages, or the `src` of a checkout.
find_program(
  OpenPTO_PYTHON
  NAMES ${_openpto_version} python3
  HINTS "${_openpto_site}/../../../bin" "${_openpto_site}/../.venv/bin"
  DOC "A Python that has openpto installed" REQUIRED)
get_filename_component(_openpto_python "${OpenPTO_PYTHON}" ABSOLUTE)

if(NOT TARGET OpenPTO::tilefwk)
  add_library(OpenPTO::tilefwk INTERFACE IMPORTED)
  target_include_directories(OpenPTO::tilefwk INTERFACE "${_openpto_cpp}/include")
  target_compile_features(OpenPTO::tilefwk INTERFACE cxx_std_17)
  target_compile_definitions(OpenPTO::tilefwk INTERFACE "OPENPTO_PYTHON=\"${_openpto_python}\"")
  target_link_libraries(OpenPTO::tilefwk INTERFACE Threads::Threads ${CMAKE_DL_LIBS})
endif()
