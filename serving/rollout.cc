#include "serving/rollout.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "serving/spare/spare_work.h"

namespace reckv::serving {
namespace {

// An older version answers only if a newer one would find less than this share of its tokens.
constexpr double kWarmEnough = 0.875;

// Gives nothing if the version would refuse one of the requests.
std::optional<double> CachedTokens(Engine& engine, std::span<const Request> requests) {
  double tokens = 0;
  for (const Request& request : requests) {
    const Result<int32_t> cached = SpareWorkOf(engine).CachedTokens(request);
    if (!cached.ok()) return std::nullopt;
    tokens += *cached;
  }
  return tokens;
}

void Warm(Engine& engine, const Request& request, Time arrived) {
  static_cast<void>(SpareWorkOf(engine).Add(request, arrived, /*announced=*/false));
}

}  // namespace

size_t Rollout::Choose(std::span<const Version> versions, std::span<const Request> requests) {
  size_t chosen = versions.size() - 1;
  uint64_t oldest_serial = 0;
  {
    const MutexLock lock(mutex_);
    if (moved_to_.size() >= kMaxMovedUsers) return chosen;
    for (const Request& request : requests) {
      if (const auto moved = moved_to_.find(request.user); moved != moved_to_.end())
        oldest_serial = std::max(oldest_serial, moved->second);
    }
  }
  Engine& newest = *versions.back().engine;
  if (chosen == 0 || versions[chosen - 1].serial < oldest_serial) return chosen;
  // A call of many users could fill the device for long, however idle that is now.
  if (requests.size() == 1 &&
      SpareWorkOf(newest).HasCapacityToSpare(std::chrono::steady_clock::now())) {
    return chosen;
  }
  // A request that the newest version refuses fails from now on, and not only minutes later.
  std::optional<double> most = CachedTokens(newest, requests);
  for (size_t older = chosen; most && older > 0 && versions[older - 1].serial >= oldest_serial;) {
    --older;
    const std::optional<double> cached = CachedTokens(*versions[older].engine, requests);
    if (!cached || kWarmEnough * *cached <= *most) continue;
    chosen = older;
    most = cached;
  }
  return chosen;
}

size_t Rollout::Route(std::span<const Version> versions, std::span<const Request> requests,
                      Time arrived) {
  const size_t chosen = Choose(versions, requests);
  for (const Request& request : requests) {
    if (chosen + 1 < versions.size()) Warm(*versions.back().engine, request, arrived);
    if (chosen == 0) continue;
    const MutexLock lock(mutex_);
    if (moved_to_.size() >= kMaxMovedUsers) continue;
    uint64_t& serial = moved_to_[request.user];
    serial = std::max(serial, versions[chosen].serial);
  }
  return chosen;
}

Status Rollout::Prefetch(std::span<const Version> versions, Request request, Time arrived) {
  const size_t chosen = Choose(versions, {&request, 1});
  if (chosen + 1 < versions.size()) Warm(*versions.back().engine, request, arrived);
  return versions[chosen].engine->Prefetch(std::move(request), arrived);
}

}  // namespace reckv::serving
