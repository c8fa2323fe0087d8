ckptd_library(ckptd_exchange
  batch.cpp described.cpp discover.cpp export.cpp import.cpp input.cpp json_text.cpp layouts.cpp safetensors.cpp
  selection.cpp source.cpp staging.cpp)
target_link_libraries(ckptd_exchange PUBLIC ckptd_client_static ckptd_store)
