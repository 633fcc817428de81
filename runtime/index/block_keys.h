// Names blocks by their content. Stored blocks are found through these keys, so the way in which
// they are made is part of the SSD format.
#pragma once

#include <string>
#include <vector>

#include "reckv/options.h"
#include "reckv/types.h"
#include "runtime/index/standing.h"
#include "storage/block_image.h"

namespace reckv {

// Unless prefixes are shared, a cache knows a block by a private key: the key of its content, XORed
// with a hash of its owner. Stored blocks have the content key and the owner, whoever wrote them.
// This turns either form into the other.
BlockInfo ToggleOwnerInKeys(BlockInfo block);

class BlockKeys {
 public:
  // `geometry` describes a block's shape and codec. Of `model`, only the two versions count.
  BlockKeys(const std::string& geometry, const KvLayout& model, const Options& options);

  // Appends one block for each whole page of `history`. Each key hashes the key before it and the
  // page's tokens, so it stands for everything that the block's K and V depend on.
  void Append(const History& history, std::vector<BlockInfo>& blocks) const;
  // The same under History::former, or nothing if that gives no name.
  void AppendFormer(const History& history, std::vector<BlockInfo>& blocks) const;

  VersionTag version() const { return VersionTagIn(root_.low); }

 private:
  BlockKey RootOf(const std::string& model_version) const;
  void Hash(const BlockKey& root, const History& history, std::vector<BlockInfo>& blocks) const;

  std::string geometry_;
  std::string namespace_;
  std::string label_;  // Options::model_version, unless that is the layout's own.
  uint32_t arithmetic_version_;
  BlockKey root_;
  size_t page_size_;
  bool share_prefixes_;
};

// One version of a model's weights, and the keys of its blocks.
struct BlockNames {
  KvLayout layout;
  BlockKeys keys;
};

}  // namespace reckv
