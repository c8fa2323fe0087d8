ckptd_library(ckptd_server memory.cpp server.cpp)
target_link_libraries(ckptd_server PUBLIC ckptd_core PRIVATE Boost::headers)

ckptd_program(ckptd main.cpp)
target_link_libraries(ckptd PRIVATE ckptd_server CLI11::CLI11)
target_compile_definitions(ckptd_server PUBLIC CKPTD_VERSION="${PROJECT_VERSION}")
set_source_files_properties(main.cpp PROPERTIES COMPILE_OPTIONS -O0)  # CLI11 is slow to optimise
