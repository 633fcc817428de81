#include "serving/server/repository/list_eraser.h"

#include <algorithm>
#include <utility>

#include "base/bad_alloc.h"
#include "base/config/folders.h"
#include "base/log.h"
#include "base/status.h"

namespace reckv::serving {
namespace {

using SteadyClock = std::chrono::steady_clock;

constexpr Duration kFilePollInterval = std::chrono::milliseconds(200);
// An idle lane looks after its marks so often, which also keeps the store from evicting its own.
constexpr Duration kIdleRoundInterval = std::chrono::seconds(1);
constexpr Duration kLongestRetryPause = std::chrono::seconds(16);
constexpr Duration kLongestStartDelay = std::chrono::seconds(10);

// Gives whether `status` is a failure other than the `last`, so that one that stays is logged once.
bool IsNewFailure(const Status& status, std::string& last) {
  return std::exchange(last, status.message()) != status.message() && !status.ok();
}

}  // namespace

void ListEraser::Lane::NoteMarkWritten(const Status& status) {
  if (IsNewFailure(status, mark_failure))
    LogWarning("%s; the next start may erase listed users again", status.message());
}

ListEraser::ListEraser(const std::string& path, const Options& options, CacheSet& caches)
    : caches_(caches), folders_(SplitFolders(options.ssd_cache_dir)), file_(path) {
  if (!options.remote_url.empty()) store_eraser_.emplace(options);
}

Status ListEraser::Start() {
  const Time began = SteadyClock::now();
  RECKV_RETURN_IF_ERROR(file_.Poll(began));
  const std::span<const UserId> users = file_.list()->users;
  const AppliedEntries applied = ReadFolderMarks(folders_, users);
  const MutexLock lock(mutex_);
  list_ = file_.list();
  list_seen_at_ = SteadyClock::now();
  bad_lines_ = file_.bad_lines();
  disks_.done_mark = MarkOf(users.first(applied.scrubbed));
  store_.done_mark = MarkOf(users.first(applied.swept));
  RECKV_RETURN_IF_ERROR(Hide(users.subspan(applied.scrubbed), users.subspan(applied.swept)));
  RECKV_RETURN_IF_ERROR(RenewWriteLease(began));
  ShowGauges();
  watcher_ = std::thread(&ListEraser::Watch, this);
  if (store_eraser_) sweeper_ = std::thread([this] { Work(store_, &ListEraser::SweepStore); });
  return {};
}

void ListEraser::StartOnDisks() {
  if (!scrubber_.joinable())
    scrubber_ = std::thread([this] { Work(disks_, &ListEraser::ScrubDisks); });
}

void ListEraser::AwaitErasure() {
  StartOnDisks();
  const Time deadline = SteadyClock::now() + kLongestStartDelay;
  const auto is_working = [](const Lane& lane) {
    return lane.failure.empty() && (lane.due || lane.busy || !lane.done_list);
  };
  const MutexLock lock(mutex_);
  disks_.due = true;  // The caches may have opened since its last round.
  changed_.NotifyAll();
  while (is_working(disks_) || (store_eraser_ && is_working(store_))) {
    if (SteadyClock::now() >= deadline) {
      return LogWarning(
          "after %.0f s, erasing the users of --forget-file goes on in the background; none of "
          "their old blocks is served",
          ToSeconds(kLongestStartDelay));
    }
    changed_.WaitUntil(mutex_, deadline);
  }
}

void ListEraser::Stop() {
  {
    const MutexLock lock(mutex_);
    stopping_ = true;
  }
  changed_.NotifyAll();
  for (std::thread* const thread : {&watcher_, &scrubber_, &sweeper_}) {
    if (thread->joinable()) thread->join();
  }
}

void ListEraser::Finish() {
  Stop();
  const MutexLock lock(mutex_);
  PollFile();
  if (store_eraser_ && store_.failure.empty()) {
    // The store's mark may be of lines that this replica has not seen, and whose users' blocks it
    // has just flushed. Setting it back makes another replica sweep them.
    store_mark_due_ = true;
    RunRound(store_, &ListEraser::SweepStore);
    if (store_.failure.empty() && !store_mark_due_) store_.done_mark = FolderMarks::kSettled;
  }
  disks_.failure.empty() ? RunRound(disks_, &ListEraser::ScrubDisks) : SaveFolderMarks();
}

void ListEraser::Watch() {
  const MutexLock lock(mutex_);
  while (!stopping_) {
    const Time next = SteadyClock::now() + kFilePollInterval;
    while (!stopping_ && SteadyClock::now() < next) changed_.WaitUntil(mutex_, next);
    try {
      PollFile();
    } catch (const std::bad_alloc&) {  // The next poll starts from the same list.
    }
  }
}

void ListEraser::PollFile() {
  const Time began = SteadyClock::now();
  Status status;
  {
    const MutexUnlock unlock(mutex_);
    status = CatchingBadAlloc([&] { return file_.Poll(began); });
  }
  if (status.ok() && file_.list() != list_) {
    const Time seen_at = SteadyClock::now();
    const std::vector<UserId> added = NewRequests(*list_, *file_.list());
    status = Hide(added, added);
    if (status.ok()) {
      list_ = file_.list();
      list_seen_at_ = seen_at;
      disks_.due = store_.due = true;
      changed_.NotifyAll();
    }
  }
  if (status.ok() && !file_.is_cut_short()) status = RenewWriteLease(began);
  if (IsNewFailure(status, file_failure_)) {
    LogWarning("no more users are erased%s until this is mended: %s",
               store_eraser_ ? ", and no blocks are written to the remote store," : "",
               status.message());
  }
  bad_lines_ = file_.bad_lines();
  ShowGauges();
}

Status ListEraser::RenewWriteLease(Time polled_at) {
  return store_eraser_ ? caches_.AllowRemoteWrites(polled_at + kWriteLease) : Status();
}

Status ListEraser::Hide(std::span<const UserId> on_disk, std::span<const UserId> in_store) {
  std::vector<UserId> unswept;
  if (store_eraser_) {
    unswept = unswept_;
    unswept.insert(unswept.end(), in_store.begin(), in_store.end());
    std::vector<UserId> withheld = unswept;
    if (!store_consulted_)
      withheld.insert(withheld.end(), list_->users.begin(), list_->users.end());
    RECKV_RETURN_IF_ERROR(caches_.Withhold(std::move(withheld)));
  }
  if (!on_disk.empty()) RECKV_RETURN_IF_ERROR(caches_.Drop(on_disk));
  unscrubbed_ += on_disk.size();
  unswept_ = std::move(unswept);
  return {};
}

// What each lane has left is the newest of the same requests, so the longer covers the other.
void ListEraser::ShowGauges() {
  const size_t listed = list_->users.size();
  const size_t unconfirmed = store_eraser_ && !store_consulted_ ? listed : 0;
  caches_.ShowForgetFile({.listed_users = listed,
                          .pending_users = std::max({unscrubbed_, unswept_.size(), unconfirmed}),
                          .errors = bad_lines_ + (file_failure_.empty() ? 0 : 1)});
}

void ListEraser::Work(Lane& lane, Round round) {
  const MutexLock lock(mutex_);
  for (Duration pause = kIdleRoundInterval; !stopping_;) {
    try {
      RunRound(lane, round);
    } catch (const std::bad_alloc&) {  // The next round has the same to do.
    }
    const Time next = std::min(SteadyClock::now() + pause, lane.due_at);
    pause = lane.failure.empty() ? kIdleRoundInterval : std::min(2 * pause, kLongestRetryPause);
    while (!stopping_ && !lane.due && SteadyClock::now() < next) changed_.WaitUntil(mutex_, next);
  }
}

void ListEraser::RunRound(Lane& lane, Round round) {
  // If this round fails, the mark of lines that have gone must not vouch for them once they return.
  if (lane.due && MarkedEntries(lane.done_mark, list_->users) == 0) lane.done_mark = MarkOf({});
  lane.due = false;
  lane.due_at = Time::max();
  lane.busy = true;
  const Status status = CatchingBadAlloc([&] { return (this->*round)(); });
  lane.busy = false;
  changed_.NotifyAll();
  ShowGauges();
  if (IsNewFailure(status, lane.failure)) {
    LogWarning(
        "the users of --forget-file are not yet erased %s; that is tried until it works, and none "
        "of their old blocks is served: %s",
        lane.place, status.message());
  }
}

Status ListEraser::ScrubDisks() {
  mutex_.AssumeHeld();
  SaveFolderMarks();  // Opening the caches has removed them, and what follows may take long.
  const std::shared_ptr<const ForgetList> list = list_;
  const size_t users = unscrubbed_;
  if (users == 0 && list == disks_.done_list) return {};
  {
    const MutexUnlock unlock(mutex_);
    RECKV_RETURN_IF_ERROR(caches_.Scrub());
  }
  disks_.NoteDone(list);
  SaveFolderMarks();
  unscrubbed_ -= users;
  if (users > 0) LogInfo("erased %d users of --forget-file from memory and disk", users);
  return {};
}

void ListEraser::SaveFolderMarks() {
  const std::pair wanted(FolderMarks{disks_.done_mark, store_.done_mark}, caches_.openings());
  if (wanted == saved_) return;
  Status written;
  {
    const MutexUnlock unlock(mutex_);
    written = WriteFolderMarks(folders_, wanted.first);
  }
  if (written.ok()) saved_ = wanted;
  disks_.NoteMarkWritten(written);
}

}  // namespace reckv::serving
