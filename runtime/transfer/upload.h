#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "runtime/transfer/fetch.h"

namespace reckv {

// What one step is still waiting for. Its uploads keep this up to date, and wake only that step,
// and only when it has something to act on.
struct LoadProgress {
  LoadProgress(uint64_t serial, bool is_spare, int layers)
      : step(serial), spare(is_spare), missing(layers), fences(layers) {}

  // Whether every upload has sent `layer` or has failed, so that one replan can cover all that the
  // layer has shown to be damaged. A timeout waits for nothing.
  bool HasOutcome(int layer) const { return missing[layer] <= failed || timed_out > 0; }

  void AnnounceIfLoaded() {
    if (on_loaded &&
        (unfinished == 0 || (failed > 0 && HasOutcome(static_cast<int>(missing.size()) - 1))))
      std::exchange(on_loaded, {})();
  }

  const uint64_t step;
  const bool spare;
  std::vector<int32_t> missing;  // For each layer, the number of uploads that have not sent it.
  // For each layer, a fence after its copies so far. A step may order its stream after a fence only
  // once it exists, because waiting for a CUDA event that is not recorded yet waits for nothing.
  std::vector<FencePtr> fences;
  size_t blocks = 0;   // The number of uploads that the step has joined.
  int unfinished = 0;  // The number of its uploads that have yet to arrive in full, or to end.
  int failed = 0;      // The number of its uploads that have failed, timeouts included.
  int timed_out = 0;
  bool from_peers = false;  // Some blocks come from another device, and so as K and V.
  bool rerouted = false;    // A peer has failed, and another tier has stood in.
  Duration asked{};         // How long the step waited for shared tiers to answer.
  ReadSchedules schedules;  // How its blocks are read from each lower tier.

  int awaited_layer = -1;
  Signal changed;
  std::function<void()> on_loaded;
};

// One block on its way to one device. Every step that wants the block meanwhile shares it, or under
// an inputs codec its fetch.
struct Upload : std::enable_shared_from_this<Upload> {
  enum class State : uint8_t {
    kWaiting,   // The upload waits for its fetch to deliver another layer.
    kHeldBack,  // The upload is spare, has a layer to send, and waits for its device to be idle.
    kQueued,    // The upload has a layer to send, and is in line for a job.
    kCopying,   // A job or a peer is writing the page. A failure takes effect once that is over.
    kRetired,   // The upload will send nothing more, though the device may still be copying.
    kFinished,  // Nothing is copying any more, and the upload holds no lease.
  };

  bool retired() const { return state >= State::kRetired; }
  bool failed() const { return error != LoadError::kNone; }

  State state = State::kWaiting;
  LoadError error = LoadError::kNone;
  Source source = Source::kCpu;  // kGpu stands for a peer, and kCompute for a probe of the bus.
  int layers_sent = 0;
  // Under an inputs codec, the name under which the upload's one step publishes the restored block.
  std::optional<BlockInfo> restores;
  Standing standing;  // That of the gpu page, once it is filled.
  Lease page;         // The gpu page to fill, which is held until the upload has finished.
  Lease from;         // The page to copy, if the block is on the host or on a peer.
  FetchPtr fetch;     // The fetch to copy from, if the block is in a lower tier.
  size_t gpu = 0;

  // Only the uploader uses the remaining fields.
  BlockKey key;
  UserId owner = 0;
  size_t peer = 0;
  bool spare = false;  // Only spare steps have joined the upload.
  absl::InlinedVector<LoadProgress*, 1> waiters;
  int running_calls = 0;  // The calls with its layers whose fences have not been seen to end.
};

using UploadPtr = std::shared_ptr<Upload>;

}  // namespace reckv
