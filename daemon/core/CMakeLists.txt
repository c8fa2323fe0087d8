ckptd_library(ckptd_core
  config.cpp disk_share.cpp interval.cpp log.cpp node.cpp persister.cpp ring.cpp run.cpp tenure.cpp units.cpp)
target_link_libraries(ckptd_core PUBLIC ckptd_store PRIVATE spdlog::spdlog tomlplusplus::tomlplusplus)
