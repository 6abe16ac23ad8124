# find_package(ckpt) gives ckpt::ckpt, and ckpt::c, which does not ask for C++20.
if(TARGET ckpt::ckpt)
  return()
endif()

get_filename_component(_ckpt_here "${CMAKE_CURRENT_LIST_DIR}" REALPATH)
get_filename_component(_ckpt_library "${_ckpt_here}/../../libckpt.so.1" ABSOLUTE)
get_filename_component(_ckpt_headers "${_ckpt_here}/../../../../include" ABSOLUTE)

add_library(ckpt::c SHARED IMPORTED)
set_target_properties(ckpt::c PROPERTIES
  IMPORTED_LOCATION "${_ckpt_library}"
  IMPORTED_SONAME libckpt.so.1
  INTERFACE_INCLUDE_DIRECTORIES "${_ckpt_headers}")

add_library(ckpt::ckpt INTERFACE IMPORTED)
set_target_properties(ckpt::ckpt PROPERTIES
  INTERFACE_LINK_LIBRARIES ckpt::c
  INTERFACE_COMPILE_FEATURES cxx_std_20)

unset(_ckpt_here)
unset(_ckpt_library)
unset(_ckpt_headers)
