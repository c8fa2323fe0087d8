ckptd_program(ckpt
  completion.cpp config.cpp diff.cpp doctor.cpp export.cpp import.cpp ls.cpp main.cpp man.cpp output.cpp
  persist.cpp pin.cpp progress.cpp prune.cpp pull.cpp push.cpp remote_access.cpp rm.cpp run.cpp run_access.cpp
  runs.cpp show.cpp status.cpp stop.cpp transfer.cpp verify.cpp)
target_link_libraries(ckpt PRIVATE ckptd_client_static ckptd_config ckptd_exchange ckptd_store CLI11::CLI11)
set_source_files_properties(main.cpp PROPERTIES
  COMPILE_DEFINITIONS CKPTD_VERSION="${PROJECT_VERSION}" COMPILE_OPTIONS -O0)  # CLI11 is slow to optimise
ckptd_link_first(ckpt ckptd_common ckptd_store_reader)
