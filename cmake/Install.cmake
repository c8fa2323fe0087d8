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

install(DIRECTORY systemd/system systemd/user DESTINATION lib/systemd)
# `ckpt install-units` carries the user units within it.
foreach(kind service socket)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS systemd/user/ckptd.${kind})
  file(READ systemd/user/ckptd.${kind} user_${kind})
endforeach()
configure_file(cmake/user_units.hpp.in generated/user_units.hpp @ONLY)
target_include_directories(ckpt PRIVATE ${PROJECT_BINARY_DIR}/generated)

install(FILES config/ckptd.toml README.md TYPE DOC)
install(DIRECTORY config/examples docs TYPE DOC PATTERN man EXCLUDE)

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS config/ckptd.toml)
file(READ config/ckptd.toml defaults)
string(REPLACE "-" "\\-" defaults_in_roff "${defaults}")
configure_file(docs/man/ckptd.toml.5.in ckptd.toml.5 @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/ckptd.toml.5 DESTINATION ${CMAKE_INSTALL_MANDIR}/man5)
install(FILES docs/man/ckptd.8 DESTINATION ${CMAKE_INSTALL_MANDIR}/man8)

# `ckpt` writes these itself, so they always match its verbs.
function(install_output_of_ckpt directory name)
  set(file ${PROJECT_BINARY_DIR}/share/${name})
  file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/share)
  add_custom_command(OUTPUT ${file} COMMAND ckpt ${ARGN} > ${file} DEPENDS ckpt)
  add_custom_target(share_${name} ALL DEPENDS ${file})
  install(FILES ${file} DESTINATION ${directory})
endfunction()
if(NOT CMAKE_CROSSCOMPILING)
  install_output_of_ckpt(${CMAKE_INSTALL_MANDIR}/man1 ckpt.1 man)
  install_output_of_ckpt(${CMAKE_INSTALL_DATADIR}/bash-completion/completions ckpt completion bash)
  install_output_of_ckpt(${CMAKE_INSTALL_DATADIR}/zsh/vendor-completions _ckpt completion zsh)
  install_output_of_ckpt(${CMAKE_INSTALL_DATADIR}/fish/vendor_completions.d ckpt.fish completion fish)
endif()
