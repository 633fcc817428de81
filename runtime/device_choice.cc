#include "runtime/device_choice.h"

#include <algorithm>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/quote.h"
#include "base/status.h"
#include "runtime/cpu/cpu_device.h"

namespace reckv {
namespace {

// The GPUs that `option` names; "auto" names none.
Result<DeviceChoice> Parse(std::string_view option) {
  if (option == "cpu" || option == "auto") return DeviceChoice{};
  if (option == "cuda") return DeviceChoice{{0}};
  const Status refusal = InvalidArgument(
      "device is %s; give auto, cpu, cuda, or cuda: and distinct GPU numbers, such as cuda:0,1",
      Quote(option));
  absl::string_view list(option.data(), option.size());
  if (!absl::ConsumePrefix(&list, "cuda:")) return refusal;
  DeviceChoice choice;
  for (const absl::string_view word : absl::StrSplit(list, ',')) {
    int ordinal = 0;
    if (!absl::SimpleAtoi(word, &ordinal) || ordinal < 0 ||
        std::ranges::count(choice.cuda_ordinals, ordinal) > 0) {
      return refusal;
    }
    choice.cuda_ordinals.push_back(ordinal);
  }
  return choice;
}

}  // namespace

std::string DeviceChoice::name() const {
  return is_cpu() ? "cpu" : "cuda:" + absl::StrJoin(cuda_ordinals, ",");
}

Status CheckDeviceOption(std::string_view option) { return Parse(option).status(); }

Result<DeviceChoice> ChooseDevice(std::string_view option) {
  RECKV_ASSIGN_OR_RETURN(DeviceChoice choice, Parse(option));
  if (choice.is_cpu()) return choice;
  return InvalidArgument("device is %s, but this build has no CUDA back end; use cpu or auto",
                         Quote(option));
}

Result<Devices> OpenDevices(const DeviceChoice& /*choice*/, const PoolShape& shape) {
  RECKV_ASSIGN_OR_RETURN(std::unique_ptr<Device> device, OpenCpuDevice(shape));
  Devices devices;
  devices.push_back(std::move(device));
  return devices;
}

}  // namespace reckv
