// After any release, cached outputs equal uncached ones, with exactly the reuse that its change
// allows. The report of `reckv inspect` says the same.
#pragma once

#include <optional>

#include "device/codec.h"
#include "hstu/model_diff.h"
#include "hstu/weights/files/model_files.h"
#include "tests/support/hstu_models.h"
#include "tests/support/random_release.h"

namespace reckv {

class ReleaseProperty {
 public:
  // The seed also chooses the codec, the arithmetic and the tier, unless there is a `remote_url`.
  static void Check(uint64_t seed, const std::string& device, const std::string& remote_url = "") {
    ReleaseProperty property(seed, device, remote_url);
    SCOPED_TRACE(testing::Message() << "seed " << seed << " changes " << property.release_.change);
    property.CheckReport();
    property.CheckReuse();
  }

 private:
  using Cost = RandomRelease::Cost;
  static constexpr int kPage = 4;
  static constexpr int kEvents = 14;

  // A Model or a Stack.
  class Served {
   public:
    Served(const Weights& weights, const Options& options) {
      if (weights.config.kind == ModelKind::kStack) {
        stack_.emplace(Must(MakeStack(weights, options)));
      } else {
        model_.emplace(Must(MakeModel(weights, options)));
      }
    }

    const KvLayout& layout() const { return stack_ ? stack_->kv_layout() : model_->kv_layout(); }

    Answer Score(const Request& request, KvCache* cache) const {
      if (model_) {
        return Must(cache != nullptr ? model_->forward_with_kvcache({&request, 1}, *cache)
                                     : model_->forward_nokvcache({&request, 1}))[0];
      }
      std::vector<float> vectors(size_t{kEvents} * stack_->hidden_size());
      for (size_t i = 0; i < vectors.size(); ++i) vectors[i] = std::sin(static_cast<float>(i * i));
      const StackRequest given = {.user = request.user,
                                  .history = {vectors.data(), kEvents},
                                  .candidates = {vectors.data(), 2},
                                  .timestamps = request.timestamps};
      const StackAnswer answer = Must(stack_->Forward({&given, 1}, cache))[0];
      return {answer.states, answer.tokens};
    }

   private:
    std::optional<Model> model_;
    std::optional<Stack> stack_;
  };

  ReleaseProperty(uint64_t seed, const std::string& device, const std::string& remote_url)
      : release_(seed),
        random_(~seed),
        before_(Load(release_.before, folders_[0])),
        after_(Load(release_.after, folders_[1])) {
    options_ = {.device = device,
                .threads = 1,
                .gpu_cache_gb = 0.0001,
                .cpu_cache_gb = 0.0001,
                .page_size = kPage,
                .prefix_cache_min_tokens = 0,
                .load_timeout_ms = 60'000,
                .restore = Restore::kLoad,
                .max_batch_tokens = 32};
    options_.cpu_math = random_() % 3 == 0 || device != "cpu" ? CpuMath::kAuto : CpuMath::kInt16;
    using enum OffloadCodec;
    options_.offload_codec = std::array{kNone, kNone, kNone,       kInputs,    kInputs,
                                        kInt8, kInt4, kInputsInt8, kInputsInt4}[random_() % 9];
    if (before_.config.num_layers == 1 && StoresInputs(options_.offload_codec))
      options_.offload_codec = kNone;
    options_.remote_url = remote_url;
    source_ = remote_url.empty() ? static_cast<Source>(random_() % 3) : Source::kRemote;
    if (source_ == Source::kSsd) {
      options_.ssd_cache_gb = 0.001;
      options_.ssd_cache_dir = folders_[2].path();
      options_.ssd_admission = SsdAdmission::kAll;
    }

    const auto id = [&] { return static_cast<int64_t>(random_() % RandomRelease::kIds); };
    request_ = {
        .user = static_cast<UserId>(2 * seed), .context = {id(), id()}, .candidates = {1, 2}};
    for (int64_t event = 0; event < kEvents; ++event) {
      request_.items.push_back(id());
      request_.actions.push_back(id());
      request_.timestamps.push_back(event * event);
    }
  }

  // Half of the models leave their tables in the file, as large ones do.
  Weights Load(const Checkpoint& model, const TempFolder& folder) {
    model.Save(folder);
    return Must(LoadWeights(folder.path(), random_() % 2 == 0 ? 0 : kMiB));
  }

  Request RequestFor(const ModelConfig& config) const {
    Request request = request_;
    request.context.resize(config.context_tables.size());
    if (!config.action_table) request.actions.clear();
    return request;
  }

