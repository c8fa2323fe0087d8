# `ckpt` links this too, to check files as the daemon would.
ckptd_library(ckptd_config config.cpp units.cpp)
target_link_libraries(ckptd_config PUBLIC ckptd_remote PRIVATE tomlplusplus::tomlplusplus)

ckptd_library(ckptd_core
  calls.cpp disk_share.cpp interval.cpp joint_queue.cpp joint_write.cpp
  log.cpp mirror.cpp node.cpp persister.cpp recovery.cpp ring.cpp run.cpp scrubber.cpp tenure.cpp)
target_link_libraries(ckptd_core PUBLIC ckptd_config ckptd_store PRIVATE spdlog::spdlog)
