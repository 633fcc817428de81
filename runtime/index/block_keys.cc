#include "runtime/index/block_keys.h"

#include <algorithm>
#include <memory>
#include <tuple>
#include <utility>

#include "absl/container/fixed_array.h"
#include "absl/strings/str_cat.h"

namespace reckv {
namespace {

Digest MaskOf(UserId owner) { return Hash128(std::as_bytes(std::span(&owner, 1))); }

BlockInfo Masked(BlockInfo block, const Digest& mask) {
  block.key = {block.key.high ^ mask.high, block.key.low ^ mask.low};
  block.parent ^= mask.low;
  return block;
}

}  // namespace

BlockInfo ToggleOwnerInKeys(BlockInfo block) { return Masked(block, MaskOf(block.owner)); }

BlockKeys::BlockKeys(const std::string& geometry, const KvLayout& model, const Options& options)
    : geometry_(geometry),
      namespace_(options.cache_namespace),
      arithmetic_version_(model.arithmetic_version),
      page_size_(options.page_size),
      share_prefixes_(options.share_prefixes) {
  if (options.model_version != model.model_version) label_ = options.model_version;
  root_ = RootOf(model.model_version);
}

BlockKey BlockKeys::RootOf(const std::string& model_version) const {
  std::string identity;
  for (const std::string* part : {&geometry_, &model_version, &namespace_}) {
    absl::StrAppend(&identity, part->size(), ":", *part);
  }
  // Version 0 adds nothing, so that stored keys without it still hold.
  if (arithmetic_version_ != 0) absl::StrAppend(&identity, "a", arithmetic_version_);
  if (!label_.empty()) absl::StrAppend(&identity, "v", label_);
  return Hash128(std::as_bytes(std::span(identity)));
}

struct HistoryKeys::Hashed {
  // Blocks are reused only for the same cache identity, owner and place in memory.
  using Subject = std::tuple<BlockKey, bool, UserId, const uint64_t*, size_t>;

  Subject subject;
  std::vector<BlockInfo> blocks = {};
};

void BlockKeys::Append(const History& history, std::vector<BlockInfo>& blocks) const {
  if (history.keys == nullptr) return Hash(root_, history, blocks);
  using Hashed = HistoryKeys::Hashed;
  const Hashed::Subject subject = {root_, share_prefixes_, history.user, history.tokens.data(),
                                   history.tokens.size()};
  std::shared_ptr<const Hashed>& kept = history.keys->hashed_;
  if (!kept || kept->subject != subject) {
    Hashed hashed = {subject};
    hashed.blocks.reserve(history.tokens.size() / page_size_);
    Hash(root_, history, hashed.blocks);
    kept = std::make_shared<Hashed>(std::move(hashed));
  }
  blocks.insert(blocks.end(), kept->blocks.begin(), kept->blocks.end());
}

void BlockKeys::AppendFormer(const History& history, std::vector<BlockInfo>& blocks) const {
  const FormerName former = history.former();
  if (former.model_version.empty() || former.tokens.size() != history.tokens.size()) return;
  Hash(RootOf(former.model_version), {history.user, former.tokens}, blocks);
}

void BlockKeys::Hash(const BlockKey& root, const History& history,
                     std::vector<BlockInfo>& blocks) const {
  // The previous key comes last, so the hash of a page can start before that key is known.
  absl::FixedArray<uint64_t, 130> input(page_size_ + 2);
  const Digest mask = share_prefixes_ ? Digest() : MaskOf(history.user);
  BlockKey previous = root;
  for (size_t position = 0; position + page_size_ <= history.tokens.size();
       position += page_size_) {
    std::ranges::copy(history.tokens.subspan(position, page_size_), input.begin());
    input[page_size_] = previous.high;
    input[page_size_ + 1] = previous.low;
    const BlockKey key = HashWords({input.data(), input.size()});
    blocks.push_back(Masked({.key = key,
                             .parent = previous.low,
                             .owner = history.user,
                             .history_length = static_cast<uint32_t>(history.tokens.size()),
                             .position = static_cast<uint32_t>(position)},
                            mask));
    previous = key;
  }
}

}  // namespace reckv
