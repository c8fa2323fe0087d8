# The project's own programs link this statically, and so reach what the shared library hides.
ckptd_library(ckptd_client_static *.cpp)
target_link_libraries(ckptd_client_static PUBLIC ckptd_store PRIVATE ${CMAKE_DL_LIBS})
ckptd_skip_slow_passes(ckptd_client_static)

add_library(client SHARED $<TARGET_OBJECTS:ckptd_client_static> $<TARGET_OBJECTS:ckptd_common>)
add_library(ckptd::client ALIAS client)
target_link_libraries(client PRIVATE ckptd_store ${CMAKE_DL_LIBS})
if(NOT CKPTD_SANITIZE)  # a sanitizer's runtime comes with the program
  target_link_options(client PRIVATE -Wl,--no-undefined)
endif()
target_compile_features(client INTERFACE cxx_std_20)
target_include_directories(client INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
set_target_properties(client PROPERTIES
  OUTPUT_NAME ckptd VERSION ${PROJECT_VERSION} SOVERSION 0 LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
