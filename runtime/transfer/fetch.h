#pragma once

#include <cstdint>
#include <deque>
#include <list>
#include <memory>
#include <optional>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "runtime/plan/read_schedule.h"
#include "runtime/tiers/lower_tier.h"

namespace reckv {

struct Fetch;
struct Upload;
using FetchPtr = std::shared_ptr<Fetch>;

// Why a fetch or an upload has failed, if it has.
enum class LoadError : uint8_t { kNone, kFailed, kTimedOut };

// Fetches that wait to start a read. One that has ended is passed over, and holds nothing here.
using FetchQueue = std::deque<std::weak_ptr<Fetch>>;

// What one step wants from one link. Its fetches take turns, which makes the first read of every
// block before the second of any.
struct StepReads {
  uint64_t step = 0;
  ReadSchedule schedule;
  FetchQueue fresh;    // The fetches that need a host page before they can read.
  FetchQueue started;  // The fetches that have a host page and more to read.
  int in_flight = 0;
  // How long the link has spent on the step's reads up to `counted_at`, by Context::awake.
  Duration served{};
  Duration counted_at{};
};

// One block on its way from a lower tier to the host. Each read and each job shares it, so an
// abandoned fetch keeps its host page out of use until nothing can write there any more.
struct Fetch {
  enum class State : uint8_t {
    kProbing,    // The block is read only to time the link, and is never verified.
    kReading,    // Every layer that has arrived is verified, or the uploader has yet to hear of it.
    kVerifying,  // Some layers are in a job or in line for one. Reads go on meanwhile.
    kEnded,      // No read or job will start, but those under way may still use the page.
  };

  bool ended() const { return state == State::kEnded; }

  State state = State::kReading;
  LoadError error = LoadError::kNone;
  Link* link = nullptr;
  Lease slot;
  // How the host will list the block. The key is not the slot's if that is a former one.
  BlockInfo info;
  Standing standing;
  Lease page;              // The host page that the block lands in. The first read allocates it.
  int layers_arrived = 0;  // The length of the unbroken run of layers that have been read.
  int layers_verified = 0;
  absl::InlinedVector<Upload*, 1> uploads;  // The uploads that this fetch feeds.

  // Only the reader writes the remaining fields.
  std::list<FetchPtr>::iterator place;  // The fetch's place among the open ones, until it ends.
  size_t link_index = 0;                // The link's place among those of all tiers.
  std::shared_ptr<StepReads> step;      // The queues of the first request that asked for it.
  std::optional<uint64_t> prefetch;     // The number of the prefetch that wants the block.
  bool in_background = false;           // The fetch has been given a turn in the background.
  int layers_requested = 0;
  int reads_in_flight = 0;
  absl::InlinedVector<std::pair<int, int>, 1> early;  // Ranges of layers that came out of turn.
};

}  // namespace reckv
