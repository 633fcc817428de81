#include "storage/io/io_queue.h"

#include <algorithm>
#include <utility>

#include "storage/io/file.h"

namespace reckv {

void IoQueue::Add(IoRequest request, IoCallback done) {
  Enqueue({.rest = request, .done = std::move(done)});
}

void IoQueue::AddMergeable(IoRequest read, IoCallback done) {
  Enqueue({.rest = read, .done = std::move(done), .mergeable = true});
}

void IoQueue::Enqueue(Pending pending) {
  pending.rest.tag = ++last_tag_;
  unsubmitted_.push_back(pending.rest);
  pending_.emplace(last_tag_, std::move(pending));
}

size_t IoQueue::TakeBatch() {
  batch_.clear();
  while (!unsubmitted_.empty()) {
    const size_t room = IoEngine::kDepth - (pending_.size() - unsubmitted_.size());
    if (room == 0) break;
    // A disk that had everything in one request would stand idle when that ended.
    batch_.push_back(TakeMerged(std::min(room, pending_.size() / 2)));
  }
  return batch_.size();
}

IoRequest IoQueue::TakeMerged(size_t most) {
  IoRequest request = unsubmitted_.front();
  const auto mergeable = [&](const IoRequest& part) { return pending_.at(part.tag).mergeable; };
  size_t parts = 1;
  for (size_t bytes = request.bytes.size(); parts < std::min(most, unsubmitted_.size()); ++parts) {
    const IoRequest& next = unsubmitted_[parts];
    if (next.fd != request.fd || next.offset != request.offset + bytes) break;
    bytes += next.bytes.size();
    if (bytes > kMaxMergedBytes || !mergeable(request) || !mergeable(next)) break;
  }
  if (parts == 1) {
    unsubmitted_.pop_front();
    return request;
  }

  request.tag = ++last_tag_;
  auto& [tags, memory] = merged_[request.tag];
  for (const std::byte* end = nullptr; tags.size() < parts; unsubmitted_.pop_front()) {
    const std::span<std::byte> bytes = unsubmitted_.front().bytes;
    tags.push_back(unsubmitted_.front().tag);
    if (bytes.data() != end) memory.push_back({bytes.data(), 0});
    memory.back().iov_len += bytes.size();
    end = bytes.data() + bytes.size();
  }
  // Only a read into one piece of memory can use a registered buffer.
  request.bytes = {request.bytes.data(), memory.size() == 1 ? memory.front().iov_len : 0};
  if (memory.size() > 1) request.scattered = memory;
  return request;
}

// The parts that did not arrive whole are read again one by one, which shows whose fault it was.
void IoQueue::Split(const MergedRead& read, int64_t result) {
  if (std::cmp_greater(result, IoRequest{.scattered = read.memory}.size())) result = -EIO;
  for (const uint64_t tag : read.tags) {
    Pending part = std::move(pending_.extract(tag).mapped());
    part.mergeable = false;
    result -= std::ssize(part.rest.bytes);
    result >= 0 ? part.done(0) : Enqueue(std::move(part));
  }
}

bool IoQueue::Poll() {
  completions_.clear();
  engine_->Reap(completions_);
  for (const IoCompletion& completion : completions_) {
    if (auto node = pending_.extract(completion.tag)) {
      Continue(std::move(node.mapped()), completion.result);
    } else if (const auto merged = merged_.extract(completion.tag)) {
      Split(merged.mapped(), completion.result);
    }
  }
  return !completions_.empty();
}

void IoQueue::Continue(Pending pending, int64_t result) {
  constexpr int kMaxRetries = 8;
  IoRequest& rest = pending.rest;
  if (result == std::ssize(rest.bytes)) return pending.done(0);
  if (result > std::ssize(rest.bytes)) return pending.done(EIO);
  if (result < 0 && result != -EINTR && result != -EAGAIN) {
    return pending.done(static_cast<int>(-result));
  }

  // Direct I/O can resume only at a sector, so a part of one is moved again.
  const size_t moved = std::max<int64_t>(result, 0) / kSectorBytes * kSectorBytes;
  if (moved == 0 && ++pending.retries > kMaxRetries) {
    return pending.done(rest.op == IoOp::kRead && result >= 0 ? kEndOfFile : EIO);
  }
  rest.offset += moved;
  rest.bytes = rest.bytes.subspan(moved);
  Enqueue(std::move(pending));
}

}  // namespace reckv
