#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "device/device.h"
#include "reckv/options.h"
#include "runtime/scheduler.h"
#include "storage/io/io_engine.h"
#include "storage/remote_store.h"

namespace reckv {

class LowerTier;
struct LowerTierSetup;
using OpenLowerTier = std::function<Result<std::unique_ptr<LowerTier>>(const LowerTierSetup&)>;

// Everything outside the runtime that a cache runs on. Tests replace parts to inject faults.
struct Platform {
  // The real thing, as `options` ask for it.
  static Result<Platform> For(const Options& options);

  std::string device_name;
  std::function<Result<Devices>(const PoolShape&)> open_devices;
  std::function<Result<std::unique_ptr<IoEngine>>(const IoEngineSetup&)> open_io_engine;
  std::shared_ptr<Scheduler> scheduler;
  std::function<Result<std::unique_ptr<RemoteStore>>(const RemoteSetup&)> open_remote_store =
      OpenRedisStore;
  // Tiers below those that the options ask for.
  std::vector<OpenLowerTier> extra_tiers = {};
  Topology topology = {};
};

}  // namespace reckv
