// A store of block images that many machines share. The interface is batches of one-sided reads and
// writes between the store and the caller's memory, so that an RDMA store could fill it too.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "reckv/status.h"
#include "storage/block_image.h"
#include "storage/io/doorbell.h"

namespace reckv {

struct RemoteRequest {
  enum class Op : uint8_t { kRead, kWrite, kErase };
  // No request waits behind another queue's. Those for one key in one queue keep their order.
  enum class Queue : uint8_t { kLookup, kLoad, kBackground };

  Op op = Op::kRead;
  Queue queue = Queue::kBackground;
  BlockKey key;
  uint64_t offset = 0;         // Of a read. A write replaces the whole value.
  std::span<std::byte> bytes;  // The store may use them until the completion is reaped.
  uint64_t tag = 0;
};

enum class RemoteOutcome : uint8_t {
  kDone,
  kAbsent,       // There is no such value, or it ends before the range begins.
  kDamaged,      // The value ends inside the range, or is not a string of bytes.
  kRefused,      // The node answered with an error: it is full, for one.
  kUnreachable,  // The node is out of service, or has just gone out.
};

struct RemoteCompletion {
  uint64_t tag;
  RemoteOutcome outcome;
};

// Thread-safe. Only EraseIf waits for the network.
class RemoteStore {
 public:
  using HeadTest = std::function<bool(std::span<const std::byte> head)>;

  virtual ~RemoteStore() = default;

  // Every request yields exactly one completion, in any order, even if its node never answers.
  virtual void Submit(std::span<const RemoteRequest> requests) = 0;
  // Appends what has completed.
  virtual void Reap(std::vector<RemoteCompletion>& completions) = 0;

  // Whether the node of `key` is in service. One that is not returns by itself.
  virtual bool Reaches(const BlockKey& key) const = 0;
  // Whether it is also taking writes, which a full one is not.
  virtual bool Accepts(const BlockKey& key) const = 0;
  // Takes the node of `key` out of service for a while, for being too slow.
  virtual void ReportTimeout(const BlockKey& key) = 0;
  virtual size_t nodes_down() const = 0;
  // Rises whenever a node's values may be gone: it went out of service, or may have restarted.
  virtual uint64_t outages() const = 0;

  // Erases each value, of any namespace, whose first `head_bytes`, or fewer, satisfy `matches`,
  // which several threads may call at once. Succeeds only if it has seen, on a proven primary,
  // every value that was there throughout the call.
  virtual Status EraseIf(size_t head_bytes, const HeadTest& matches) = 0;
};

// A store that also keeps one short text for each namespace, the mark, which EraseIf leaves alone.
// The store may lose it. Both calls wait for the network.
class MarkedStore : public RemoteStore {
 public:
  // Gives an empty text if there is none.
  virtual Result<std::string> ReadMark() = 0;
  // An empty text removes the mark.
  virtual Status WriteMark(const std::string& mark) = 0;
};

struct RemoteSetup {
  std::string url;
  std::string cache_namespace;
  std::chrono::seconds expiry{};        // Of a value, from its writing. 0 is never.
  std::chrono::milliseconds timeout{};  // A node that owes an answer for this long is down.
  std::shared_ptr<Doorbell> doorbell;   // Rung when there is something to reap.
};

// A Redis or Valkey server or cluster. A wrong URL or password fails, and so does a Sentinel's
// address. A store that is down does not, nor does a replica, which may yet be promoted.
Result<std::unique_ptr<RemoteStore>> OpenRedisStore(const RemoteSetup& setup);
Result<std::unique_ptr<MarkedStore>> OpenMarkedRedisStore(const RemoteSetup& setup);

}  // namespace reckv
