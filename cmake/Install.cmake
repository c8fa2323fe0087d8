include(CMakePackageConfigHelpers)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/ckptd)
set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME native)

install(TARGETS ckptd ckpt)
install(TARGETS client EXPORT ckptd)
install(DIRECTORY include/ckptd TYPE INCLUDE)
install(EXPORT ckptd NAMESPACE ckptd:: FILE ckptdConfig.cmake DESTINATION ${package_dir})
write_basic_package_version_file(ckptdConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/ckptdConfigVersion.cmake DESTINATION ${package_dir})

# The prefix is relative to the file, so that `cmake --install --prefix` works.
file(RELATIVE_PATH pc_to_prefix /${CMAKE_INSTALL_LIBDIR}/pkgconfig /)
configure_file(cmake/ckptd.pc.in ckptd.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/ckptd.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
