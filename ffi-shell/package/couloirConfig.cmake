# find_package(couloir) gives the targets couloir::couloir (shared) and couloir::static.
if(NOT TARGET couloir::couloir)
  get_filename_component(_couloir_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)

  add_library(couloir::couloir SHARED IMPORTED)
  set_target_properties(couloir::couloir PROPERTIES
    IMPORTED_LOCATION "${_couloir_prefix}/lib/libcouloir_ffi.so"
    IMPORTED_SONAME libcouloir_ffi.so
    INTERFACE_INCLUDE_DIRECTORIES "${_couloir_prefix}/include")

  add_library(couloir::static STATIC IMPORTED)
  set_target_properties(couloir::static PROPERTIES
    IMPORTED_LOCATION "${_couloir_prefix}/lib/libcouloir_ffi.a"
    INTERFACE_INCLUDE_DIRECTORIES "${_couloir_prefix}/include"
    INTERFACE_LINK_LIBRARIES "pthread;dl;m;rt")

  unset(_couloir_prefix)
endif()
