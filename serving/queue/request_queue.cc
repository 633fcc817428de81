#include "serving/queue/request_queue.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace reckv::serving {
namespace {

using State = QueuedRequest::State;
using Margin = QueuedRequest::Margin;

// Estimates that shed everything would never be corrected, so then one request runs regardless.
constexpr int kRefusalsBeforeProbe = 8;
constexpr Duration kTimeBeforeProbe = std::chrono::seconds(1);
// Moving a history also takes the bus, and room from another user. So it must spare a wait of this
// many times what its blocks would take to compute, and a good share of the wait that is left.
constexpr double kMoveCost = 6;
constexpr double kMoveGain = 1.25;

}  // namespace

RequestQueue::RequestQueue(const QueueLimits& limits) : limits_(limits) {
  for (size_t processor = 0; processor <= host(); ++processor)
    processors_.emplace_back(limits.on_gpus && processor != host(), limits);
}

QueuedRequest* RequestQueue::Find(RequestId id) {
  const auto found = requests_.find(id);
  return found == requests_.end() ? nullptr : found->second;
}

double RequestQueue::OverrunSeconds(Time now) const {
  double most = 0;
  for (const Processor& processor : processors_)
    most = std::max(most, processor.schedule.OverrunSeconds(now));
  return most;
}

double RequestQueue::BacklogSeconds(size_t processor, size_t size_class, bool with_loads,
                                    Time now) const {
  const Processor& own = processors_[processor];
  const double unstaged = processor == host() ? coming_to_host_[size_class]
                                              : own.staging.BacklogSeconds(size_class, with_loads);
  return own.schedule.BacklogSeconds(size_class, with_loads, now) +
         own.schedule.pace(size_class).Expected(unstaged);
}

// Each other class takes as much time as this one meanwhile, if it has that much work.
double RequestQueue::WaitSeconds(size_t processor, const Work& work, double own_seconds, bool loads,
                                 Time now) const {
  const double ahead = BacklogSeconds(processor, work.size_class(), loads, now);
  double wait = ahead;
  for (size_t size = 0; size < kSizeClasses; ++size) {
    if (size == work.size_class()) continue;
    wait += std::min(BacklogSeconds(processor, size, loads, now),
                     ahead + own_seconds + processors_[processor].schedule.last_hold_seconds(size));
  }
  return wait;
}

size_t RequestQueue::ChooseDevice(const Arrival& arrival, Time now) {
  if (limits_.devices == 1) return 0;
  const Work& pass = arrival.cost.pass;
  const auto least_busy = [&](bool preferred) {
    std::pair<double, size_t> least = {INFINITY, 0};
    for (size_t turn = 0; turn < limits_.devices; ++turn) {
      const size_t device = (next_device_ + turn) % limits_.devices;
      if ((arrival.affinity.devices >> device % 64 & 1) != uint64_t{preferred}) continue;
      const double wait =
          WaitSeconds(device, pass, pass.alone_seconds(), arrival.cost.load_pages > 0, now);
      if (wait < least.first) least = {wait, device};
    }
    return least;
  };
  const auto [wait, device] = least_busy(/*preferred=*/true);
  const double move_seconds = kMoveCost * arrival.affinity.saved_seconds;
  if (wait <= move_seconds) return device;
  const auto [other_wait, other] = least_busy(/*preferred=*/false);
  if (wait <= kMoveGain * other_wait + move_seconds) return device;
  next_device_ = other + 1;
  return other;
}

double RequestQueue::NeededSeconds(const QueuedRequest& request) const {
  if (request.margin == Margin::kNone) return 0;
  const auto needed = [&](size_t processor, const Work& work) {
    const Pace& pace = processors_[processor].schedule.pace(work.size_class());
    return request.margin == Margin::kSafe ? pace.AtMost(work.alone_seconds())
                                           : pace.AtLeast(work.alone_seconds());
  };
  return (request.finishing ? 0 : needed(request.processor, request.cost.pass)) +
         needed(host(), request.cost.finish);
}

