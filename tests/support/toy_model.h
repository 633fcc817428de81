// A stand-in for a model, which drives a KvCache as a caller with its own kernels would. Its K and
// V are a hash of everything that a real model's depend on, so any wrong byte shows.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "reckv/kv_cache.h"

namespace reckv {

// The work that a caller has queued on a fake device. With a null Stream, work runs at once.
struct FakeStream {
  std::deque<std::function<void()>> work;

  void RunOne();
  void Synchronize();
};

struct ToyHistory {
  UserId user = 0;
  std::vector<uint64_t> tokens;
};

// The first `tokens` tokens of a history that only `user` has.
ToyHistory HistoryOf(UserId user, size_t tokens);

// The history under other tokens, which a second call turns back.
ToyHistory Renamed(ToyHistory history);
// Names a renamed history, which `former_version` stored by its first tokens. It borrows `renamed`.
History WithFormerName(const ToyHistory& renamed, const std::string& former_version);

// A word that is in every token's K and V if the history starts with `first_token`.
uint64_t ToyMarker(uint64_t first_token);

enum class ToyKernel : uint8_t { kWrite, kRestore, kCheck };

// One forward pass, a layer at a time. A wrong page throws.
class ToyPass {
 public:
  ToyPass(KvLayout layout, std::vector<ToyHistory> batch, FakeStream* stream = nullptr);

  // Uses only values that the codecs keep exactly. Needs fp32 and a head_dim of 8 or more.
  void SuitCodecs() { suits_codecs_ = true; }
  // Gives the cache the renamed tokens, and the layout's version as the former one.
  void Rename() { renames_ = true; }

  Status Begin(KvCache& cache, BeginOptions options = {});
  // Writes the next layer, waits for it and checks every page of it; or starts again on a replan.
  Status RunLayer();
  // What a careless caller does: goes on to the next layer whatever it was told, and checks
  // nothing.
  Status RunLayerCarelessly();
  void SkipLayer() { ++layer_; }
  // Runs the remaining layers and commits.
  Status Finish();

  bool ran_all_layers() const { return layer_ == layout_.num_layers; }
  int replans() const { return replans_; }
  const std::vector<ToyHistory>& batch() const { return batch_; }
  Step& step() { return step_.value(); }
  TokenCounts tokens();

 private:
  void Launch(ToyKernel kernel);
  void Restore();

  KvLayout layout_;
  std::vector<ToyHistory> batch_;
  FakeStream* stream_;
  std::optional<Step> step_;
  bool suits_codecs_ = false;
  bool renames_ = false;
  int layer_ = 0;
  int restored_layers_ = 0;
  int replans_ = 0;
};

}  // namespace reckv
