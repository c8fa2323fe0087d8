ckptd_library(ckptd_remote
  address.cpp backlog.cpp fetch.cpp rclone.cpp removal.cpp staging.cpp survey.cpp upload.cpp)
target_link_libraries(ckptd_remote PUBLIC ckptd_store)