std::optional<RequestQueue::Reason> RequestQueue::WhyRefuse(const QueuedRequest& request,
                                                            Time now) const {
  if (request.start_by == Time::max() && request.deadline == Time::max()) return std::nullopt;
  const RequestCost& cost = request.cost;
  const auto wait_on = [&](size_t processor, const Work& work, bool to_the_end) {
    const double own_seconds = to_the_end && work.size_class() > 0 ? work.seconds : 0;
    const double wait = WaitSeconds(processor, work, own_seconds, cost.load_pages > 0, now);
    if (!to_the_end || work.batch_share <= 0) return wait;
    // It needs time for those that will share its batch. Without that, an overloaded queue would
    // run every request alone, and so more slowly than at its capacity.
    const double others = std::clamp(work.seconds * (1 / work.batch_share - 1), 0.0, wait);
    return wait + processors_[processor].schedule.pace(0).AtMost(others);
  };
  const auto wait = [&](bool to_the_end) {
    const double on_device = wait_on(request.processor, cost.pass, to_the_end);
    const double on_host = cost.finishes_apart ? wait_on(host(), cost.finish, to_the_end) : 0;
    return limits_.on_gpus ? std::max(on_device, on_host) : on_device + on_host;
  };
  if (request.start_by != Time::max() && now + FromSeconds(wait(false)) > request.start_by)
    return Reason::kWait;
  if (request.deadline != Time::max() &&
      now + FromSeconds(wait(true) + NeededSeconds(request)) > request.deadline) {
    return Reason::kDeadline;
  }
  return std::nullopt;
}

std::variant<size_t, RequestQueue::Reason> RequestQueue::Admit(const Arrival& arrival, Time now) {
  if (requests_.size() >= limits_.requests) return Reason::kFull;
  const auto led = arrival.history ? leaders_.find(*arrival.history) : leaders_.end();
  QueuedRequest* const leader = led == leaders_.end() ? nullptr : Find(led->second);
  QueuedRequest request = {
      .id = arrival.id,
      .deadline = arrival.deadline,
      .start_by = limits_.max_wait > Duration::zero() ? now + limits_.max_wait : Time::max(),
      .cost = arrival.cost,
      .processor = leader != nullptr ? leader->processor : ChooseDevice(arrival, now),
      .history = arrival.history.value_or(0)};
  if (leader != nullptr || arrival.follows_spare_work) request.state = State::kFollowing;
  if (leader != nullptr) {
    request.cost.pass = arrival.pass_if_cached;
    request.cost.new_tokens = 0;
  }
  Expiries& expiries = processors_[request.processor].expiries;
  const bool idle =
      expiries.empty() && (!arrival.cost.finishes_apart || processors_[host()].expiries.empty());
  if (idle) request.margin = Margin::kHopeful;
  if (const std::optional<Reason> reason = WhyRefuse(request, now)) {
    if (!idle || now >= request.deadline) return *reason;
    if (idle_refusals_++ == 0) first_idle_refusal_ = now;
    if (idle_refusals_ <= kRefusalsBeforeProbe || now - first_idle_refusal_ <= kTimeBeforeProbe)
      return *reason;
    request.margin = Margin::kNone;
  }
  idle_refusals_ = 0;

  // An id that the first two leave behind, if a later allocation fails, is never found.
  if (leader != nullptr) leader->followers.push_back(arrival.id);
  if (leader == nullptr && arrival.history) leaders_[*arrival.history] = arrival.id;
  Expiries expiry = {{ExpiryOf(request), arrival.id}};
  RequestList::Map made;
  QueuedRequest& added = made.emplace(arrival.id, std::move(request)).first->second;
  requests_.emplace(arrival.id, &added);

  added.expiry = expiries.insert(expiries.end(), expiry.extract(expiry.begin()));
  Place(made.extract(made.begin()));
  ++queued_;
  if (const Work& finish = added.cost.finish; added.cost.finishes_apart)
    coming_to_host_[finish.size_class()] += finish.backlog_seconds();
  return added.processor;
}

// The last moment at which it may start.
Time RequestQueue::ExpiryOf(const QueuedRequest& request) const {
  if (request.state == State::kStaging || request.state == State::kRunning) return Time::max();
  if (request.cancelled) return Time::min();
  if (request.deadline == Time::max()) return request.start_by;
  if (request.state == State::kStaged && request.loading() && request.margin != Margin::kNone &&
      std::isinf(request.cost.recompute_seconds)) {
    const double hope = request.margin == Margin::kHopeful ? request.cost.load_seconds / 2 : 0;
    if (request.loaded_by - FromSeconds(hope) > request.deadline) return Time::min();
  }
  return std::min(request.start_by, request.deadline - FromSeconds(NeededSeconds(request)));
}

void RequestQueue::SetExpiry(QueuedRequest& request, size_t from_processor) {
  const Time expiry = ExpiryOf(request);
  if (request.expiry->first == expiry && from_processor == request.processor) return;
  Expiries::node_type node = processors_[from_processor].expiries.extract(request.expiry);
  node.value().first = expiry;
  request.expiry = processors_[request.processor].expiries.insert(std::move(node)).position;
}

