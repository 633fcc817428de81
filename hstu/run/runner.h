// The forward pass, for any device and any source of pages.
#pragma once

#include <atomic>
#include <cstdint>
#include <span>
#include <vector>

#include "device/device_choice.h"
#include "hstu/backend/backend.h"
#include "hstu/run/compute_meter.h"
#include "hstu/run/page_source.h"
#include "hstu/run/pass_plan.h"
#include "hstu/weights/weights.h"

namespace reckv {

// Any number of threads may share a runner.
class Runner {
 public:
  // Borrows the weights, and a backend for each of the `devices`.
  Runner(const Weights& weights, std::vector<Backend*> backends, DeviceChoice devices = {},
         uint64_t max_pass_bytes = kMaxPassBytes);

  // Runs each source, or its substitutes if it fails, and so fills in its requests' `outputs` and
  // `sources`. Adds the computed tokens whose ids no table lists to `counted`.
  Status Run(PageSources sources, ModelStats& counted);
  // Runs a batch in scratch pages, and counts nothing.
  Status RunUncached(std::span<PreparedRequest> requests);

  const ModelConfig& config() const { return weights_.config; }
  const PassBudget& budget() const { return budget_; }
  ComputeMeter& meter() { return meter_; }
  const ComputeMeter& meter() const { return meter_; }

  const DeviceChoice& devices() const { return devices_; }
  size_t device_count() const { return backends_.size(); }
  size_t DeviceOf(const Step& step) const;
  // Gives the devices in turn, for work that has no pages on any.
  size_t NextDevice() { return turns_++ % backends_.size(); }

 private:
  Status RunPasses(PageSource& source, ModelStats& counted);

  const Weights& weights_;
  const std::vector<Backend*> backends_;
  const DeviceChoice devices_;
  const PassBudget budget_;
  ComputeMeter meter_;
  std::atomic<size_t> turns_ = 0;
};

struct PassEnd {
  bool replan = false;  // A wait asked for a replan, and the pass gave no outputs.
  Duration waited = {};
};

// Computes `works` in one pass, whose rows `plan` holds, and fills in their requests' outputs.
// `waits_for` is null if every page is in place, and the backend then gets all layers in one call.
// Only a pass that waits may have pages to restore. The first `restored_layers` of those already
// hold K and V, and the pass raises that count.
Result<PassEnd> RunPass(const ModelConfig& config, std::span<const RequestWork> works,
                        const PassPlan& plan, const PagePool& pool, Pass& pass,
                        PageSource* waits_for = nullptr, int* restored_layers = nullptr);

}  // namespace reckv
