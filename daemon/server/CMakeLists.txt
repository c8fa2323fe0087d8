ckptd_library(ckptd_server *.cpp EXCEPT main.cpp)
target_link_libraries(ckptd_server PUBLIC ckptd_core PRIVATE Boost::headers PkgConfig::systemd)
ckptd_optimize_lightly(ckptd_server)

ckptd_program(ckptd main.cpp)
target_link_libraries(ckptd PRIVATE ckptd_server CLI11::CLI11)
target_compile_definitions(ckptd_server PUBLIC CKPTD_VERSION="${PROJECT_VERSION}")
set_source_files_properties(main.cpp PROPERTIES COMPILE_OPTIONS -O0)  # CLI11 is slow to optimise
ckptd_link_first(ckptd ckptd_common ckptd_store ckptd_core ckptd_server)
