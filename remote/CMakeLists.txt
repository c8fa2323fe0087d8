ckptd_library(ckptd_remote *.cpp)
target_link_libraries(ckptd_remote PUBLIC ckptd_store)
ckptd_optimize_lightly(ckptd_remote)
