#include "serving/request_queue.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace reckv::serving {
namespace {

// A history with more new tokens than this is worth waiting for, and is not staged far ahead.
constexpr int64_t kFewTokens = 128;
// Write-backs let go of their pages without telling anyone.
constexpr Duration kRoomRetry = std::chrono::milliseconds(2);
// Estimates that shed everything would never be corrected, so then one request runs regardless.
constexpr int kRefusalsBeforeProbe = 8;
constexpr Duration kTimeBeforeProbe = std::chrono::seconds(1);
// About how much of a long batch a short request waits for.
constexpr double kLayerShare = 0.125;

Time Before(Time time, double seconds) {
  return time == Time::max() ? time : time - FromSeconds(seconds);
}

}  // namespace

double RequestQueue::AtMost(double seconds) const {
  return seconds * (1.1 * slowness_ + 4 * jitter_);
}

double RequestQueue::SpentSeconds(const Batch& batch, Time now) const {
  return batch.spent_seconds + (batch.paused ? 0 : ToSeconds(now - batch.resumed_at));
}

double RequestQueue::RemainingSeconds(const Batch& batch, Time now) const {
  return std::max(Expected(batch.seconds) - SpentSeconds(batch, now), 0.0);
}

double RequestQueue::OverrunSeconds(Time now) const {
  double most = 0;
  for (const auto& [id, batch] : batches_)
    most = std::max(most, SpentSeconds(batch, now) - AtMost(batch.seconds));
  return most;
}

bool RequestQueue::IsLoading(const Batch& batch) const {
  return std::ranges::any_of(batch.ids, [&](Id id) { return entries_.at(id).loading(); });
}

double RequestQueue::BacklogSeconds(Time now, const RequestCost* newcomer) const {
  const auto share = [&](int64_t tokens, bool loading) {
    if (newcomer == nullptr) return 1.0;
    if (loading && newcomer->load_pages == 0) return 0.0;
    return IsLong(tokens) && !IsLong(newcomer->tokens) ? kLayerShare : 1.0;
  };
  double seconds = 0;
  for (const auto& [id, batch] : batches_)
    seconds += RemainingSeconds(batch, now) * share(batch.tokens, IsLoading(batch));
  for (const auto& [id, entry] : entries_) {
    // A request that is being planned goes before those that still wait.
    if (entry.state == State::kRunning || (newcomer == nullptr && entry.state == State::kWaiting))
      continue;
    const RequestCost& cost = entry.cost;
    const double of_batch = std::min(1.0 * cost.tokens / limits_.batch_tokens, 1.0);
    seconds += Expected(cost.seconds + cost.fixed_seconds * of_batch) *
               share(cost.tokens, entry.loading());
  }
  return seconds / static_cast<double>(limits_.devices);
}

std::optional<RequestQueue::Reason> RequestQueue::WhyRefuse(const Entry& entry, Time now) const {
  if (entry.start_by == Time::max() && entry.deadline == Time::max()) return std::nullopt;
  const RequestCost& cost = entry.cost;
  const double wait = BacklogSeconds(now, &cost);
  if (now + FromSeconds(wait) > entry.start_by) return Reason::kWait;
  // It needs time for those that will share its batch. Without that, an overloaded queue would
  // run every request alone, and so more slowly than at its capacity.
  const double others =
      cost.seconds * (1.0 * limits_.batch_tokens / std::max<int64_t>(cost.tokens, 1) - 1);
  const double own = cost.fixed_seconds + cost.seconds + std::clamp(others, 0.0, wait);
  if (now + FromSeconds(wait + AtMost(own)) > entry.deadline) return Reason::kDeadline;
  return std::nullopt;
}

