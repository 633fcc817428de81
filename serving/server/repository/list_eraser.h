// Erases the users of --forget-file from the server's caches, its folders and the remote store.
//
// One thread watches the file, and puts each new user's blocks out of reach at once. A second then
// overwrites them on disk, and a third sweeps the store. So no slow or failing part holds up
// another, and a retry repeats only the part that failed.
//
// A replica that has yet to see a line may write its user's blocks to the store after the others
// have swept, and may then die for good. So a replica writes there only for kWriteLease after each
// look at the file, and a line is done only after a sweep that began when every older lease was
// over.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "base/mutex.h"
#include "base/time.h"
#include "serving/server/erasure/folder_marks.h"
#include "serving/server/erasure/forget_file.h"
#include "serving/server/erasure/store_eraser.h"
#include "serving/server/repository/cache_set.h"

namespace reckv::serving {

// One thread calls its methods, in this order.
class ListEraser {
 public:
  // `caches` must outlive it.
  ListEraser(const std::string& path, const Options& options, CacheSet& caches);
  ~ListEraser() { Stop(); }

  // Call it before the caches first open. From then on they serve no listed user's old blocks. It
  // fails if the file cannot be read.
  Status Start();
  // For a server that will not open its caches soon. Otherwise the folders are left to those, since
  // erasing from a folder that is not open keeps it from opening. It may be called again.
  void StartOnDisks();
  // Call it once the caches are open. It waits until the list has been applied, or what is left of
  // that is failing or slow.
  void AwaitErasure();
  // Call it once the caches will write no more. It takes a last look at the file.
  void Finish();

 private:
  static constexpr Duration kWriteLease = std::chrono::seconds(1);
  // The rest is for the writes that were on their way when a lease ended.
  static constexpr Duration kLeasesOverAfter = kWriteLease + std::chrono::milliseconds(250);

  // The work on the disks, or on the store.
  struct Lane {
    void NoteDone(const std::shared_ptr<const ForgetList>& list) {
      done_mark = MarkOf(list->users);
      done_list = list;
    }
    void NoteMarkWritten(const Status& status);

    const char* place;
    bool due = true;  // Something has changed since its last round began.
    bool busy = false;
    Time due_at = Time::max();  // Its last round has asked for another by then.
    std::shared_ptr<const ForgetList> done_list = {};  // The last that it has applied in full.
    std::string done_mark = {};
    std::string failure = {};  // That of its last round.
    std::string mark_failure = {};
  };
  // A sweep that begins at `after` or later completes `list`, and the first `users` of `unswept_`.
  struct FinalSweep {
    std::shared_ptr<const ForgetList> list;
    size_t users;
    Time after;
  };
  using Round = Status (ListEraser::*)();

  void Stop();
  void Watch();
  void PollFile() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Status RenewWriteLease(Time polled_at);
  // Puts out of reach the blocks of users who are new to the disks, and to the store.
  Status Hide(std::span<const UserId> on_disk, std::span<const UserId> in_store)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void ShowGauges() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  void Work(Lane& lane, Round round);
  // Each of these lets go of the lock while it does I/O.
  void RunRound(Lane& lane, Round round) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Status ScrubDisks();
  void SaveFolderMarks() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Status SweepStore();
  Status ConsultStore() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Status SweepUnswept() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void SaveStoreMark() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  CacheSet& caches_;
  const std::vector<std::string> folders_;
  ForgetFile file_;                          // The watcher's.
  std::optional<StoreEraser> store_eraser_;  // The sweeper's. It is empty without a remote tier.

  Mutex mutex_;
  CondVar changed_;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  // Every old block of this list's users is out of reach.
  std::shared_ptr<const ForgetList> list_ ABSL_GUARDED_BY(mutex_);
  Time list_seen_at_ ABSL_GUARDED_BY(mutex_);
  size_t bad_lines_ ABSL_GUARDED_BY(mutex_) = 0;
  std::string file_failure_ ABSL_GUARDED_BY(mutex_);
  Lane disks_ = {"on disk"};  // The lock guards both lanes.
  Lane store_ = {"in the remote store"};

  size_t unscrubbed_ ABSL_GUARDED_BY(mutex_) = 0;        // The caches have these users' ids.
  std::vector<UserId> unswept_ ABSL_GUARDED_BY(mutex_);  // They have yet to have a final sweep.
  size_t swept_early_ ABSL_GUARDED_BY(mutex_) = 0;       // So many at their start have had another.
  std::optional<FinalSweep> final_sweep_ ABSL_GUARDED_BY(mutex_);
  // Until the store's mark has been read, any listed user may have old blocks there.
  bool store_consulted_ ABSL_GUARDED_BY(mutex_) = false;
  bool store_mark_due_ ABSL_GUARDED_BY(mutex_) = false;
  // What the folders were last told, and CacheSet::openings() at that time.
  std::pair<FolderMarks, uint64_t> saved_ ABSL_GUARDED_BY(mutex_);

  std::thread watcher_;
  std::thread scrubber_;
  std::thread sweeper_;
};

}  // namespace reckv::serving
