#pragma once

#include "store/chunks/chunk_source.hpp"

namespace ckptd::test {

// A snapshot whose arrays lie in `data`, each at its `slot_offset`.
class DenseChunks final : public ChunkSource {
 public:
  DenseChunks(const SnapshotHeader& header, Description description, std::span<const std::byte> data = {})
      : header_(header), description_(std::move(description)), data_(data) {}

  [[nodiscard]] const SnapshotHeader& header() const override { return header_; }
  [[nodiscard]] const Description& description() const override { return description_; }
  std::span<const std::byte> read(const ChunkPlace& place,
                                  std::vector<std::byte>& /*buffer*/) const override {
    return data_.subspan(description_.arrays[place.array].slot_offset + place.offset, place.size_bytes);
  }

 private:
  SnapshotHeader header_;
  Description description_;
  std::span<const std::byte> data_;
};

}  // namespace ckptd::test
