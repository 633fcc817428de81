// What the command line asks of a workload.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "benchmarks/workload/trace.h"
#include "cli/http_client.h"
#include "cli/option_flags.h"

namespace reckv::bench {

// What latency is projected from. The defaults are round numbers, and describe no real machine.
struct Costs {
  enum class Origin : uint8_t { kAssumed, kStated, kMeasured };

  const char* OriginName() const {
    return std::array{"assumed", "stated", "measured"}[static_cast<size_t>(origin)];
  }

  // Stated costs that name no device are neither.
  bool on_cpu() const { return device == "cpu"; }
  bool has_gpu() const { return device.starts_with("cuda"); }
  // What one buys to have these costs.
  const char* Noun() const { return on_cpu() ? "machine" : has_gpu() ? "GPU" : "device"; }

  double tflops = 100;
  double fixed_ms = 1;  // For each request.
  double bus_gb_per_s = 25;
  double ssd_gb_per_s = 3;
  double remote_gb_per_s = 1;
  Origin origin = Origin::kAssumed;
  std::set<std::string_view> known;  // The names of those that were stated or measured.
  std::string device;                // That they were measured on, or that --device names.
};

struct CostField {
  std::string_view name;
  double Costs::*value;
};
inline constexpr auto kCostFields =
    std::to_array<CostField>({{"tflops", &Costs::tflops},
                              {"fixed_ms", &Costs::fixed_ms},
                              {"bus_gb_per_s", &Costs::bus_gb_per_s},
                              {"ssd_gb_per_s", &Costs::ssd_gb_per_s},
                              {"remote_gb_per_s", &Costs::remote_gb_per_s}});

// The store's size is its server's setting, so only a simulation has this one.
inline constexpr const char* kRemoteSize = "remote_cache_gb";

struct ServerSettings {
  bool wanted() const { return !url.base.empty(); }

  cli::ServerUrl url;
  std::string ca_file;
  std::string model;    // If it is empty, the server must have just one.
  std::string version;  // If it is empty, the server chooses.
  double timeout_s = 60;
};

struct WorkloadSettings {
  std::string data;
  std::string trace;
  TraceOptions trace_options;
  ServerSettings server;  // If wanted, it gets the requests.
  uint64_t max_requests = UINT64_MAX;
  uint64_t warmup_requests = 0;  // Served, but left out of the figures.
  int concurrency = 1;
  double rate = 0;               // Requests a second; 0 is a closed loop.
  int check_requests = -1;       // Below 0, it follows the number of requests.
  double slo_ms = 0;             // Above 0, it finds the highest rate whose p99 is within this.
  double release_hours = 0;      // Above 0, the weights are new after each such time.
  bool states_releases = false;  // Whether that was given, if only as 0.
  double prefetch_lead_ms = 0;   // Above 0, each request is announced so long before.
  int calls_per_visit = 1;
  bool dry_run = false;
  bool simulate = false;
  bool advises = true;         // Whether a simulation also says what to buy.
  int replicas = 1;            // Above 1, a simulation has so many caches, each of the given sizes.
  double target_hit_rate = 0;  // Above 0, a simulation finds the tiers that reach it.
  double scale_users = 0;      // Above 0, a simulation's sizes and rate are for so many users.
  Costs costs;                 // They are measured, unless their origin is kStated.
  // The words given for each option that a simulation can sweep.
  std::map<std::string, std::vector<std::string>> sweeps;

  bool wanted() const { return !data.empty() || !trace.empty(); }
  // How many users each of the workload's stands for.
  double ScaleOf(const Workload& workload) const {
    return scale_users > 0 ? scale_users / workload.facts.users : 1;
  }
};

// The flags refer to both other arguments. Call it before OptionFlags::AddTo.
void AddWorkloadFlags(cli::Command& command, WorkloadSettings& settings, cli::OptionFlags& options);

// Checks the flags against each other. `given` has the names of those on the command line.
Status CheckWorkloadFlags(const WorkloadSettings& settings, const std::set<std::string>& given);

}  // namespace reckv::bench
