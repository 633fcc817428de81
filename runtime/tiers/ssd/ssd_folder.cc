#include "runtime/tiers/ssd/ssd_folder.h"

#include <algorithm>
#include <utility>

#include "base/log.h"
#include "base/status.h"

namespace reckv {

SsdFolder::SsdFolder(Context& cache, Link& its_link, BlockStore opened)
    : context(cache),
      link(its_link),
      store(std::move(opened)),
      states(link.index.capacity()),
      in_doubt(link.index.capacity(), store.files().in_doubt()) {}

void SsdFolder::NoteIo(IoOp op, int error) {
  constexpr int kMaxFailuresInARow = 3;
  constexpr Duration kLongestBackoff = std::chrono::minutes(2);
  if (error != 0) ++context.stats.io_errors;
  if (!link.in_service) return;
  int& failures = failures_in_a_row_[op == IoOp::kRead ? 0 : 1];
  failures = error == 0 ? 0 : failures + 1;
  if (failures_in_a_row_ == std::array{0, 0}) backoff_ = kFirstBackoff;
  if (failures < kMaxFailuresInARow) return;
  LogWarning(
      "%s is out of service after repeated failures to %s (%s); its blocks are recomputed, and it "
      "is tried again in %.0f s",
      FolderName(store.files().folder()), op == IoOp::kRead ? "read" : "write",
      error == ETIMEDOUT ? "no answer" : ErrnoText(error), ToSeconds(backoff_));
  link.in_service = false;
  retry_at_ = context.Now() + backoff_;
  backoff_ = std::min(2 * backoff_, kLongestBackoff);
  context.lock.WakeControl();
}

void SsdFolder::Poll(Time now) {
  if (store.io().Poll()) {
    link.watchdog.NoteSignOfLife();
    context.NoteProgress();
  }
  if (link.in_service || store.io().pending() > 0 || now < retry_at_) return;
  LogInfo("%s is back in service, on trial", FolderName(store.files().folder()));
  link.in_service = true;  // The count of failures stands, so one more takes the folder out again.
}

// The kernel takes microseconds for each request, which at the rate of several drives is a core's
// worth. A disk with only a few requests is not worth waking a worker for.
void SsdFolder::Submit() {
  constexpr size_t kLeastForAWorker = 32;
  IoQueue& io = store.io();
  if (submitting_ || io.pending() == 0) return;
  Job job = {.run = [&io] { io.SubmitBatch(); }};
  if (io.TakeBatch() > 0 && io.pending() >= kLeastForAWorker) {
    submitting_ = true;
    job.kind = Job::Kind::kSubmit;
    job.done = [this] { submitting_ = false; };
  }
  context.scheduler.Post(std::move(job));
}

}  // namespace reckv
