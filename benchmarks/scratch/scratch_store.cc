#include "benchmarks/scratch/scratch_store.h"

#include <thread>
#include <utility>

#include "base/status.h"

namespace reckv::bench {
namespace {

// Marks the tags of Run's requests. A cache counts its own up from 1.
constexpr uint64_t kRunTag = uint64_t{1} << 63;

}  // namespace

void ScratchStore::Submit(std::span<const RemoteRequest> requests) {
  std::vector<RemoteRequest> allowed;
  allowed.reserve(requests.size());
  const MutexLock lock(mutex_);  // Held while sending, so that no write follows Close's erasures.
  for (const RemoteRequest& request : requests) {
    if (request.op == RemoteRequest::Op::kWrite) {
      if (closed_) {
        for_cache_.push_back({request.tag, RemoteOutcome::kRefused});
        doorbell_->Ring();
        continue;
      }
      written_.insert(request.key);
    }
    allowed.push_back(request);
  }
  store_->Submit(allowed);
}

void ScratchStore::Reap(std::vector<RemoteCompletion>& completions) {
  const MutexLock lock(mutex_);
  SortCompletions();
  completions.insert(completions.end(), for_cache_.begin(), for_cache_.end());
  for_cache_.clear();
}

Status ScratchStore::Close() {
  const MutexLock one_at_a_time(erase_mutex_);
  {
    const MutexLock lock(mutex_);
    if (std::exchange(closed_, true)) return {};
  }
  return Erase(WrittenKeys());
}

Status ScratchStore::EraseIf(size_t head_bytes, const HeadTest& doomed) {
  const MutexLock one_at_a_time(erase_mutex_);
  const std::vector<BlockKey> keys = WrittenKeys();
  std::vector<std::byte> heads(keys.size() * head_bytes);
  const auto head = [&](size_t i) { return std::span(heads).subspan(i * head_bytes, head_bytes); };
  std::vector<RemoteRequest> reads(keys.size());
  for (size_t i = 0; i < keys.size(); ++i) reads[i] = {.key = keys[i], .bytes = head(i)};
  const std::vector<RemoteOutcome> outcomes = Run(std::move(reads));
  std::vector<BlockKey> chosen;
  for (size_t i = 0; i < keys.size(); ++i) {
    if (outcomes[i] != RemoteOutcome::kDone || doomed(head(i))) chosen.push_back(keys[i]);
  }
  return Erase(std::move(chosen));
}

std::vector<BlockKey> ScratchStore::WrittenKeys() {
  const MutexLock lock(mutex_);
  return {written_.begin(), written_.end()};
}

// A node that has just gone out of service may be back in a moment.
Status ScratchStore::Erase(std::vector<BlockKey> keys) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(5);
  for (bool last_try = false; !keys.empty() && !last_try;) {
    last_try = std::chrono::steady_clock::now() > deadline;
    std::vector<RemoteRequest> erasures(keys.size());
    for (size_t i = 0; i < keys.size(); ++i) {
      erasures[i] = {.op = RemoteRequest::Op::kErase, .key = keys[i]};
    }
    {
      // A key that is written again from here on stays noted.
      const MutexLock lock(mutex_);
      for (const BlockKey& key : keys) written_.erase(key);
    }
    const std::vector<RemoteOutcome> outcomes = Run(std::move(erasures));
    size_t index = 0;
    std::erase_if(keys, [&](const BlockKey&) { return outcomes[index++] == RemoteOutcome::kDone; });
    if (!keys.empty()) std::this_thread::sleep_for(std::chrono::milliseconds(250));
  }
  if (keys.empty()) return {};
  const MutexLock lock(mutex_);
  written_.insert(keys.begin(), keys.end());
  return Unavailable(
      "%d of the benchmark's blocks may remain in the remote store, until they expire within %d s; "
      "check that it is up and allows UNLINK",
      keys.size(), expiry_.count());
}

std::vector<RemoteOutcome> ScratchStore::Run(std::vector<RemoteRequest> requests) {
  for (size_t i = 0; i < requests.size(); ++i) requests[i].tag = kRunTag | i;
  store_->Submit(requests);
  std::vector<RemoteOutcome> outcomes(requests.size());
  for (size_t done = 0; done < requests.size();) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));  // The doorbell is the cache's.
    const MutexLock lock(mutex_);
    SortCompletions();
    for (const auto [tag, outcome] : for_run_) outcomes[tag & ~kRunTag] = outcome;
    done += std::exchange(for_run_, {}).size();
  }
  return outcomes;
}

void ScratchStore::SortCompletions() {
  std::vector<RemoteCompletion> completions;
  store_->Reap(completions);
  for (const RemoteCompletion& completion : completions) {
    ((completion.tag & kRunTag) != 0 ? for_run_ : for_cache_).push_back(completion);
  }
}

}  // namespace reckv::bench
