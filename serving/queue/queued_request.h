// A request as the queue knows it, and the lists in which it waits.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <map>
#include <set>
#include <utility>
#include <vector>

#include "base/time.h"

namespace reckv::serving {

using RequestId = uint64_t;

// Requests share a processor by size class. Class 0 takes at most a turn, and each further class up
// to 16 times as long as the one before. The last has no limit.
inline constexpr size_t kSizeClasses = 4;
template <typename T>
using BySize = std::array<T, kSizeClasses>;

// What a request asks of one processor, which is a device or the host's cores.
struct Work {
  double alone_seconds() const { return fixed_seconds + seconds; }
  double backlog_seconds() const { return seconds + fixed_seconds * std::min(batch_share, 1.0); }
  size_t size_class() const { return ClassOf(seconds); }
  size_t ClassOf(double taken) const {
    size_t size = 0;
    for (double most = turn_seconds; taken > most && size + 1 < kSizeClasses; most *= 16) ++size;
    return size;
  }

  double fixed_seconds = 0;  // The time of a batch, however many requests share it.
  double seconds = 0;        // The time that this request adds to a batch.
  double batch_share = 0;    // How much of a batch it fills. Above 1, it runs alone.
  double turn_seconds = 0;   // The most that requests add to a full batch.
};

// What a request is expected to take: first from a look at the cache, and then from its step.
struct RequestCost {
  // A history with more new tokens than this is worth computing only once.
  bool has_new_history() const { return new_tokens > 128; }

  Work pass = {};
  Work finish = {};             // Ranking, and any scan of the catalogue.
  bool finishes_apart = false;  // It queues for the host after its pass, since `finish` is slow.
  // A failed load or an audit would make its pass long. So it runs alone, and can yield.
  bool may_grow = false;
  int64_t new_tokens = 0;  // The history tokens that are in no tier.
  int64_t load_pages = 0;
  double load_seconds = 0;
  // The time to compute the blocks that it loads, where that is allowed.
  double recompute_seconds = std::numeric_limits<double>::infinity();
};

class RequestList;
using Expiries = std::set<std::pair<Time, RequestId>>;

struct QueuedRequest {
  enum class State : uint8_t {
    kFollowing,  // Another request, or spare work, is computing the same history.
    kWaiting,    // It has no pages yet.
    kStaging,
    kStaged,  // It waits for a batch, and perhaps still for its loads.
    kRunning,
  };
  // How much of its estimate the request must have left before its deadline.
  enum class Margin : uint8_t {
    kSafe,
    kHopeful,  // It found its device idle, so trying costs nobody anything.
    kNone,     // It runs in order to correct the estimates.
  };

  const Work& work() const { return finishing ? cost.finish : cost.pass; }
  bool loading() const { return !finishing && cost.load_pages > 0 && !loaded; }

  RequestId id;
  Time deadline;
  Time start_by;
  RequestCost cost;
  size_t processor;
  uint64_t history;
  State state = State::kWaiting;
  Margin margin = Margin::kSafe;
  bool holds_pages = false;
  bool loaded = false;
  bool replanned = false;
  bool finishing = false;  // Its pass is over.
  bool cancelled = false;
  Time loaded_by = {};
  std::vector<RequestId> followers = {};
  RequestList* list = nullptr;
  Expiries::iterator expiry = {};
};

// Requests, oldest first. Each is in one list at a time, and keeps its address. Moving one
// allocates nothing, so a request that has been admitted can always be ended.
class RequestList {
 public:
  using Map = std::map<RequestId, QueuedRequest>;

  RequestList() = default;
  RequestList(const RequestList&) = delete;
  RequestList& operator=(const RequestList&) = delete;

  // A request's cost may change only while it is in no list.
  static Map::node_type Extract(QueuedRequest& request) {
    RequestList& list = *request.list;
    Map::node_type node = list.requests_.extract(request.id);
    list.Count(request, -1);
    return node;
  }
  void Insert(Map::node_type node) {
    node.mapped().list = this;
    Count(requests_.insert(requests_.end(), std::move(node))->second, 1);
  }
  void Take(QueuedRequest& request) { Insert(Extract(request)); }

  bool empty() const { return requests_.empty(); }
  size_t size() const { return requests_.size(); }
  QueuedRequest& oldest() { return requests_.begin()->second; }
  const QueuedRequest& oldest() const { return requests_.begin()->second; }
  RequestId newest_id() const { return requests_.rbegin()->first; }
  Map::iterator begin() { return requests_.begin(); }
  Map::iterator end() { return requests_.end(); }

  double backlog_seconds() const { return backlog_seconds_; }
  double batches() const { return batches_; }
  int64_t load_pages() const { return load_pages_; }

 private:
  void Count(const QueuedRequest& request, int sign) {
    load_pages_ += sign * request.cost.load_pages;
    // Rounding errors last no longer than the requests that caused them.
    backlog_seconds_ = empty() ? 0 : backlog_seconds_ + sign * request.work().backlog_seconds();
    batches_ = empty() ? 0 : batches_ + sign * std::min(request.work().batch_share, 1.0);
  }

  Map requests_;
  double backlog_seconds_ = 0;
  double batches_ = 0;
  int64_t load_pages_ = 0;
};

}  // namespace reckv::serving
