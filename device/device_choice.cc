#include "device/device_choice.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/log.h"
#include "base/mutex.h"
#include "base/quote.h"
#include "base/status.h"
#include "device/cpu/cpu_device.h"
#include "device/cuda/gpus.h"

namespace reckv {
namespace {

// The GPUs that `option` asks for.
Result<DeviceChoice> Parse(std::string_view option) {
  if (option == "cpu") return DeviceChoice{};
  if (option == "cuda" || option == "auto") return DeviceChoice{{0}};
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

Status CheckGpus(const std::vector<int>& ordinals) {
  RECKV_ASSIGN_OR_RETURN(const int count, cuda::CountGpus());
  for (const int ordinal : ordinals) {
    if (ordinal >= count) {
      return Unavailable("there is no GPU %d (the last is %d)", ordinal, count - 1);
    }
    RECKV_RETURN_IF_ERROR(cuda::CheckGpu(ordinal));
  }
  return {};
}

// Every model and every cache asks, and one answer is enough for them all.
void SayOnceWhyNoGpu(const std::string& reason) {
  static Mutex mutex;
  static std::string said;
  const MutexLock lock(mutex);
  if (std::exchange(said, reason) != reason) LogInfo("device auto takes the CPU: %s", reason);
}

}  // namespace

DeviceChoice DeviceChoice::FirstGpus(size_t count) {
  DeviceChoice choice = {std::vector<int>(count)};
  std::iota(choice.cuda_ordinals.begin(), choice.cuda_ordinals.end(), 0);
  return choice;
}

std::string DeviceChoice::name() const {
  return is_cpu() ? "cpu" : "cuda:" + absl::StrJoin(cuda_ordinals, ",");
}

Result<DeviceChoice> ChooseDevice(std::string_view option) {
  RECKV_ASSIGN_OR_RETURN(DeviceChoice choice, Parse(option));
  if (choice.is_cpu()) return choice;
  const Status usable = CheckGpus(choice.cuda_ordinals);
  if (usable.ok()) return choice;
  if (option != "auto") {
    return InvalidArgument("device is %s, but %s; fix that, or use cpu or auto", Quote(option),
                           usable.message());
  }
  SayOnceWhyNoGpu(usable.message());
  return DeviceChoice{};
}

Result<Devices> OpenDevices(const DeviceChoice& choice, const PoolShape& shape) {
  return choice.is_cpu() ? OpenCpuDevice(shape) : cuda::OpenGpus(choice.cuda_ordinals, shape);
}

}  // namespace reckv
