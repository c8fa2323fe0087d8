#pragma once

// Keeps memory and threads on one NUMA node. All of it is advice: where the system refuses, nothing changes.

#include <cstddef>
#include <cstdint>
#include <optional>
#include <set>
#include <span>
#include <string>

namespace ckptd::numa {

using Node = std::optional<std::uint32_t>;

// The CPUs that this thread may run on.
std::set<unsigned> own_cpus();

// In these two, `root` stands before /sys.
// Empty unless all the CPUs belong to one node.
Node node_of_cpus(const std::set<unsigned>& cpus, const std::string& root = "");
// `bus_id` is such as "0000:3B:00.0".
Node node_of_device(std::string bus_id, const std::string& root = "");

// For the pages that it gets from now on. Shared memory keeps this for every process that maps it.
void prefer(std::span<std::byte> memory, Node node);
Node preferred_node(const void* memory);

// Narrows this thread to those of its CPUs that belong to the node, if there are any.
void run_on(Node node);

}  // namespace ckptd::numa
