#include "device/topology.h"

#include <numa.h>
#include <numaif.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <memory>

#include "base/mutex.h"

namespace reckv {
namespace {

using Bitmask = std::unique_ptr<bitmask, decltype(&numa_bitmask_free)>;

}  // namespace

Topology Topology::OfThisProcess() {
  static Mutex mutex;  // libnuma fills its tables on first use, without a lock.
  const MutexLock lock(mutex);
  if (numa_available() < 0 || numa_max_node() < 1) return {};
  // A container may forbid the calls on memory policies, and still allow those on CPUs.
  int policy = MPOL_DEFAULT;
  const bool may_place =
      get_mempolicy(&policy, nullptr, 0, nullptr, 0) == 0 && policy == MPOL_DEFAULT;

  Topology topology;
  const Bitmask cpus(numa_allocate_cpumask(), numa_bitmask_free);
  for (int id = 0; id <= numa_max_node(); ++id) {
    if (numa_bitmask_isbitset(numa_nodes_ptr, id) == 0 || numa_node_to_cpus(id, cpus.get()) != 0)
      continue;
    Node& node = topology.nodes.emplace_back(Node{
        .id = id, .gives_memory = may_place && numa_bitmask_isbitset(numa_all_nodes_ptr, id) != 0});
    for (unsigned cpu = 0; cpu < cpus->size; ++cpu) {
      if (numa_bitmask_isbitset(cpus.get(), cpu) != 0) node.cpus.push_back(static_cast<int>(cpu));
    }
  }
  return topology;
}

std::vector<HostZone> Topology::SplitHost(std::span<const int> gpu_nodes, uint32_t slots) const {
  const auto gpus_where = [&](const auto& matches) {
    uint64_t gpus = 0;
    for (size_t gpu = 0; gpu < gpu_nodes.size(); ++gpu)
      gpus |= uint64_t{matches(gpu_nodes[gpu])} << gpu;
    return gpus;
  };
  std::vector<HostZone> zones;
  uint64_t placed = 0;
  for (const Node& node : nodes) {
    const uint64_t gpus = gpus_where([&](int id) { return id == node.id; });
    if (gpus == 0 || !node.gives_memory) continue;
    zones.push_back({.node = node.id, .near_gpus = gpus});
    placed += std::popcount(gpus);
  }
  if (zones.empty()) return {{kAnyNode, slots, gpus_where([](int) { return true; })}};
  uint64_t so_far = 0;
  for (HostZone& zone : zones) {
    so_far += std::popcount(zone.near_gpus);
    zone.end_slot = static_cast<uint32_t>(slots * so_far / placed);
  }
  return zones;
}

void Topology::BindThread(int node) const {
  const auto found = std::ranges::find(nodes, node, &Node::id);
  cpu_set_t allowed;
  if (found == nodes.end() || sched_getaffinity(0, sizeof(allowed), &allowed) != 0) return;
  cpu_set_t near;
  CPU_ZERO(&near);
  for (const int cpu : found->cpus) {
    if (CPU_ISSET(cpu, &allowed)) CPU_SET(cpu, &near);
  }
  if (CPU_COUNT(&near) > 0) sched_setaffinity(0, sizeof(near), &near);
}

void PreferNode(std::span<std::byte> memory, int node) {
  if (node == kAnyNode || memory.empty()) return;
  const Bitmask nodes(numa_bitmask_alloc(node + 1), numa_bitmask_free);
  numa_bitmask_setbit(nodes.get(), node);
  const size_t into_page = reinterpret_cast<uintptr_t>(memory.data()) % getpagesize();
  // Unlike MPOL_BIND, this falls back on other nodes when the node is full.
  mbind(memory.data() - into_page, memory.size() + into_page, MPOL_PREFERRED, nodes->maskp,
        nodes->size + 1, 0);
}

}  // namespace reckv
