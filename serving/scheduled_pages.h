// Wraps a batch's page sources, so that the engine chooses their device, can pause their passes
// between layers, and can give up on them.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <utility>

#include "base/status.h"
#include "hstu/run/page_source.h"

namespace reckv::serving {

class ScheduledPages : public PageSource {
 public:
  struct Schedule {
    size_t device;
    bool may_pause;
    // These two surround each wait for a layer. `resume` is called only if `pause` gave up the
    // device, and returns once the batch has it back.
    std::function<bool()> pause;
    std::function<void()> resume;
    // If a source fails once this is set, nobody wants the batch run in another.
    const std::atomic<bool>* abandoned;
  };

  // The sources borrow `schedule`.
  static PageSources Wrap(PageSources sources, const Schedule& schedule) {
    for (std::unique_ptr<PageSource>& source : sources)
      source = std::make_unique<ScheduledPages>(std::move(source), schedule);
    return sources;
  }

  ScheduledPages(std::unique_ptr<PageSource> source, const Schedule& schedule)
      : source_(std::move(source)), schedule_(schedule) {}

  Result<size_t> Acquire() override {
    RECKV_RETURN_IF_ERROR(source_->Acquire().status());
    return schedule_.device;
  }

  Result<PagedWorks> Works(Pass& pass) override {
    RECKV_ASSIGN_OR_RETURN(PagedWorks paged, source_->Works(pass));
    paged.pausing = schedule_.may_pause;
    return paged;
  }

  Result<LayerPages> WaitLayer(int layer, Stream stream) override {
    const bool paused = schedule_.may_pause && schedule_.pause();
    Result<LayerPages> ready = source_->WaitLayer(layer, stream);
    if (paused) schedule_.resume();
    return ready;
  }

  void Commit(Stream stream) override { source_->Commit(stream); }

  PageSources Substitutes(const Status& failure) override {
    if (*schedule_.abandoned) return {};
    return Wrap(source_->Substitutes(failure), schedule_);
  }

 private:
  const std::unique_ptr<PageSource> source_;
  const Schedule& schedule_;
};

}  // namespace reckv::serving
