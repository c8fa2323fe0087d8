#pragma once

#include <cstddef>
#include <cstdint>

namespace ckptd {

inline constexpr std::size_t kKiB = 1024;
inline constexpr std::size_t kMiB = 1024 * kKiB;
inline constexpr std::size_t kGiB = 1024 * kMiB;

// Memory and file offsets that direct I/O touches are multiples of this.
inline constexpr std::size_t kBlockBytes = 4096;

// docs/state.md states these to users.
namespace limits {
inline constexpr std::size_t kDepth = 128;
inline constexpr std::size_t kKeyBytes = 4096;
inline constexpr std::size_t kTensors = 1'000'000;
inline constexpr std::size_t kValues = 8'000'000;
inline constexpr std::size_t kDimensions = 64;
inline constexpr std::uint64_t kStateBytes = std::uint64_t{1} << 44;
inline constexpr std::size_t kDescriptionBytes = 256 * kMiB;
inline constexpr std::size_t kManifestBytes = kGiB;
inline constexpr std::size_t kMetricValues = 4096;
inline constexpr std::size_t kJsonBytes = 256 * kKiB;  // settings, metadata, metrics and config, each
inline constexpr std::size_t kRecordBytes = 64 * kMiB;
// What a reader takes. In format version 1 a record lists every tensor, and no writer checked its size.
inline constexpr std::size_t kLargestRecordBytes = kGiB;
inline constexpr std::size_t kCatalogBytes = 16 * kGiB;  // it holds the records of a whole history
inline constexpr std::size_t kMessageBytes = kMiB;
inline constexpr std::size_t kSlots = 16;
inline constexpr std::size_t kSegments = 200;  // with the slots, they must fit one message
inline constexpr std::uint32_t kRanks = 1 << 20;
}  // namespace limits

constexpr std::uint64_t round_up(std::uint64_t value, std::uint64_t unit) {
  return (value + unit - 1) / unit * unit;
}

}  // namespace ckptd
