#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "store/disk/transfers.hpp"

struct ZSTD_CCtx_s;
struct ZSTD_DCtx_s;

namespace ckptd {

// Codes a chunk, or its difference from a base, as byte planes. `width` is the size of one number in it.
// A base is as long as the chunk; null means none. Each thread needs its own Codec.
class Codec {
 public:
  Codec();

  // The coded size over the raw size, guessed from a sample.
  double estimate(std::size_t width, std::span<const std::byte> data, const std::byte* base);

  // Empty when the result would not be smaller than the chunk. Valid until the next call.
  std::optional<std::span<const std::byte>> encode(std::size_t width, std::span<const std::byte> data,
                                                   const std::byte* base);

  // Throws CorruptCheckpoint unless `coded` fills `out` exactly.
  void decode(std::span<const std::byte> coded, const std::byte* base, std::span<std::byte> out);

 private:
  // Each plane's share of its size that entropy coding would leave.
  std::vector<double> plane_ratios(std::size_t width, std::span<const std::byte> data, const std::byte* base);

  IoBuffer scratch_;
  std::unique_ptr<ZSTD_CCtx_s, std::size_t (*)(ZSTD_CCtx_s*)> compressor_;
  std::unique_ptr<ZSTD_DCtx_s, std::size_t (*)(ZSTD_DCtx_s*)> decompressor_;
};

// One zstd frame, for what ranks tell each other. The second throws CorruptCheckpoint.
std::string compress_text(std::string_view text);
std::string expand_text(std::string_view frame);

}  // namespace ckptd
