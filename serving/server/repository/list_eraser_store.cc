// ListEraser's work on the remote store.
#include <algorithm>

#include "base/log.h"
#include "base/status.h"
#include "serving/server/repository/list_eraser.h"

namespace reckv::serving {

Status ListEraser::SweepStore() {
  mutex_.AssumeHeld();
  // An empty list has only a mark to remove, which is not worth a wait for a store that is down.
  if (list_->users.empty() && unswept_.empty()) {
    store_mark_due_ |= list_ != store_.done_list;
    store_.NoteDone(list_);
    if (!store_mark_due_ || caches_.StoreIsDown()) return {};
  }
  // One node of a cluster has the mark, and the others can be swept without it.
  Status consulted = ConsultStore();
  if (!consulted.ok() && !store_consulted_) return consulted;
  if (!final_sweep_ && (!unswept_.empty() || list_ != store_.done_list)) {
    final_sweep_ = {list_, unswept_.size(),
                    unswept_.empty() ? Time::min() : list_seen_at_ + kLeasesOverAfter};
  }
  const bool is_final = final_sweep_ && std::chrono::steady_clock::now() >= final_sweep_->after;
  // A server that is starting waits for the final sweep, and so has no use for an early one.
  const bool is_early = swept_early_ < unswept_.size() && (store_.done_list || stopping_);
  if (is_final || is_early) RECKV_RETURN_IF_ERROR(SweepUnswept());
  if (is_final) {
    store_.NoteDone(final_sweep_->list);
    store_mark_due_ = disks_.due = true;
  }
  if (store_mark_due_ && consulted.ok()) SaveStoreMark();
  if (!is_final) {
    if (final_sweep_) store_.due_at = final_sweep_->after;
    return {};
  }
  const size_t done = final_sweep_->users;
  final_sweep_.reset();
  store_.due |= list_ != store_.done_list;
  if (done == 0) return {};
  unswept_.erase(unswept_.begin(), unswept_.begin() + static_cast<ptrdiff_t>(done));
  swept_early_ -= done;
  return Hide({}, {});
}

// Adds the users whom the store's mark does not vouch for to `unswept_`.
Status ListEraser::ConsultStore() {
  const std::shared_ptr<const ForgetList> list = list_;
  const std::span<const UserId> listed = list->users;
  Result<std::span<const UserId>> found = listed;
  {
    const MutexUnlock unlock(mutex_);
    found = store_eraser_->FindUnmarked(listed);
  }
  RECKV_ASSIGN_OR_RETURN(const std::span<const UserId> unmarked, found);
  // Both are mostly ends of the list, and each user should count once.
  const auto uncovered_end =
      std::mismatch(unmarked.rbegin(), unmarked.rend(), unswept_.rbegin(), unswept_.rend())
          .first.base();
  if (uncovered_end != unmarked.begin()) {
    unswept_.insert(unswept_.begin(), unmarked.begin(), uncovered_end);
    swept_early_ = 0;
    final_sweep_.reset();
    store_.done_mark = MarkOf(listed.first(
        std::min(listed.size() - unmarked.size(), MarkedEntries(store_.done_mark, listed))));
  } else if (store_consulted_) {
    return {};
  }
  store_consulted_ = true;
  return Hide({}, {});
}

Status ListEraser::SweepUnswept() {
  const std::vector<UserId> users = unswept_;
  if (!users.empty()) {
    const MutexUnlock unlock(mutex_);
    RECKV_RETURN_IF_ERROR(caches_.AwaitRemoteWrites());
    RECKV_ASSIGN_OR_RETURN(const uint64_t blocks, store_eraser_->Sweep(users));
    LogInfo("erased %d users of --forget-file from the remote store, which had %d of their blocks",
            users.size(), blocks);
  }
  swept_early_ = users.size();
  return {};
}

void ListEraser::SaveStoreMark() {
  const std::shared_ptr<const ForgetList> list = list_;
  const std::string mark = store_.done_mark;
  Status written;
  {
    const MutexUnlock unlock(mutex_);
    written = store_eraser_->WriteMark(list->users, MarkedEntries(mark, list->users));
  }
  store_mark_due_ = !written.ok();
  store_.NoteMarkWritten(written);
}

}  // namespace reckv::serving
