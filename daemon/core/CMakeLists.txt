# `ckpt` links this too, to check files as the daemon would.
ckptd_library(ckptd_config base/config.cpp base/units.cpp)
target_link_libraries(ckptd_config PUBLIC ckptd_remote PRIVATE tomlplusplus::tomlplusplus)

ckptd_library(ckptd_core *.cpp EXCEPT base/config.cpp base/units.cpp)
target_link_libraries(ckptd_core PUBLIC ckptd_config PRIVATE spdlog::spdlog)
ckptd_optimize_lightly(ckptd_config ckptd_core)
