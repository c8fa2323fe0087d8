find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_STRIP_TRAILING_WHITESPACE OUTPUT_VARIABLE nanobind_ROOT)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN ckptd
  native/convert.cpp native/gil.cpp native/module.cpp native/ranks.cpp native/small_objects.cpp native/transport.cpp)
# It shares no C++ object with the rest of the process: see native/small_objects.cpp.
target_link_options(_native PRIVATE -static-libstdc++ LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/native/exports.map)
ckptd_target(_native)
ckptd_skip_slow_passes(_native)
ckptd_skip_slow_passes(nanobind-static)
target_compile_definitions(_native PRIVATE CKPTD_VERSION="${PROJECT_VERSION}")
target_link_libraries(_native PRIVATE ckptd_client_static)

install(TARGETS _native LIBRARY DESTINATION ckptd COMPONENT python)
install(TARGETS ckptd ckpt RUNTIME DESTINATION ${SKBUILD_SCRIPTS_DIR} COMPONENT python)
