ckptd_library(ckptd_common
  boxes.cpp channel.cpp checkpoint_id.cpp child.cpp description.cpp dtype.cpp fail.cpp json.cpp memory.cpp
  numa.cpp process.cpp shared_memory.cpp simd.cpp slot.cpp socket.cpp strides.cpp system.cpp tensor.cpp text.cpp
  tree.cpp tree_codec.cpp triggers.cpp value.cpp)
target_link_libraries(ckptd_common PRIVATE Boost::headers nlohmann_json::nlohmann_json PkgConfig::hwy Threads::Threads)
if(CKPTD_SANITIZE)  # unoptimised vector code would take most of the tests' time
  set_source_files_properties(simd.cpp PROPERTIES COMPILE_OPTIONS -O2)
endif()
