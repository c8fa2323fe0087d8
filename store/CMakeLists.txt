# What a trainer links.
ckptd_library(ckptd_store_reader
  attempt.cpp catalog.cpp chunk_reader.cpp codec.cpp files.cpp hash.cpp history.cpp io_queues.cpp layout.cpp manifest.cpp
  posix_disk.cpp record.cpp run_file.cpp transfers.cpp)
target_link_libraries(ckptd_store_reader
  PUBLIC ckptd_common PRIVATE PkgConfig::uring PkgConfig::xxhash PkgConfig::zstd)
if(CKPTD_XXHASH_DISPATCH)
  set_source_files_properties(hash.cpp PROPERTIES COMPILE_DEFINITIONS CKPTD_XXHASH_DISPATCH)
endif()

ckptd_library(ckptd_store
  archive.cpp joint.cpp pack_writer.cpp parent.cpp part.cpp retention.cpp scrub.cpp
  tally.cpp verify.cpp writer.cpp)
target_link_libraries(ckptd_store PUBLIC ckptd_store_reader)