void RequestQueue::Place(RequestList::Map::node_type node) {
  const QueuedRequest& request = node.mapped();
  Processor& processor = processors_[request.processor];
  (request.state == State::kStaged ? processor.schedule.ListFor(request)
                                   : processor.staging.ListFor(request))
      .Insert(std::move(node));
}

void RequestQueue::Move(QueuedRequest& request, State state) {
  request.state = state;
  Place(RequestList::Extract(request));
  SetExpiry(request, request.processor);
}

std::optional<size_t> RequestQueue::Cancel(RequestId id) {
  QueuedRequest* const request = Find(id);
  if (request == nullptr) return std::nullopt;
  request->cancelled = true;
  SetExpiry(*request, request->processor);
  if (request->state == State::kRunning) {
    ScheduledBatch& batch = processors_[request->processor].schedule.BatchOf(*request);
    batch.stopped |= batch.pauses();
  }
  return request->processor;
}

std::optional<size_t> RequestQueue::StopFollowing(RequestId id) {
  QueuedRequest* const request = Find(id);
  if (request == nullptr || request->state != State::kFollowing) return std::nullopt;
  Move(*request, State::kWaiting);
  return request->processor;
}

bool RequestQueue::IsStopped(RequestId id) {
  const QueuedRequest* const request = Find(id);
  return request != nullptr && request->state == State::kRunning &&
         processors_[request->processor].schedule.BatchOf(*request).stopped;
}

bool RequestQueue::IsHeldUpByLoads(size_t processor) const {
  const Processor& own = processors_[processor];
  return own.staging.HoldsBackLoads() ||
         (own.schedule.LoadingPages() > 0 && !own.schedule.HasWork());
}

std::optional<bool> RequestQueue::IsLoading(RequestId id) {
  const QueuedRequest* const request = Find(id);
  if (request == nullptr || request->state != State::kStaged) return std::nullopt;
  return request->loading();
}

std::optional<RequestQueue::Drop> RequestQueue::NextToDrop(Processor& processor, Time now) {
  while (!processor.expiries.empty() && processor.expiries.begin()->first < now) {
    QueuedRequest& request = *Find(processor.expiries.begin()->second);
    SetExpiry(request, request.processor);  // The pace may have changed.
    if (request.expiry->first >= now) continue;
    const Drop drop = {request.id, request.cancelled        ? Reason::kCancelled
                                   : now > request.start_by ? Reason::kWait
                                                            : Reason::kDeadline};
    queued_ -= request.finishing ? 0 : 1;
    Erase(request);
    return drop;
  }
  return std::nullopt;
}

std::optional<size_t> RequestQueue::Resume(size_t processor, Time now) {
  BatchSchedule& schedule = processors_[processor].schedule;
  const ScheduledBatch* const batch = schedule.Resume(now);
  return batch == nullptr ? std::nullopt : std::optional(schedule.IndexOf(*batch));
}

RequestQueue::Action RequestQueue::Next(size_t processor, Time now) {
  Processor& own = processors_[processor];
  if (own.expiries.empty()) return Idle();
  if (const std::optional<Drop> drop = NextToDrop(own, now)) return *drop;
  if (QueuedRequest* const request = own.schedule.NextToStream(now)) {
    // It may have been planned to load behind work that has since gone.
    const RequestCost& cost = request->cost;
    if (request->replanned ||
        ToSeconds(request->loaded_by - now) <= cost.pass.alone_seconds() + cost.recompute_seconds) {
      return Started(processor, own.schedule.Stream(*request, now));
    }
    if (own.staging.FreeStagers() > 0) {
      request->replanned = true;
      return StartStaging(*request, /*queued_seconds=*/0.0);
    }
  }
  if (ScheduledBatch* const batch = own.schedule.Start(now)) return Started(processor, *batch);
  if (QueuedRequest* const request = own.staging.Next(now)) return StartStaging(*request, now);
  const Time expiry = own.expiries.empty() ? Time::max() : own.expiries.begin()->first;
  return Idle{std::min({expiry == Time::max() ? expiry : expiry + Duration(1),
                        own.schedule.NextStart(), own.staging.NextRetry()})};
}

std::optional<RequestQueue::Stage> RequestQueue::StageAtOnce(RequestId id, Time now) {
  QueuedRequest& request = *Find(id);
  if (processors_[request.processor].staging.Next(now) != &request) return std::nullopt;
  return StartStaging(request, now);
}

