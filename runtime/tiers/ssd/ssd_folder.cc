#include "runtime/tiers/ssd/ssd_folder.h"

#include <utility>

#include "base/status.h"

namespace reckv {

SsdFolder::SsdFolder(Context& cache, Link& its_link, BlockStore opened)
    : context(cache),
      link(its_link),
      store(std::move(opened)),
      states(link.index.capacity()),
      in_doubt(link.index.capacity(), store.files().in_doubt()),
      health_(store.files().folder().string()) {}

void SsdFolder::NoteIo(IoOp op, int error) {
  if (error == 0) return health_.Succeeded(op);
  ++context.stats.io_errors;
  health_.Failed(op, error == ETIMEDOUT ? "no answer" : ErrnoText(error), context.Now());
  if (std::exchange(link.in_service, health_.in_service()) != health_.in_service()) {
    context.lock.WakeControl();
  }
}

void SsdFolder::Poll(Time now) {
  if (store.io().Poll()) {
    link.watchdog.NoteSignOfLife();
    context.NoteProgress();
  }
  if (link.in_service || store.io().pending() > 0) return;
  health_.Retry(now);
  link.in_service = health_.in_service();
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
