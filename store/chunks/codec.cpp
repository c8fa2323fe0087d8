#include "store/chunks/codec.hpp"

#include <zstd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <numeric>

#include "common/state/simd.hpp"
#include "store/format/manifest.hpp"

namespace ckptd {
namespace {

// A coded piece is the width as one byte, each plane's stored size as four, then the planes. A plane that has
// its full size is raw; a shorter one is a zstd frame.
constexpr std::size_t kMaxWidth = 8;
constexpr std::size_t header_bytes(std::size_t width) { return 1 + 4 * width; }

constexpr std::size_t kSampleRuns = 32;
constexpr std::size_t kRunLanes = 128;
constexpr double kWorthCoding = 0.97;

double entropy_ratio(const std::array<std::uint32_t, 256>& counts) {
  const double total = std::accumulate(counts.begin(), counts.end(), 0.0);
  double bits = 0;
  double symbols = 0;
  for (const std::uint32_t count : counts) {
    if (count == 0) continue;
    bits -= count * std::log2(count / total);
    ++symbols;
  }
  // The second term undoes a small sample's bias (Miller and Madow).
  return (bits + (symbols - 1) / (2 * std::log(2.0))) / total / 8;
}

}  // namespace

Codec::Codec()
    : scratch_(2 * kChunkBytes + kBlockBytes),
      compressor_(nullptr, ZSTD_freeCCtx),
      decompressor_(nullptr, ZSTD_freeDCtx) {}

std::vector<double> Codec::plane_ratios(std::size_t width, std::span<const std::byte> data,
                                        const std::byte* base) {
  const std::size_t lanes = data.size() / width;
  // An odd stride keeps the runs from all falling on the same columns of a matrix.
  const std::size_t stride = lanes <= kSampleRuns * kRunLanes ? kRunLanes : lanes / kSampleRuns | 1;
  std::vector<std::array<std::uint32_t, 256>> counts(width);
  std::array<std::byte, kRunLanes * kMaxWidth> difference{};
  for (std::size_t lane = 0; lane < lanes; lane += stride) {
    auto run = data.subspan(lane * width, std::min(kRunLanes, lanes - lane) * width);
    if (base != nullptr) {
      simd::subtract(width, run, base + lane * width, difference.data());
      run = std::span(difference).first(run.size());
    }
    for (std::size_t i = 0; i < run.size(); ++i) ++counts[i & (width - 1)][static_cast<std::uint8_t>(run[i])];
  }
  std::vector<double> ratios;
  for (const auto& plane : counts) {
    const double ratio = entropy_ratio(plane);
    ratios.push_back(ratio < kWorthCoding ? ratio : 1.0);
  }
  return ratios;
}

double Codec::estimate(std::size_t width, std::span<const std::byte> data, const std::byte* base) {
  const auto ratios = plane_ratios(width, data, base);
  return std::accumulate(ratios.begin(), ratios.end(), 0.0) / static_cast<double>(width);
}

std::optional<std::span<const std::byte>> Codec::encode(std::size_t width, std::span<const std::byte> data,
                                                        const std::byte* base) {
  const auto ratios = plane_ratios(width, data, base);
  if (*std::min_element(ratios.begin(), ratios.end()) == 1.0) return std::nullopt;
  if (!compressor_) compressor_.reset(ZSTD_createCCtx());
  if (!compressor_) throw std::bad_alloc();
  // Planes of numbers hold runs but hardly any repeats, and short chance matches make them larger. Plain
  // bytes get zstd's usual search, which 0 selects.
  ZSTD_CCtx_setParameter(compressor_.get(), ZSTD_c_compressionLevel, 1);
  ZSTD_CCtx_setParameter(compressor_.get(), ZSTD_c_minMatch, width > 1 ? 7 : 0);
  ZSTD_CCtx_setParameter(compressor_.get(), ZSTD_c_hashLog, width > 1 ? 6 : 0);

  std::byte* planes = scratch_.bytes().data();
  std::byte* out = planes + kChunkBytes;
  if (base != nullptr) simd::subtract(width, data, base, out);
  simd::split_planes(width, base != nullptr ? std::span<const std::byte>(out, data.size()) : data, planes);

  const std::size_t lanes = data.size() / width;
  out[0] = static_cast<std::byte>(width);
  std::size_t end = header_bytes(width);
  for (std::size_t p = 0; p < width; ++p) {
    const std::byte* plane = planes + p * lanes;
    std::size_t size =
        ratios[p] < 1.0 ? ZSTD_compress2(compressor_.get(), out + end, lanes - 1, plane, lanes) : lanes;
    if (ZSTD_isError(size) != 0 || size == lanes) {
      size = lanes;
      std::memcpy(out + end, plane, lanes);
    }
    std::memcpy(out + header_bytes(p), &size, 4);
    end += size;
  }
  if (end >= data.size()) return std::nullopt;
  return std::span<const std::byte>(out, end);
}

void Codec::decode(std::span<const std::byte> coded, const std::byte* base, std::span<std::byte> out) {
  const auto require = [](bool condition) {
    if (!condition) fail(ErrorCode::corrupt, "it cannot be decoded");
  };
  const std::size_t width = coded.empty() ? 0 : static_cast<std::size_t>(coded[0]);
  require(std::has_single_bit(width) && width <= kMaxWidth && out.size() % width == 0 &&
          out.size() <= kChunkBytes && coded.size() >= header_bytes(width));
  if (!decompressor_) decompressor_.reset(ZSTD_createDCtx());
  if (!decompressor_) throw std::bad_alloc();

  const std::size_t lanes = out.size() / width;
  std::array<const std::byte*, kMaxWidth> planes{};
  auto rest = coded.subspan(header_bytes(width));
  for (std::size_t p = 0; p < width; ++p) {
    std::size_t size = 0;
    std::memcpy(&size, coded.data() + header_bytes(p), 4);
    require(size <= rest.size() && size <= lanes);
    std::byte* plane = scratch_.bytes().data() + p * lanes;
    require(size == lanes ||
            ZSTD_decompressDCtx(decompressor_.get(), plane, lanes, rest.data(), size) == lanes);
    planes[p] = size == lanes ? rest.data() : plane;
    rest = rest.subspan(size);
  }
  require(rest.empty());
  simd::merge_planes(width, planes.data(), out);
  if (base != nullptr) simd::add(width, out, base);
}

std::string compress_text(std::string_view text) {
  std::string frame(ZSTD_compressBound(text.size()), '\0');
  const std::size_t size = ZSTD_compress(frame.data(), frame.size(), text.data(), text.size(), 1);
  if (ZSTD_isError(size) != 0) fail(ErrorCode::out_of_memory, "cannot compress: ", ZSTD_getErrorName(size));
  frame.resize(size);
  return frame;
}

std::string expand_text(std::string_view frame) {
  const auto size = ZSTD_getFrameContentSize(frame.data(), frame.size());
  std::string text(size <= limits::kCatalogBytes ? size : 0, '\0');
  if (ZSTD_decompress(text.data(), text.size(), frame.data(), frame.size()) != size)
    fail(ErrorCode::corrupt, "what another rank has sent cannot be expanded");
  return text;
}

}  // namespace ckptd
