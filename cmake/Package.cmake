# The .deb. scripts/package builds it.
set(CKPTD_MAINTAINER "unspecified" CACHE STRING "The Maintainer field of the .deb: whoever distributes it")

# Only the package has this file, since no prefix applies to it. Its keys are commented out, so that a later
# release's defaults take effect.
string(REGEX REPLACE "\n([a-z])" "\n# \\1" commented "${defaults}")
file(GENERATE OUTPUT ${PROJECT_BINARY_DIR}/ckptd.toml CONTENT "${commented}")
install(FILES ${PROJECT_BINARY_DIR}/ckptd.toml DESTINATION /etc/ckptd COMPONENT etc EXCLUDE_FROM_ALL)

set(CPACK_GENERATOR DEB)
set(CPACK_COMPONENTS_ALL native etc)
set(CPACK_COMPONENTS_GROUPING ALL_COMPONENTS_IN_ONE)
set(CPACK_DEB_COMPONENT_INSTALL ON)
set(CPACK_STRIP_FILES ON)
set(CPACK_PACKAGE_CONTACT ${CKPTD_MAINTAINER})
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "checkpoint daemon for machine-learning training")
set(CPACK_DEBIAN_PACKAGE_DESCRIPTION "The daemon, its systemd units, the ckpt command, and the C and C++ client library.")
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_DEPENDS procps)  # the units' `kill`
set(CPACK_DEBIAN_PACKAGE_SUGGESTS rclone)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_CONTROL_STRICT_PERMISSION ON)
foreach(name conffiles postinst postrm prerm triggers)
  list(APPEND CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA ${PROJECT_SOURCE_DIR}/cmake/debian/${name})
endforeach()
include(CPack)
