#include "runtime/step/reservations.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "runtime/index/ascending_slots.h"

namespace reckv {
namespace {

// A commit also waits to hear that its loads have arrived, since its new blocks rest on them.
bool IsOver(const Reservation& batch) {
  const auto is_arriving = [](const Reservation::Page& page) {
    return page.upload && page.upload->state != Upload::State::kFinished;
  };
  return batch.marks.empty() &&
         !(batch.commit && batch.loads && std::ranges::any_of(batch.pages, is_arriving));
}

}  // namespace

Reservations::Reservations(Context& context, Tiers& tiers, Reader& reader, Uploader& uploader,
                           Downloader& downloader)
    : context_(context),
      tiers_(tiers),
      reader_(reader),
      uploader_(uploader),
      downloader_(downloader),
      lookup_(context, tiers, reader, uploader),
      open_steps_(tiers.gpus.size()),
      open_pages_(tiers.gpus.size()),
      announced_room_(tiers.gpus.size()),
      queue_moved_at_(tiers.gpus.size()) {}

std::vector<size_t> Reservations::Missing(Reservation& batch, const BeginOptions& begin) const {
  batch.gpu = lookup_.ChooseGpu(batch, begin, open_steps_);
  return lookup_.Missing(batch);
}

double Reservations::EstimateSavedSeconds(Reservation& batch, const BeginOptions& begin) const {
  batch.gpu = lookup_.ChooseGpu(batch, begin, open_steps_);
  const Matches matches = lookup_.Match(batch, begin);
  ReleasePages(batch);
  double saving = -batch.planned_stall_seconds;
  for (size_t i = 0; i < batch.blocks.size(); ++i) {
    if (matches.routes[i] == Route::kCompute) continue;
    const auto position = static_cast<int32_t>(batch.blocks[i].position);
    saving += begin.cost->Seconds({position, position + context_.shape.page_size});
    if (IsLoad(matches.routes[i]))
      saving -= begin.cost->restore_seconds_per_token * context_.shape.page_size;
  }
  return std::max(saving, 0.0);
}

bool Reservations::TryGrant(Reservation& batch, const BeginOptions& begin) {
  batch.gpu = lookup_.ChooseGpu(batch, begin, open_steps_);
  const Matches matches = lookup_.Match(batch, begin);
  // A user whom another version is serving will come, and real requests bound the number of those.
  for (Sequence& sequence : batch.sequences) {
    if (!batch.spare) break;
    const bool active = recent_.IsActiveElsewhere(sequence.user, batch.version, context_.Now());
    sequence.use = active ? Use::kReturning : Use::kSpare;
  }
  const size_t in_place = matches.unread + std::ranges::count(matches.routes, Route::kResident);
  batch.adds_blocks = in_place < batch.blocks.size();
  const size_t needed = batch.pages.size() - matches.shared_uploads - in_place;
  bool fits = needed <= tiers_.gpus[batch.gpu].index.available();
  // Filling fails only if other threads have taken the room meanwhile.
  for (const Sequence& sequence : batch.sequences)
    fits = fits && Fill(batch, sequence, sequence.BlocksOf(matches.routes), begin.prefix_only);
  if (!fits) {
    LeaveUploads(batch);
    ReleasePages(batch);
    batch.loads = nullptr;
    AnnounceRoom();
    return false;
  }

  if (!batch.spare) {
    for (const Sequence& sequence : batch.sequences)
      CountRequest(batch, sequence, sequence.BlocksOf(matches.routes));
    ++open_steps_[batch.gpu];
  }
  if (matches.recomputed_by_choice > 0) {
    // A link that the planner avoids is no longer measured, and could never show its recovery.
    context_.stats.blocks_recomputed_by_choice += matches.recomputed_by_choice;
    reader_.Probe(context_.Now());
    uploader_.Probe(batch.gpu, context_.Now());
  }
  open_pages_[batch.gpu] += batch.pages.size();
  leased_pages_ += batch.pages.size();
  if (batch.overtakes) overtaking_pages_ += batch.pages.size();
  AnnounceRoom();
  LeaseInputSlots(batch);
  return true;
}

void Reservations::CountRequest(const Reservation& batch, const Sequence& sequence,
                                std::span<const Route> routes) {
  CacheStats& stats = context_.stats;
  for (const std::unique_ptr<LowerTier>& tier : tiers_.lower) tier->NoteVisit(sequence.user);
  if (sequence.under_floor) ++stats.misses_short_prefix;
  if (sequence.match_under_floor) ++stats.misses_short_lcp;
  if (sequence.blocks == 0) return;
  const HistoryStart start = recent_.NoteStart(
      batch.blocks[sequence.first_block], sequence.dropped_events, batch.version, batch.arrived);
  if (sequence.unread > 0 || routes.front() != Route::kCompute) return;
  if (start == HistoryStart::kChangedByCaller) ++stats.misses_changed_start;
  if (start == HistoryStart::kMovedByCap) ++stats.misses_history_cap;
}

// No step waits for these. A block that gets none stays in the gpu tier alone.
void Reservations::LeaseInputSlots(Reservation& batch) {
  std::optional<PoolIndex>& slots = tiers_.gpus[batch.gpu].inputs;
  if (!slots) return;
  for (const Sequence& sequence : batch.sequences) {
    const auto pages = std::span(batch.pages).subspan(sequence.first_page, sequence.blocks);
    const auto lacks_slot = [](const Reservation::Page& page) {
      return page.source == Source::kCompute && !page.inputs;
    };
    AscendingSlots fresh(*slots, std::ranges::count_if(pages, lacks_slot), std::nullopt,
                         sequence.use == Use::kSpare);
    for (Reservation::Page& page : pages) {
      if (lacks_slot(page)) page.inputs = fresh.Take();
      context_.lock.Checkpoint();
    }
  }
}

size_t Reservations::PagesToFill(const Reservation& batch, const Sequence& sequence,
                                 std::span<const Route> routes) const {
  size_t pages = sequence.pages - sequence.blocks;
  for (int32_t i = sequence.unread; i < sequence.blocks; ++i) {
    if (routes[i] == Route::kResident) continue;
    const BlockKey& key = batch.blocks[sequence.first_block + i].key;
    if (routes[i] == Route::kCompute || !uploader_.IsLoading(batch.gpu, key)) ++pages;
    context_.lock.Checkpoint();
  }
  return pages;
}

// Gives each page that is not resident its load or a fresh page. Blocks are looked for again, since
// other threads may have moved them; one that is gone is computed.
bool Reservations::Fill(Reservation& batch, const Sequence& sequence, std::span<const Route> routes,
                        bool prefix_only) {
  PoolIndex& pool = tiers_.gpus[batch.gpu].index;
  AscendingSlots fresh(pool, PagesToFill(batch, sequence, routes), std::nullopt,
                       sequence.use == Use::kSpare);
  bool prefix_ended = false;
  for (int32_t i = 0; i < sequence.pages; ++i, context_.lock.Checkpoint()) {
    Reservation::Page& page = batch.pages[sequence.first_page + i];
    if (i < sequence.unread) {
      page.source = Source::kUnread;
      continue;
    }
    if (i < sequence.blocks && routes[i] != Route::kCompute && !prefix_ended) {
      const BlockInfo& block = batch.blocks[sequence.first_block + i];
      if (const auto resident = page.lease ? std::nullopt : pool.Find(block.key))
        page.lease = pool.Acquire(*resident);
      if (page.lease) {
        page.source = Source::kGpu;
        continue;
      }
      if (const Origin origin = uploader_.Locate(
              batch.gpu, block, batch.former.at(sequence.first_block + i), batch.asked);
          IsLoad(origin.route)) {
        Lease target = origin.under_way == nullptr ? fresh.Take() : Lease();
        if (origin.under_way == nullptr && !target) return false;
        if (!batch.loads) {
          batch.loads =
              std::make_unique<LoadProgress>(++last_step_, batch.spare, context_.image().layers());
          batch.loads->asked = batch.ask_time;
          batch.loads->schedules = batch.schedules;
        }
        page.source = origin.source;
        page.upload =
            uploader_.Join(batch.gpu, block, origin, std::move(target),
                           origin.standing.OfCopy(batch.version, sequence.use), *batch.loads);
        page.lease = page.upload->page.Share();
        continue;
      }
    }
    // A block that has gone meanwhile would be computed from ones that were passed over.
    if (sequence.unread > 0 && i < sequence.blocks && routes[i] != Route::kCompute) return false;
    prefix_ended = prefix_only;
    page.lease = {};
    page.lease = fresh.Take();
    if (!page.lease) return false;
  }
  return true;
}

bool Reservations::MayOvertake(const Reservation& batch) const {
  const RoomQueue::Rivals rivals = waiters_.RivalsOf(batch.named_gpu);
  return rivals.count == 0 || rivals.most_pages + overtaking_pages_ + batch.pages.size() <=
                                  static_cast<size_t>(context_.shape.pages);
}

bool Reservations::FitsBesideSteps(const Reservation& batch) const {
  return open_pages_[batch.gpu] + waiters_.RivalsOf(batch.named_gpu).total_pages +
             batch.pages.size() <=
         static_cast<size_t>(context_.shape.pages);
}

size_t Reservations::StepsAhead(const Reservation& batch) const {
  return waiters_.RivalsOf(batch.named_gpu).count +
         (batch.named_gpu ? open_steps_[batch.gpu]
                          : std::reduce(open_steps_.begin(), open_steps_.end()));
}

Time Reservations::QueueMovedAt(const Reservation& batch) const {
  return batch.named_gpu ? queue_moved_at_[batch.gpu] : std::ranges::max(queue_moved_at_);
}

void Reservations::LeaveUploads(Reservation& batch) {
  if (!batch.loads) return;
  for (const Reservation::Page& page : batch.pages) {
    if (page.upload) uploader_.Leave(*page.upload, *batch.loads);
    context_.lock.Checkpoint();
  }
}

void Reservations::ReleasePages(Reservation& batch) const {
  for (Reservation::Page& page : batch.pages) {
    page = {};
    context_.lock.Checkpoint();
  }
}

void Reservations::GiveUp(Reservation& batch, std::span<const size_t> pages,
                          std::vector<StreamMark> marks) {
  auto given_up = std::make_unique<Reservation>();
  given_up->gpu = batch.gpu;
  given_up->marks = std::move(marks);
  for (const size_t index : pages) {
    const Reservation::Page& page =
        given_up->pages.emplace_back(std::exchange(batch.pages[index], {}));
    if (page.upload) uploader_.Leave(*page.upload, *batch.loads);
    context_.lock.Checkpoint();
  }
  leased_pages_ += pages.size();
  FinishWhenOver(std::move(given_up));
}

bool Reservations::TryReplace(Reservation& batch, std::span<const size_t> pages) {
  TierIndex& pool = tiers_.gpus[batch.gpu].index;
  if (pages.size() > pool.available()) return false;
  AscendingSlots fresh(pool, pages.size(), std::nullopt, batch.spare);
  for (const size_t page : pages) batch.pages[page].lease = fresh.Take();
  AnnounceRoom();
  LeaseInputSlots(batch);
  return true;
}

void Reservations::End(std::unique_ptr<Reservation> batch, bool committed,
                       std::vector<StreamMark> marks) {
  if (committed) batch->commit = commits_.Open();
  LeaveUploads(*batch);
  batch->marks = std::move(marks);
  if (!batch->spare) --open_steps_[batch->gpu];
  open_pages_[batch->gpu] -= batch->pages.size();
  if (batch->overtakes) {
    overtaking_pages_ -= batch->pages.size();
  } else if (!batch->pages.empty()) {
    queue_moved_at_[batch->gpu] = context_.Now();
  }
  FinishWhenOver(std::move(batch));
}

void Reservations::FinishWhenOver(std::unique_ptr<Reservation> batch) {
  if (IsOver(*batch)) {
    Finish(std::move(batch));
    return AnnounceRoom();
  }
  if (ending_.empty()) context_.lock.WakeControl();  // Otherwise it is polling already.
  ending_.push_back(std::move(batch));
}

void Reservations::Watch(FencePoller& fences) const {
  for (const std::unique_ptr<Reservation>& batch : ending_) {
    for (const auto& [stream, fence] : batch->marks)
      fences.Add(fence, &tiers_.gpus[batch->gpu], stream);
  }
}

void Reservations::Reap(const FencePoller& fences) {
  decltype(ending_) over;
  for (auto next = ending_.begin(); next != ending_.end();) {
    const auto current = next++;
    Reservation& batch = **current;
    std::erase_if(batch.marks, [&](const StreamMark& mark) RECKV_NEEDS_LOCK {
      const std::optional<Status> outcome = fences.OutcomeOf(mark.fence);
      if (outcome && !outcome->ok() && !std::exchange(batch.device_failed, true))
        context_.NoteDeviceError(*outcome);
      return outcome.has_value();
    });
    if (IsOver(batch)) over.splice(over.end(), ending_, current);
  }
  for (std::unique_ptr<Reservation>& batch : over) Finish(std::move(batch));
  AnnounceRoom();
}

// Uploads are polled after steps, so that those which a step's stream has waited for show as done.
void Reservations::ReapCompleted() {
  FencePoller fences;
  Watch(fences);
  for (size_t gpu = 0; gpu < tiers_.gpus.size(); ++gpu) uploader_.Watch(gpu, fences);
  fences.Poll(context_.lock);
  uploader_.Reap(fences);
  Reap(fences);
}

void Reservations::ReapCommitsFor(UserId user) {
  const auto adds_blocks = [&](const std::unique_ptr<Reservation>& batch) {
    return batch->commit && batch->adds_blocks &&
           (context_.options.share_prefixes ||
            std::ranges::count(batch->sequences, user, &Sequence::user) > 0);
  };
  if (std::ranges::any_of(ending_, adds_blocks)) ReapCompleted();
}

void Reservations::Finish(std::unique_ptr<Reservation> ended) {
  Reservation& batch = *ended;
  if (batch.commit) {
    bool load_failed = false;
    for (size_t i = 0; batch.loads && !load_failed && i < batch.pages.size(); ++i) {
      context_.lock.Checkpoint();
      load_failed = batch.pages[i].upload && batch.pages[i].upload->failed();
    }
    for (const Sequence& sequence : batch.sequences) {
      if (!batch.device_failed && !load_failed) Publish(batch, sequence);
    }
    commits_.Close(*batch.commit);
    context_.lock.NotifyChanged();
  }
  // Its uploads are left to its destructor. Any that still holds a lease has another owner.
  for (Reservation::Page& page : batch.pages) {
    page.lease = {};
    page.inputs = {};
    context_.lock.Checkpoint();
  }
  leased_pages_ -= batch.pages.size();
  // Giving back megabytes takes the kernel a while.
  if (context_.lock.IsLong(batch.pages.size())) context_.lock.WhileUnlocked([&] { ended.reset(); });
}

void Reservations::Publish(Reservation& batch, const Sequence& sequence) {
  const auto forgotten = [&]() RECKV_NEEDS_LOCK {
    return context_.forgotten.ForgottenSince(sequence.user, batch.arrived);
  };
  if (sequence.blocks == 0 || forgotten()) return;
  GpuTier& gpu = tiers_.gpus[batch.gpu];
  const auto pages = std::span(batch.pages).subspan(sequence.first_page, sequence.blocks);
  gpu.index.PrefetchRun(sequence.BlocksOf(batch.blocks));
  tiers_.host.index.PrefetchRun(sequence.BlocksOf(batch.blocks));
  for (int32_t i = sequence.blocks - 1; i >= sequence.unread; --i) {
    Reservation::Page& page = pages[i];
    const BlockInfo& block = batch.blocks[sequence.first_block + i];
    if (page.inputs)
      gpu.write_back_source().Commit(page.inputs, block, /*computed=*/true, sequence.use,
                                     batch.version);
    if (const std::optional<BlockInfo> restored =
            page.upload ? page.upload->restores : std::nullopt;
        restored && !context_.forgotten.ForgottenSince(restored->owner, batch.arrived)) {
      gpu.index.PublishLoaded(page.lease, *restored, PageOrigin::kCopied, page.upload->standing);
    }
    gpu.index.Commit(page.lease, block, /*computed=*/page.source == Source::kCompute, sequence.use,
                     batch.version);
    if (context_.lock.Checkpoint() && forgotten()) return;
  }
  const Time now = context_.Now();
  for (const Reservation::Page& page : pages) {
    if (page.lease.listed()) downloader_.NoteUse(batch.gpu, page.lease.slot(), sequence.use, now);
    context_.lock.Checkpoint();
  }
}

void Reservations::AnnounceRoom() {
  bool changed = false;
  for (size_t gpu = 0; gpu < announced_room_.size(); ++gpu) {
    const uint32_t room = tiers_.gpus[gpu].index.available();
    changed |= std::exchange(announced_room_[gpu], room) != room;
  }
  if (changed) waiters_.WakeFirst();
}

Duration Reservations::NextWakeup() const {
  if (ending_.empty()) return kIdle;
  return waiters_.empty() ? kBackgroundPoll : kUrgentPoll;
}

}  // namespace reckv
