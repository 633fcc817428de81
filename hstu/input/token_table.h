// Gives the cache's name for each id of an embedding table. The name is a digest of the id's row,
// so a release keeps the blocks of every history whose rows it leaves alone.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "hstu/weights/weights.h"
#include "storage/arena.h"

namespace reckv {

// It takes 8 bytes a row, or 24 if the table lists its ids. Either way, naming an id seldom touches
// more than one cache line. Any number of threads may share it.
class TokenTable {
 public:
  // Names each id by itself.
  TokenTable() = default;

  // Reads the whole of Weights::embeddings[table]. But if the table is only in the file, a
  // `version` that is not empty stands for its rows: a name then follows from that, the table's
  // name and the id.
  static Result<TokenTable> Make(const Weights& weights, size_t table, std::string_view version);
  // Gives names that no other table has, for when Make has failed.
  static TokenTable Unique();

  // Sets tokens[i · stride] to the name of ids[i]. The table must accept the ids.
  void Name(std::span<const int64_t> ids, uint64_t* tokens, size_t stride = 1) const;

 private:
  struct Bucket;

  explicit TokenTable(uint64_t salt) : salt_(salt) {}
  // Gives the table for listed `ids`, where `by_row` names their rows.
  static Result<TokenTable> ByListedId(const IdTable& ids,
                                       absl::FunctionRef<uint64_t(int64_t row)> by_row);
  // Takes at most kIdsAtOnce.
  void NameListed(std::span<const int64_t> ids, uint64_t* tokens, size_t stride) const;

  // At most one of the arenas is mapped. Without either, a name is the id plus `salt_`.
  Arena by_row_;
  Arena by_id_;  // A hash table of Buckets.
  uint64_t salt_ = 0;
};

}  // namespace reckv
