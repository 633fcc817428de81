#include "runtime/platform.h"

#include <utility>

#include "base/status.h"
#include "device/device_choice.h"

namespace reckv {

Result<Platform> Platform::For(const Options& options) {
  RECKV_ASSIGN_OR_RETURN(const DeviceChoice choice, ChooseDevice(options.device));
  RECKV_ASSIGN_OR_RETURN(std::shared_ptr<Scheduler> scheduler, NewThreadScheduler());
  return Platform{
      .device_name = choice.name(),
      .open_devices = [choice](const PoolShape& shape) { return OpenDevices(choice, shape); },
      .open_io_engine = std::bind_front(OpenIoEngine, options.io_engine),
      .scheduler = std::move(scheduler),
      .topology = choice.is_cpu() ? Topology() : Topology::OfThisProcess()};
}

}  // namespace reckv
