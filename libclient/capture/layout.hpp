#pragma once

#include <optional>
#include <string>

#include "ckptd/checkpointer.hpp"
#include "libclient/session/slot_loan.hpp"

namespace ckptd {

// Room for metrics that are not known yet.
inline constexpr std::uint64_t kLateMetricsBytes = kMetricNameBytes + 16 * limits::kMetricValues;

// A state that has been checked, and given its place in a slot.
struct SlotLayout {
  FlatTree tree;  // only its sources are left, and they last only as long as the call to `save`
  Description description;
  std::string encoded;  // the description
  std::uint64_t data_bytes = 0;

  [[nodiscard]] std::uint64_t size_bytes() const { return data_bytes + encoded.size(); }
};

// With a `loan`, the tensors that it has lent stay where they are. Throws when the state cannot be stored.
SlotLayout lay_out(FlatTree tree, const SaveOptions& options, const std::optional<DeviceMesh>& mesh,
                   SlotLoan* loan);

// About what a slot needs for this state.
std::uint64_t estimate_slot_bytes(FlatTree tree);

// The GPU of its first tensor that lies on one.
std::optional<int> first_device(const FlatTree& tree);

}  // namespace ckptd
