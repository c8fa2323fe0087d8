ckptd_library(ckptd_fuzz_targets targets.cpp)
target_link_libraries(ckptd_fuzz_targets PUBLIC ckptd_config ckptd_exchange)
target_compile_definitions(ckptd_fuzz_targets PRIVATE CKPTD_FIXTURES="${PROJECT_SOURCE_DIR}/tests/fixtures")

# Only the `fuzz` preset can link it.
ckptd_program(ckptd_fuzz main.cpp)
set_target_properties(ckptd_fuzz PROPERTIES EXCLUDE_FROM_ALL ON)
target_link_libraries(ckptd_fuzz PRIVATE ckptd_fuzz_targets)
target_link_options(ckptd_fuzz PRIVATE -fsanitize=fuzzer)
