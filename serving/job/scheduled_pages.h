// Wraps a batch's page sources, so that the engine chooses their device, can pause their passes
// between layers, and can give up on them.
#pragma once

#include <memory>
#include <utility>

#include "absl/functional/function_ref.h"
#include "base/status.h"
#include "hstu/run/page_source.h"
#include "serving/job/phase_timer.h"

namespace reckv::serving {

class ScheduledPages : public PageSource {
 public:
  struct Schedule {
    size_t device;
    bool pauses;
    bool overlapped;
    // If it `pauses`, these two surround each wait for a layer. The second returns once the batch
    // has the device, or with false once nobody wants the batch run.
    absl::FunctionRef<void()> await_load;
    absl::FunctionRef<bool()> await_turn;
    absl::FunctionRef<void(Phase)> enter;  // Says what the batch's time goes to from now on.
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
    loading_ = paged.loading;
    paged.pausing = schedule_.pauses;
    paged.overlapped = schedule_.overlapped;
    return paged;
  }

  Result<LayerPages> WaitLayer(int layer, Stream stream) override {
    if (schedule_.pauses) schedule_.await_load();
    if (loading_) schedule_.enter(&Timings::loads);
    Result<LayerPages> ready = source_->WaitLayer(layer, stream);
    if (loading_) schedule_.enter(&Timings::compute);
    stopped_ = schedule_.pauses && !schedule_.await_turn();
    if (stopped_) return Unavailable("the batch was stopped");
    return ready;
  }

  void Commit(Stream stream) override { source_->Commit(stream); }

  PageSources Substitutes(const Status& failure) override {
    if (stopped_) return {};
    return Wrap(source_->Substitutes(failure), schedule_);
  }

 private:
  const std::unique_ptr<PageSource> source_;
  const Schedule& schedule_;
  bool loading_ = false;
  bool stopped_ = false;
};

}  // namespace reckv::serving
