#include "common/os/numa.hpp"

#include "tests/support/support.hpp"

namespace ckptd::test {

TEST_CASE_METHOD(TempDir, "A rank's node is that of its CPUs or its GPU, if they have just one", "[numa]") {
  write_file(root / "sys/devices/system/node/online", "0,2-3\n");
  write_file(root / "sys/devices/system/node/node0/cpulist", "0-3,8-11\n");
  write_file(root / "sys/devices/system/node/node2/cpulist", "\n");
  write_file(root / "sys/devices/system/node/node3/cpulist", "4-7,12,14\n");
  CHECK(numa::node_of_cpus({0, 11}, root) == 0U);
  CHECK(numa::node_of_cpus({4, 7, 12, 14}, root) == 3U);
  CHECK(!numa::node_of_cpus({3, 4}, root));
  CHECK(!numa::node_of_cpus({13}, root));
  CHECK(!numa::node_of_cpus({0}, root / "nothing"));

  write_file(root / "sys/bus/pci/devices/0000:3b:00.0/numa_node", "3\n");
  write_file(root / "sys/bus/pci/devices/0000:3c:00.0/numa_node", "-1\n");
  CHECK(numa::node_of_device("0000:3B:00.0", root) == 3U);
  CHECK(!numa::node_of_device("0000:3C:00.0", root));
  CHECK(!numa::node_of_device("", root));
}

}  // namespace ckptd::test