RequestQueue::Stage RequestQueue::StartStaging(QueuedRequest& request, Time now) {
  // Its loads hide behind the work that is staged, and behind the hits that will overtake it.
  // Recomputing them may put it in the next size class. Any longer work would yield.
  const Processor& own = processors_[request.processor];
  const Work& pass = request.cost.pass;
  double queued = request.cost.load_pages > 0 ? 0 : -pass.backlog_seconds();
  for (size_t size = 0; size < std::min(pass.size_class() + 2, kSizeClasses); ++size) {
    queued += own.schedule.BacklogSeconds(size, /*with_loads=*/true, now) +
              own.staging.BacklogSeconds(size, /*with_loads=*/false);
  }
  return StartStaging(request, std::max(queued, 0.0));
}

RequestQueue::Stage RequestQueue::StartStaging(QueuedRequest& request, double queued_seconds) {
  StagingOrder& staging = processors_[request.processor].staging;
  staging.SetHoldsPages(request, false);
  const IfFull if_full = staging.IfFullFor(request);
  staging.SetHoldsPages(request, true);
  request.loaded = false;
  Move(request, State::kStaging);
  return {request.id, request.processor, queued_seconds, if_full, request.replanned};
}

void RequestQueue::Staged(RequestId id, bool has_pages, const RequestCost& cost, Time now) {
  QueuedRequest& request = *Find(id);
  StagingOrder& staging = processors_[request.processor].staging;
  RequestList::Map::node_type node = RequestList::Extract(request);
  staging.SetHoldsPages(request, false);
  const RequestCost before = std::exchange(request.cost, cost);
  request.cost.finish = before.finish;
  request.cost.finishes_apart = before.finishes_apart;
  staging.SetHoldsPages(request, has_pages);
  request.loaded_by = now + FromSeconds(cost.load_seconds);
  request.state = State::kStaged;
  Place(std::move(node));
  SetExpiry(request, request.processor);
}

void RequestQueue::NoRoom(RequestId id, Time now) {
  QueuedRequest& request = *Find(id);
  StagingOrder& staging = processors_[request.processor].staging;
  staging.SetHoldsPages(request, false);
  Move(request, State::kWaiting);
  staging.NoRoom(request, now);
}

void RequestQueue::Loaded(RequestId id, bool replans) {
  QueuedRequest* const request = Find(id);
  if (request == nullptr || request->replanned != replans) return;
  request->loaded = true;
  if (request->state == State::kStaged) Move(*request, State::kStaged);
}

RequestQueue::Run RequestQueue::Started(size_t processor, ScheduledBatch& batch) {
  for (auto& [id, request] : batch.requests) {
    request.state = State::kRunning;
    SetExpiry(request, processor);
  }
  queued_ -= processor == host() ? 0 : batch.requests.size();
  return {processor, processors_[processor].schedule.IndexOf(batch)};
}

void RequestQueue::Finished(const Run& run, bool succeeded, Time now) {
  RequestList& requests = batch(run).requests;
  schedule(run).Finish(batch(run), now);
  while (!requests.empty()) {
    QueuedRequest& request = requests.oldest();
    if (!succeeded || request.finishing || !request.cost.finishes_apart) {
      Erase(request);
      continue;
    }
    LeaveDevice(request);
    RequestList::Map::node_type node = RequestList::Extract(request);
    request.finishing = true;
    request.processor = host();
    request.state = State::kStaged;
    request.start_by = Time::max();
    // Its pass is paid for, so it is shed only if it has no chance.
    request.margin = std::max(request.margin, Margin::kHopeful);
    Place(std::move(node));
    SetExpiry(request, run.processor);
  }
}

void RequestQueue::LeaveDevice(QueuedRequest& request) {
  StagingOrder& staging = processors_[request.processor].staging;
  if (request.holds_pages) staging.RetryNow();
  staging.SetHoldsPages(request, false);
  if (const Work& finish = request.cost.finish; request.cost.finishes_apart) {
    double& coming = coming_to_host_[finish.size_class()];
    coming = std::max(coming - finish.backlog_seconds(), 0.0);
  }
  if (const auto led = leaders_.find(request.history);
      led != leaders_.end() && led->second == request.id) {
    leaders_.erase(led);
  }
  for (const RequestId id : request.followers) StopFollowing(id);
}

void RequestQueue::Erase(QueuedRequest& request) {
  if (!request.finishing) LeaveDevice(request);
  processors_[request.processor].expiries.erase(request.expiry);
  requests_.erase(request.id);
  RequestList::Extract(request);
}

}  // namespace reckv::serving
