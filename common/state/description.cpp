#include "common/state/description.hpp"

#include <cmath>
#include <numeric>

#include <algorithm>
#include "common/os/limits.hpp"
#include "common/state/boxes.hpp"
#include "common/state/json.hpp"

namespace ckptd {
namespace {

bool is_valid_order(const Array& array) {
  if (array.order.empty()) return true;
  if (array.order.size() != array.shape.size()) return false;
  std::uint64_t seen = 0;
  for (const std::uint8_t dim : array.order) {
    if (dim >= array.shape.size() || ((seen >> dim) & 1) != 0) return false;
    seen |= std::uint64_t{1} << dim;
  }
  return true;
}

}  // namespace

void Description::validate(std::uint64_t data_bytes) const {
  try {
    if (arrays.size() > limits::kTensors) fail(ErrorCode::corrupt, "it lists too many tensors");
    if (data_bytes > limits::kStateBytes) fail(ErrorCode::corrupt, "it is too large");
    std::uint64_t total = 0;
    for (const Array& array : arrays) {
      const std::uint64_t size = array.size_bytes();
      total += size;
      if (!is_valid_order(array) || array.slot_offset > data_bytes || size > data_bytes - array.slot_offset ||
          total > data_bytes) {
        fail(ErrorCode::corrupt, "tensor ", in_quotes(array.name), " has an impossible layout");
      }
      if (!array.full_shape.empty()) check_box(array.dtype, array.full_shape, array.offset, array.shape);
    }
    check_mesh(mesh);
    check_metrics(metrics);
    if (metadata.size() > limits::kJsonBytes) fail(ErrorCode::corrupt, "its metadata is too large");
    bounded_json(from_json(metadata), "metadata");
  } catch (const Error& error) {
    throw CorruptCheckpoint(error.what());
  }
}

std::uint64_t Description::raw_bytes() const {
  std::uint64_t total = 0;
  for (const Array& array : arrays) total += array.size_bytes();
  return total;
}

void check_mesh(const Description::Mesh& mesh) {
  const auto& [names, sizes] = mesh;
  if (names.size() != sizes.size() || names.size() > limits::kDimensions ||
      std::any_of(sizes.begin(), sizes.end(), [](auto size) { return size < 1; }) ||
      std::any_of(names.begin(), names.end(),
                  [](const auto& name) { return name.size() > limits::kKeyBytes; })) {
    fail(ErrorCode::invalid_argument, "a mesh needs a short name and a positive size for each of its axes");
  }
}

void check_metrics(const Metrics& metrics) {
  std::size_t values = 0;
  std::size_t name_bytes = 0;
  for (const auto& [name, metric] : metrics) {
    const auto* list = std::get_if<std::vector<double>>(&metric);
    values += list != nullptr ? std::max<std::size_t>(list->size(), 1) : 1;
    name_bytes += name.size() > kMetricNameBytes ? name.size() : json_size(name);
    if (values > limits::kMetricValues || name_bytes > kMetricNameBytes) {
      fail(ErrorCode::invalid_argument, "the metrics exceed the limit of ", limits::kMetricValues,
           " numbers or ", format_bytes(kMetricNameBytes), " of names. Put large values in the state");
    }
  }
}

std::optional<double> metric_mean(const Metrics& metrics, std::string_view name) {
  const auto found = metrics.find(name);
  if (found == metrics.end()) return std::nullopt;
  const auto* values = std::get_if<std::vector<double>>(&found->second);
  if (values == nullptr) return std::get<double>(found->second);
  if (values->empty()) return std::nullopt;
  return std::accumulate(values->begin(), values->end(), 0.0) / static_cast<double>(values->size());
}

bool loss_is_finite(const Metrics& metrics) {
  return std::isfinite(metric_mean(metrics, "loss").value_or(0));
}

}  // namespace ckptd