std::optional<RequestQueue::Reason> RequestQueue::Admit(const Arrival& arrival, Time now) {
  if (entries_.size() >= limits_.requests) return Reason::kFull;
  Entry entry = {
      .deadline = arrival.deadline,
      .start_by = limits_.max_wait > Duration::zero() ? now + limits_.max_wait : Time::max(),
      .cost = arrival.cost,
      .history = arrival.history,
      .state = arrival.uses_cache ? State::kWaiting : State::kStaged};
  if (arrival.uses_cache && entry.cost.new_tokens > kFewTokens) {
    const auto same = std::ranges::find_if(entries_, [&](const auto& other) {
      return other.second.history == entry.history && other.second.cost.new_tokens > kFewTokens;
    });
    if (same != entries_.end()) {
      entry.leader = same->first;
      entry.cost.seconds -= std::exchange(entry.cost.history_seconds, 0);
      entry.cost.tokens -= std::exchange(entry.cost.new_tokens, 0);
    }
  }
  if (const std::optional<Reason> reason = WhyRefuse(entry, now)) {
    if (!entries_.empty() || now >= entry.deadline) return reason;
    if (idle_refusals_++ == 0) first_idle_refusal_ = now;
    entry.probe =
        idle_refusals_ > kRefusalsBeforeProbe && now - first_idle_refusal_ > kTimeBeforeProbe;
    if (!entry.probe) return reason;
  }
  idle_refusals_ = 0;
  entries_.emplace_hint(entries_.end(), arrival.id, entry);
  return std::nullopt;
}

bool RequestQueue::Cancel(Id id) {
  const auto found = entries_.find(id);
  if (found == entries_.end()) return false;
  found->second.cancelled = true;
  if (found->second.state != State::kRunning || !found->second.loading()) return false;
  batches_.at(id).abandoned = true;
  return true;
}

// The last moment at which it may start.
Time RequestQueue::ExpiryOf(const Entry& entry) const {
  const double seconds = entry.probe ? 0 : AtMost(entry.cost.fixed_seconds + entry.cost.seconds);
  return std::min(entry.start_by, Before(entry.deadline, seconds));
}

RequestQueue::Action RequestQueue::Next(Time now) {
  Time wake = Time::max();
  for (const auto& [id, entry] : entries_) {
    if (entry.state == State::kStaging || entry.state == State::kRunning) continue;
    const bool loads_too_late = entry.state == State::kStaged && entry.loading() && !entry.probe &&
                                entry.loaded_by > entry.deadline &&
                                std::isinf(entry.cost.recompute_seconds);
    const Time expiry = ExpiryOf(entry);
    if (entry.cancelled || now > expiry || loads_too_late) {
      const Drop drop = {id, entry.cancelled        ? Reason::kCancelled
                             : now > entry.start_by ? Reason::kWait
                                                    : Reason::kDeadline};
      entries_.erase(drop.id);
      return drop;
    }
    if (expiry != Time::max()) wake = std::min(wake, expiry + Duration(1));
    if (entry.state == State::kWaiting && entry.retry_at > now)
      wake = std::min(wake, entry.retry_at);
  }
  for (size_t device = 0; device < limits_.devices; ++device) {
    if (std::optional<Action> action = NextOnDevice(device, now)) return *std::move(action);
  }
  if (const std::optional<Stage> stage = NextToStage(now)) return *stage;
  return Idle{wake};
}

