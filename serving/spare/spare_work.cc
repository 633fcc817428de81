#include "serving/spare/spare_work.h"

#include <pthread.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "base/bad_alloc.h"
#include "base/hash.h"
#include "base/status.h"

namespace reckv::serving {
namespace {

using Clock = std::chrono::steady_clock;

// So many pieces may wait for their loads on a device, in a quarter of its pool.
constexpr size_t kMaxLoadingPieces = 4;
// Work that waits looks so often whether its user has been forgotten.
constexpr Duration kLookAgain = std::chrono::milliseconds(100);
// The whole queue is searched for such work so often.
constexpr Duration kPurgeInterval = std::chrono::seconds(1);
constexpr Time kAtOnce = {};
// Write-backs let go of their pages without telling anyone.
constexpr Duration kRetryForRoom = std::chrono::milliseconds(1);

}  // namespace

SpareWork::SpareWork(JobWorker& worker, size_t max_tasks, Unblock unblock)
    : worker_(worker),
      unblock_(std::move(unblock)),
      queue_(worker.runner().device_count(), max_tasks) {
  const DeviceChoice& devices = worker.runner().devices();
  if (devices.is_cpu()) lanes_.emplace_back(DeviceUse::Of(-1));
  for (const int ordinal : devices.cuda_ordinals) lanes_.emplace_back(DeviceUse::Of(ordinal));
}

void SpareWork::StartThreads() {
  for (size_t device = 0; worker_.cache() != nullptr && device < lanes_.size(); ++device) {
    Lane& lane = lanes_[device];
    lane.make_room = [this, &lane] { MakeRoom(lane); };
    lane.use.AddPageHolder(lane.make_room);
    lane.thread = std::thread(&SpareWork::Work, this, device);
  }
}

void SpareWork::Close() {
  {
    const MutexLock lock(mutex_);
    closing_ = true;
    queue_.DropAll();
  }
  for (Lane& lane : lanes_) {
    MakeRoom(lane);
    if (lane.thread.joinable()) lane.thread.join();
    lane.use.RemovePageHolder(lane.make_room);
  }
}

uint64_t SpareWork::KeyOf(const PreparedRequest& request) const {
  const size_t page = worker_.pricer().page_size();
  const std::span tokens(request.cache_tokens);
  return Hash64(std::as_bytes(tokens.first(tokens.size() < page ? 0 : page)), request.user);
}

Status SpareWork::Add(Request request, Time arrived, bool announced) {
  const auto task = std::make_shared<SpareTask>(SpareTask{
      {request.user, std::move(request.context), std::move(request.items),
       std::move(request.actions), /*candidates=*/{}, std::move(request.timestamps), request.time},
      arrived});
  KvCache* const cache = worker_.cache();
  const ModelCore& model = worker_.model();
  RECKV_RETURN_IF_ERROR(model.loaded().weights().CheckFile());
  RECKV_ASSIGN_OR_RETURN(task->prepared, model.PrepareInputs(task->request, cache));
  task->prepared.block_keys = &task->block_keys;
  task->key = KeyOf(task->prepared);
  task->bytes = model.PeakBytes(task->request);
  const int32_t pages = task->prepared.history_tokens / worker_.pricer().page_size();
  task->tokens = pages * worker_.pricer().page_size();

  Result<std::vector<BlockPresence>> blocks = Unavailable("it does not fit");
  if (cache != nullptr && task->tokens >= worker_.min_tokens() && pages <= worker_.pool_pages() &&
      task->bytes <= SpareQueue::kMaxBytes && CheckWanted(*task).ok()) {
    const History history = HistoryOf(model.loaded().config(), task->prepared);
    blocks = cache->Peek(history);
    cache->PrefetchSpare(history);  // Reads need not wait for the device.
  }
  const uint64_t preferred = blocks.ok() ? worker_.pricer().AffinityOf(*blocks).devices : 0;

  const MutexLock lock(mutex_);
  if (closing_) return Unavailable("the engine is closed; send the request to another one");
  if (!blocks.ok()) {
    if (announced) queue_.CountDropped();
    return {};
  }
  task->device = ChooseDevice(preferred);
  const Time now = Clock::now();
  queue_.Add(task, announced, now);
  if (std::ranges::all_of(*blocks, &BlockPresence::on_gpu)) {
    queue_.Finish(*task, now);
  } else {
    lanes_[task->device].changed.NotifyOne();
  }
  return {};
}

size_t SpareWork::ChooseDevice(uint64_t preferred) {
  const auto rank = [&](size_t device) {
    return std::tuple((preferred >> device % 64 & 1) == 0, queue_.pending_on(device),
                      lanes_[device].use.wanted());
  };
  size_t best = next_device_ % lanes_.size();
  for (size_t turn = 1; turn < lanes_.size(); ++turn) {
    const size_t device = (next_device_ + turn) % lanes_.size();
    if (rank(device) < rank(best)) best = device;
  }
  if (preferred == 0) next_device_ = best + 1;
  return best;
}

Result<int32_t> SpareWork::CachedTokens(const Request& request) const {
  const KvCache* const cache = worker_.cache();
  const ModelCore& model = worker_.model();
  RECKV_ASSIGN_OR_RETURN(const PreparedRequest prepared, model.Prepare(request, cache));
  if (cache == nullptr) return 0;
  RECKV_ASSIGN_OR_RETURN(const std::vector<BlockPresence> blocks,
                         cache->Peek(HistoryOf(model.loaded().config(), prepared)));
  return worker_.pricer().CachedTokens(worker_.pricer().SourcesOf(blocks));
}

void SpareWork::Claim(const PreparedRequest& request, RequestQueue::Arrival& arrival) {
  if (queue_.empty()) return;
  const uint64_t key = KeyOf(request);
  const MutexLock lock(mutex_);
  queue_.Claim(key, request.history_tokens, arrival.cached_tokens);
  for (Lane& lane : lanes_) {
    const SparePiece* const piece = lane.running;
    if (piece == nullptr || piece->task().key != key || lane.order != Lane::Order::kYield) continue;
    if (lane.left_seconds < piece->compute_seconds() && !arrival.follows_spare_work) {
      lane.order = Lane::Order::kFinish;
      lane.follower = arrival.id;
      lane.use.SetWanted(true);
      arrival.follows_spare_work = true;
      arrival.affinity = {uint64_t{1} << piece->task().device % 64,
                          arrival.affinity.saved_seconds + piece->compute_seconds()};
    } else {
      lane.order = Lane::Order::kStop;
    }
    lane.use.Wake();
  }
}

void SpareWork::MakeRoom(Lane& lane) {
  const MutexLock lock(mutex_);
  lane.makes_room = true;
  if (lane.order == Lane::Order::kYield) lane.order = Lane::Order::kStop;
  lane.changed.NotifyOne();
  lane.use.Wake();
}

bool SpareWork::HasCapacityToSpare(Time now) const {
  return std::ranges::any_of(lanes_,
                             [&](const Lane& lane) { return lane.use.HasCapacityToSpare(now); });
}

PrefetchStats SpareWork::Stats() const {
  const MutexLock lock(mutex_);
  queue_.Expire(Clock::now());
  return queue_.stats();
}

Status SpareWork::CheckWanted(const SpareTask& task) const {
  if (!worker_.cache()->ForgottenSince(task.request.user, task.arrived)) return {};
  return Unavailable("its user has been forgotten");
}

void SpareWork::DropForgotten() {
  std::vector<SpareQueue::Task> tasks;
  {
    const Time now = Clock::now();
    const MutexLock lock(mutex_);
    if (now < next_purge_) return;
    next_purge_ = now + kPurgeInterval;
    tasks = queue_.PendingTasks();
  }
  for (const SpareQueue::Task& task : tasks) {
    if (CheckWanted(*task).ok()) continue;
    const MutexLock lock(mutex_);
    queue_.Drop(*task);
  }
}

bool SpareWork::Lane::TakeTurn() {
  return use.TakeTurn(Clock::now() + kLookAgain, [&] { return order != Order::kYield; });
}

void SpareWork::Work(size_t device) {
  pthread_setname_np(pthread_self(), "reckv-spare");
  worker_.BindThreadNear(device);
  PrepareThreadForBadAlloc();
  const MutexLock lock(mutex_);
  Lane& lane = lanes_[device];
  while (!closing_ || !lane.pieces.empty()) {
    Time until = kAtOnce;
    try {
      until = Advance(device);
    } catch (const std::bad_alloc&) {
      queue_.DropAll();
    }
    if (until == Time::max()) {
      lane.changed.Wait(mutex_);
    } else if (until != kAtOnce) {
      lane.changed.WaitUntil(mutex_, until);
    }
  }
}

Time SpareWork::Advance(size_t device) {
  Lane& lane = lanes_[device];
  const Time now = Clock::now();
  const Time expiry = queue_.Expire(now);
  lane.order = Lane::Order::kYield;
  lane.makes_room &= !lane.pieces.empty();
  int64_t loading_pages = 0;
  for (auto open = lane.pieces.begin(); open != lane.pieces.end(); ++open) {
    const bool unwanted = lane.makes_room || !queue_.IsPending(open->piece.task().key);
    if (unwanted || open->loaded) {
      unwanted ? Release(lane, open) : Run(lane, open);
      return kAtOnce;
    }
    loading_pages += open->piece.pages();
  }
  if (lane.pieces.size() < kMaxLoadingPieces && 4 * loading_pages <= worker_.pool_pages()) {
    const auto is_loading = [&](uint64_t key) {
      return std::ranges::any_of(lane.pieces,
                                 [&](const Open& open) { return open.piece.task().key == key; });
    };
    if (const SpareQueue::Task task = queue_.Next(device, is_loading, now))
      return Begin(lane, task);
  }
  return lane.pieces.empty() ? expiry : now + kLookAgain;
}

Time SpareWork::Begin(Lane& lane, const SpareQueue::Task& task) {
  const auto open = lane.pieces.insert(lane.pieces.end(), {SparePiece(task)});
  // The engine does these two in the opposite order, so no request waits for a paused piece's
  // pages.
  lane.use.SetHoldsPages(true);
  if (lane.use.wanted()) {
    Release(lane, open);
    AwaitIdle(lane, *task);
    return kAtOnce;
  }
  const auto on_loaded = [this, &lane, open] {
    const MutexLock lock(mutex_);
    open->loaded = true;
    lane.changed.NotifyOne();
  };
  Status status;
  {
    const MutexUnlock unlock(mutex_);
    DropForgotten();
    status = CheckWanted(*task);
    if (status.ok()) status = open->piece.Begin(worker_, on_loaded);
  }
  if (status.ok()) {
    open->loaded |= !open->piece.loading();
    return kAtOnce;
  }
  Release(lane, open);
  if (status.code() == StatusCode::kResourceExhausted) return Clock::now() + kRetryForRoom;
  queue_.Drop(*task);
  return kAtOnce;
}

void SpareWork::AwaitIdle(Lane& lane, const SpareTask& task) {
  {
    const MutexUnlock unlock(mutex_);
    if (lane.TakeTurn()) return lane.use.EndTurn();
    DropForgotten();
    if (CheckWanted(task).ok()) return;
  }
  queue_.Drop(task);
}

void SpareWork::Run(Lane& lane, Pieces::iterator open) {
  SparePiece& piece = open->piece;
  lane.running = &piece;
  lane.left_seconds = INFINITY;
  Status status;
  {
    const MutexUnlock unlock(mutex_);
    status = CatchingBadAlloc([&] { return RunYielding(lane, piece); });
  }
  lane.running = nullptr;
  const SpareTask& task = piece.task();
  if (status.ok()) computed_tokens_ += piece.computed_tokens();
  if (status.ok() && task.done_tokens == task.tokens) queue_.Finish(task, Clock::now());
  if (!status.ok() && lane.order != Lane::Order::kStop) queue_.Drop(task);
  const std::optional<RequestId> follower = std::exchange(lane.follower, std::nullopt);
  Release(lane, open);
  if (!follower) return;
  const MutexUnlock unlock(mutex_);
  unblock_(*follower);
  lane.use.SetWanted(false);
}

Status SpareWork::RunYielding(Lane& lane, SparePiece& piece) {
  bool in_turn = false;
  const absl::Cleanup end_turn = [&] {
    if (in_turn) lane.use.EndTurn();
  };
  const auto await_turn = [&](double left_seconds) -> Status {
    lane.left_seconds = left_seconds;
    if (std::exchange(in_turn, false)) lane.use.EndTurn();
    while (!in_turn && lane.order == Lane::Order::kYield) {
      in_turn = lane.TakeTurn();
      if (in_turn) break;
      DropForgotten();
      RECKV_RETURN_IF_ERROR(CheckWanted(piece.task()));
    }
    return lane.order == Lane::Order::kStop ? Unavailable("it was stopped") : Status();
  };
  const auto must_yield = [&] { return lane.use.wanted() && lane.order == Lane::Order::kYield; };
  RECKV_RETURN_IF_ERROR(piece.Run(worker_, await_turn, must_yield));
  return CheckWanted(piece.task());
}

void SpareWork::Release(Lane& lane, Pieces::iterator open) {
  Pieces released;
  released.splice(released.end(), lane.pieces, open);
  {
    const MutexUnlock unlock(mutex_);  // Dropping a step takes the cache's lock.
    released.clear();
  }
  lane.use.SetHoldsPages(false);
}

}  // namespace reckv::serving