  // Gives the embedding of each token that the model caches. A stack's never change.
  std::vector<std::vector<float>> Embeddings(const Checkpoint& model) const {
    const ModelConfig config = RandomRelease::ConfigOf(model);
    if (config.kind == ModelKind::kStack) return std::vector<std::vector<float>>(kEvents);
    std::vector<std::vector<float>> rows;
    for (size_t i = 0; i < config.context_tables.size(); ++i)
      rows.push_back(model.Embedding(config.context_tables[i], request_.context[i]));
    for (int event = 0; event < kEvents - (config.kind == ModelKind::kRetrieval ? 1 : 0); ++event) {
      rows.push_back(model.Embedding("item", request_.items[event]));
      if (config.action_table) rows.push_back(model.Embedding("action", request_.actions[event]));
    }
    return rows;
  }

  void CheckReport() const {
    const ModelDiff diff = Must(DiffWeights(before_, after_, options_));
    if (release_.cost != Cost::kRows) {
      EXPECT_THAT(diff.trunk,
                  testing::Contains(testing::AnyOf(
                      testing::StartsWith(release_.change),
                      release_.change == "position_buckets" ? "positions.weight" : "")));
      return;
    }
    EXPECT_THAT(diff.trunk, testing::IsEmpty());
    ASSERT_EQ(diff.tables.size(), after_.embeddings.size());
    for (const TableDiff& table : diff.tables) {
      std::array<int64_t, 5> counts = {};  // Kept, moved, changed, added and removed.
      std::vector<int64_t> ids(RandomRelease::kIds + 2);
      std::iota(ids.begin(), ids.end(), 0);
      ids.push_back(RandomRelease::kFarId);
      for (const int64_t id : ids) {
        const int64_t was = release_.before.RowOf(table.name, id);
        const int64_t is = release_.after.RowOf(table.name, id);
        if (was < 0 && is < 0) continue;
        const bool same =
            release_.before.Embedding(table.name, id) == release_.after.Embedding(table.name, id);
        ++counts[was < 0 ? 3 : is < 0 ? 4 : same ? 0 : 2];
        counts[1] += was >= 0 && is >= 0 && same && was != is ? 1 : 0;
      }
      EXPECT_THAT(counts, testing::ElementsAre(table.kept, table.moved, table.changed, table.added,
                                               table.removed));
    }
  }

  // Leaves the request's blocks only in the chosen tier. For an SSD that takes a restart, and for
  // the remote tier another replica.
  void Store(const Served& model, const Request& request, std::optional<KvCache>& cache) const {
    model.Score(request, &*cache);
    Must(cache->Flush());
    if (source_ == Source::kCpu) Must(cache->Evict(Tier::kGpu));
    if (source_ == Source::kGpu || source_ == Source::kCpu) return;
    cache.reset();
    cache.emplace(Must(KvCache::Open(options_, model.layout())));
  }

  void CheckReuse() const {
    const Served old_model(before_, options_);
    const Served new_model(after_, options_);
    if (release_.cost == Cost::kShape) {
      EXPECT_NE(old_model.layout().model_version, new_model.layout().model_version);
      return;
    }
    std::optional<KvCache> cache = Must(KvCache::Open(options_, old_model.layout()));
    Store(old_model, RequestFor(before_.config), cache);
    cache = Must(cache->Share(new_model.layout()));
    Request request = RequestFor(after_.config);
    const Answer cached = new_model.Score(request, &*cache);
    const Answer plain = new_model.Score(request, nullptr);

    const auto old_rows = Embeddings(release_.before);
    const auto new_rows = Embeddings(release_.after);
    const auto same = std::ranges::mismatch(old_rows, new_rows).in1 - old_rows.begin();
    const uint64_t kept = release_.cost == Cost::kRows ? same / kPage * kPage : 0;
    const TokenCounts& tokens = cached.tokens;
    EXPECT_EQ(tokens.computed, plain.tokens.computed - kept);
    const std::array by_source = {tokens.gpu, tokens.cpu, tokens.ssd, tokens.remote};
    EXPECT_EQ(by_source[static_cast<size_t>(source_)],
              tokens.gpu + tokens.cpu + tokens.ssd + tokens.remote);

    const bool rounded = kept > 0 && source_ != Source::kGpu &&
                         RoundingOf(options_.offload_codec) != OffloadCodec::kNone;
    if (!rounded) {
      EXPECT_TRUE(LogitsNear(cached.logits, plain.logits, options_.device == "cpu" ? 0 : 0.1));
    }
    if (kept < new_rows.size() / kPage * kPage) return;
    // Through a lossy codec or on a GPU, the old model's blocks still give the new one's own bits.
    ++request.user;
    Store(new_model, request, cache);
    EXPECT_TRUE(LogitsIdentical(cached.logits, new_model.Score(request, &*cache).logits));
  }

  const RandomRelease release_;
  std::mt19937_64 random_;
  const std::array<TempFolder, 3> folders_;  // The two models', and the SSD tier's.
  const Weights before_;
  const Weights after_;
  Options options_;
  Source source_;
  Request request_;
};

}  // namespace reckv