std::optional<RequestQueue::Action> RequestQueue::NextOnDevice(size_t device, Time now) {
  size_t batches = 0;
  bool streaming = false;
  bool claimed = false;
  Batch* yielding = nullptr;
  for (auto& [id, batch] : batches_) {
    if (batch.device != device) continue;
    if (!batch.paused) return std::nullopt;
    ++batches;
    streaming |= IsLoading(batch);
    claimed |= batch.wants_device;
    if (batch.yielding) yielding = &batch;
  }
  if (batches == kMaxBatchesPerDevice) return std::nullopt;
  if (yielding != nullptr) {
    Batch preempting = FormPreemptingBatch(*yielding, now);
    if (preempting.ids.empty()) return std::nullopt;
    yielding->yielding = false;
    yielding->lent_seconds += preempting.seconds;
    return Start(std::move(preempting), now);
  }
  if (claimed) return std::nullopt;

  Batch batch = FormBatch(device, INFINITY, now);
  batch.may_yield = IsLong(batch.tokens);
  // An idle device starts on a request whose layers are still arriving. So does a busy one if they
  // are long overdue, since only a batch can give up on them.
  for (auto& [id, entry] : entries_) {
    if (streaming || batches + 1 == kMaxBatchesPerDevice) break;
    if (entry.state != State::kStaged || entry.device != device || !entry.loading()) continue;
    const RequestCost& cost = entry.cost;
    const double left = ToSeconds(entry.loaded_by - now);
    if (!batch.ids.empty() && -left < cost.recompute_seconds) continue;
    // It was planned to load behind work that has since gone.
    if (left > cost.fixed_seconds + cost.seconds + cost.recompute_seconds && !entry.restaged) {
      if (staging_ == limits_.stagers) break;
      entry.restaged = true;
      return StartStaging(id, /*queued_seconds=*/0);
    }
    return Start({.ids = {id},
                  .device = device,
                  .seconds = cost.fixed_seconds + cost.seconds,
                  .tokens = cost.tokens,
                  .deadline = entry.deadline,
                  .may_yield = IsLong(cost.tokens)},
                 now);
  }
  if (batch.ids.empty()) return std::nullopt;
  return Start(std::move(batch), now);
}

RequestQueue::Batch RequestQueue::FormBatch(size_t device, double most_seconds, Time now) const {
  Batch batch = {.device = device};
  bool cached = false;
  for (const auto& [id, entry] : entries_) {
    if (entry.state != State::kStaged || entry.loading() || entry.cancelled ||
        entry.device.value_or(device) != device) {
      continue;
    }
    const bool first = batch.ids.empty();
    const double seconds = (first ? entry.cost.fixed_seconds : batch.seconds) + entry.cost.seconds;
    const int64_t tokens = batch.tokens + std::max<int64_t>(entry.cost.tokens, 1);
    const Time deadline = std::min(batch.deadline, entry.deadline);
    if (seconds > most_seconds) continue;
    if (!first && (entry.device.has_value() != cached || tokens > limits_.batch_tokens ||
                   now > Before(deadline, AtMost(seconds)))) {
      continue;
    }
    cached = entry.device.has_value();
    batch.ids.push_back(id);
    batch.seconds = seconds;
    batch.tokens = tokens;
    batch.deadline = deadline;
    if (tokens >= limits_.batch_tokens) break;
  }
  return batch;
}

// Yielding at most doubles a batch's time, and never costs it its deadline.
RequestQueue::Batch RequestQueue::FormPreemptingBatch(const Batch& yielding, Time now) const {
  const double left = RemainingSeconds(yielding, now) / slowness_;
  double most = std::min(left / 2, yielding.seconds - yielding.lent_seconds);
  if (yielding.deadline != Time::max())
    most = std::min(most, ToSeconds(yielding.deadline - now) / AtMost(1) - left);
  return FormBatch(yielding.device, most, now);
}

RequestQueue::Run RequestQueue::Start(Batch batch, Time now) {
  for (const Id id : batch.ids) entries_.at(id).state = State::kRunning;
  running_ += batch.ids.size();
  batch.resumed_at = now;
  Run run = {batch.ids, batch.device, batch.may_yield || IsLoading(batch)};
  batches_.emplace(run.ids.front(), std::move(batch));
  return run;
}

