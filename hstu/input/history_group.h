// The requests of a batch that have the same history, which is then computed or loaded once.
#pragma once

#include <span>
#include <vector>

#include "hstu/input/request_rows.h"
#include "reckv/hstu.h"

namespace reckv {

struct HistoryGroup {
  struct Member {
    const Request* request;
    Answer* answer;
    const RequestVectors* vectors = nullptr;
  };

  // The one whose user owns the blocks that the group adds.
  const Request& first() const { return *members.front().request; }
  size_t candidates() const;

  std::vector<Member> members;  // In the batch's order; never empty.
};

// `vectors` is empty, or has an entry for each request. With `by_user`, no group has two users.
std::vector<HistoryGroup> GroupByHistory(std::span<const Request> batch, std::span<Answer> answers,
                                         std::span<const RequestVectors> vectors = {},
                                         bool by_user = false);

}  // namespace reckv
