ckptd_program(ckpt *.cpp)
target_link_libraries(ckpt PRIVATE ckptd_config ckptd_exchange CLI11::CLI11)
ckptd_optimize_lightly(ckpt)
set_source_files_properties(main.cpp PROPERTIES
  COMPILE_DEFINITIONS CKPTD_VERSION="${PROJECT_VERSION}" COMPILE_OPTIONS -O0)  # CLI11 is slow to optimise
ckptd_link_first(ckpt ckptd_common ckptd_store)
