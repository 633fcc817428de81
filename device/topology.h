// Which NUMA node a GPU's host pages and threads belong on. Placement is only a preference: what
// the kernel refuses stays where it is.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace reckv {

inline constexpr int kAnyNode = -1;

// A range of the host tier's slots, which starts where the zone before it ends.
struct HostZone {
  int node = kAnyNode;
  uint32_t end_slot = 0;
  uint64_t near_gpus = 0;  // A bit for each device on the node.

  bool operator==(const HostZone&) const = default;
};

// An empty topology, like that of a machine with one node, places nothing.
struct Topology {
  struct Node {
    int id = 0;
    std::vector<int> cpus = {};
    // False if the cpuset excludes the node's memory, or the process has a policy of its own.
    bool gives_memory = true;
  };

  static Topology OfThisProcess();

  // Shares `slots` among the nodes of `gpu_nodes` that give memory, by their number of GPUs.
  // Without such a node there is one zone, which is near every GPU.
  std::vector<HostZone> SplitHost(std::span<const int> gpu_nodes, uint32_t slots) const;
  // Confines the calling thread to those of its CPUs that are on `node`, if it has any there.
  void BindThread(int node) const;

  std::vector<Node> nodes;
};

// Asks for the pages of `memory` that have not been touched yet to come from `node`.
void PreferNode(std::span<std::byte> memory, int node);

}  // namespace reckv