// In order of arrival, but within two budgets. Loads may take half of the pool, so that a slow disk
// leaves room for hits. New histories gain nothing from an early start, so few get their pages
// early.
std::optional<RequestQueue::Stage> RequestQueue::NextToStage(Time now) {
  if (staging_ == limits_.stagers) return std::nullopt;
  int64_t loading_pages = 0;
  int64_t new_tokens = 0;
  for (const auto& [id, entry] : entries_) {
    if (entry.state == State::kWaiting) continue;
    if (entry.loading()) {
      loading_pages += entry.cost.load_pages;
    } else if (entry.state != State::kRunning && entry.cost.new_tokens > kFewTokens) {
      new_tokens += entry.cost.new_tokens;
    }
  }
  // The last stager is kept for requests that ask no server.
  bool loads_wait = staging_ > 0 && staging_ + 1 == limits_.stagers;
  bool new_histories_wait =
      new_tokens >= 2 * limits_.batch_tokens * static_cast<int64_t>(limits_.devices);
  for (const auto& [id, entry] : entries_) {
    if (entry.state != State::kWaiting || (entry.leader && entries_.contains(*entry.leader)))
      continue;
    if (entry.retry_at > now) {
      // Only hits overtake a request that waits for room, and only while loads keep it waiting
      // anyway.
      if (loading_pages == 0) break;
      loads_wait = new_histories_wait = true;
      continue;
    }
    const RequestCost& cost = entry.cost;
    loads_wait |= cost.load_pages > 0 && loading_pages > 0 &&
                  2 * (loading_pages + cost.load_pages) > limits_.pool_pages;
    if ((cost.load_pages > 0 && loads_wait) || (cost.new_tokens > kFewTokens && new_histories_wait))
      continue;
    return StartStaging(id, BacklogSeconds(now, nullptr));
  }
  return std::nullopt;
}

RequestQueue::Stage RequestQueue::StartStaging(Id id, double queued_seconds) {
  const bool alone = std::ranges::all_of(entries_, [&](const auto& other) {
    const Entry& entry = other.second;
    return other.first == id || (entry.state != State::kStaging && !entry.device);
  });
  Entry& entry = entries_.at(id);
  entry.state = State::kStaging;
  entry.device.reset();
  entry.loaded = false;
  ++staging_;
  return {id, queued_seconds, alone};
}

void RequestQueue::Staged(Id id, std::optional<size_t> device, const RequestCost& cost, Time now) {
  Entry& entry = entries_.at(id);
  entry.state = State::kStaged;
  entry.device = device;
  entry.cost = cost;
  entry.loaded_by = now + FromSeconds(cost.load_seconds);
  --staging_;
}

void RequestQueue::NoRoom(Id id, Time now) {
  Entry& entry = entries_.at(id);
  entry.state = State::kWaiting;
  entry.retry_at = now + kRoomRetry;
  --staging_;
}

void RequestQueue::Loaded(Id id) {
  if (const auto found = entries_.find(id); found != entries_.end()) found->second.loaded = true;
}

bool RequestQueue::Pause(Id batch_id, Time now) {
  Batch& batch = batches_.at(batch_id);
  const auto on_device = std::ranges::count_if(
      batches_, [&](const auto& other) { return other.second.device == batch.device; });
  batch.yielding = batch.may_yield && std::cmp_less(on_device, kMaxBatchesPerDevice) &&
                   !FormPreemptingBatch(batch, now).ids.empty();
  if (!batch.yielding && !IsLoading(batch)) return false;
  batch.spent_seconds = SpentSeconds(batch, now);
  batch.paused = true;
  return true;
}

bool RequestQueue::Resume(Id batch_id, Time now) {
  Batch& batch = batches_.at(batch_id);
  batch.wants_device = true;
  if (batch.yielding && !FormPreemptingBatch(batch, now).ids.empty()) return false;
  batch.yielding = false;
  if (std::ranges::any_of(batches_, [&](const auto& other) {
        return other.second.device == batch.device && !other.second.paused;
      })) {
    return false;
  }
  batch.paused = batch.wants_device = false;
  batch.resumed_at = now;
  return true;
}

void RequestQueue::Finished(Id batch_id, Time now) {
  const Batch batch = std::move(batches_.extract(batch_id).mapped());
  for (const Id id : batch.ids) entries_.erase(id);
  running_ -= batch.ids.size();
  for (auto& [id, entry] : entries_) entry.retry_at = Time::min();
  if (batch.seconds <= 0 || batch.abandoned) return;
  // As TCP follows its round trips. A thread that lost its core counts for only so much.
  const double error =
      std::clamp(SpentSeconds(batch, now) / batch.seconds, slowness_ / 4, slowness_ * 2) -
      slowness_;
  slowness_ += error / 8;
  jitter_ += (std::abs(error) - jitter_) / 16;
}

}  // namespace reckv::serving
