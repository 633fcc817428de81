#include "cli/cleanup.h"

#include <utility>
#include <vector>

namespace reckv::cli {
namespace {

struct Registry {
  std::recursive_mutex mutex;
  std::vector<std::shared_ptr<std::function<void()>>> functions;
};

// Never destroyed: a signal may come while the process exits.
Registry& TheRegistry() {
  static auto* const registry = new Registry;
  return *registry;
}

}  // namespace

Cleanup::Cleanup(std::function<void()> function)
    : function_(std::make_shared<std::function<void()>>(std::move(function))) {
  const auto deferred = DeferSignals();
  TheRegistry().functions.push_back(function_);
}

Cleanup::~Cleanup() {
  if (!function_) return;
  const auto deferred = DeferSignals();
  if (std::erase(TheRegistry().functions, function_) > 0) (*function_)();
}

std::unique_lock<std::recursive_mutex> Cleanup::DeferSignals() {
  return std::unique_lock(TheRegistry().mutex);
}

void Cleanup::RunAllForExit() {
  TheRegistry().mutex.lock();
  for (const auto& function : std::exchange(TheRegistry().functions, {})) (*function)();
}

}  // namespace reckv::cli
