// A clock, disks, a remote store and devices that finish work when a seeded generator says so, and
// fail on demand. The real runtime runs over them on the test's own thread, so every run can be
// replayed.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <random>
#include <vector>

#include "runtime/platform.h"
#include "tests/support/toy_model.h"

namespace reckv {

// What the fake disk does with one request. It works on the real files, through the page cache.
struct DiskFault {
  enum Kind : uint8_t {
    kNone,
    kError,      // Fails with `error`; a write may have been done in part.
    kShort,      // Moves only some of the bytes, and says so.
    kTorn,       // A write moves only some of the bytes, and claims them all.
    kMisdirect,  // A read comes from elsewhere in the file.
    kRepeat,     // Reports its completion twice.
    kHang,       // Waits for FakeMachine::Unhang.
  };
  Kind kind = kNone;
  int error = 0;
};

class FakeMachine {
 public:
  explicit FakeMachine(uint64_t seed, int gpus = 1);
  ~FakeMachine();

  // For CacheCore::Open. The machine must outlive the cache.
  Platform platform();

  std::mt19937_64& random() { return random_; }
  bool Chance(double probability) { return std::bernoulli_distribution(probability)(random_); }
  Time now() const { return now_; }
  int gpu_count() const { return gpu_count_; }
  FakeStream* NewStream();

  // Lets time pass, during which the devices, the disk and the cache's threads work.
  void Run(Duration duration);
  void Unhang();
  // Like SIGSTOP, from the next look at the clock after `looks` more: nothing at all runs.
  void StopProcess(Duration duration, int looks = 0);
  // Like kill -9: requests in flight are done in part or not at all, and no later one reaches a
  // file. Close the cache, then call Reboot.
  void Crash();
  void Reboot();

  // Decides the fate of each disk request as it is submitted. `folder` counts engines opened.
  std::function<DiskFault(int folder, const IoRequest&)> disk_fault;
  double disk_bytes_per_second = 1e9;
  // The same for the remote store, which a cache has if its remote_url is set.
  std::function<DiskFault(const RemoteRequest&)> remote_fault;
  double remote_bytes_per_second = 1e9;
  std::map<std::pair<uint64_t, uint64_t>, std::vector<std::byte>> remote_values;  // By key.
  // Each look at the clock takes up to this long, as it may when the thread loses its core.
  Duration longest_look = std::chrono::microseconds(1);
  Time threads_starve_until;  // The cache's own threads get no core before then.
  // Whether devices opened from now on copy on the workers, as the CPU device does.
  bool copies_with_cpu = false;
  // A loop under the cache's lock lets the rest of the machine work after so many blocks.
  uint32_t blocks_per_yield = 256;
  // Runs now and then while a call waits in the cache, as another thread would.
  std::function<void()> while_waiting;
  std::function<void()> while_yielding;  // The same for a call that lets others have the lock.
  // Runs whenever a fence is made or polled. It may call the cache, whose lock must then be free.
  std::function<void()> in_driver;
  bool uploads_hang = false;  // Queued uploads run only if a stream waits for them.
  std::function<void(bool up, std::span<const HostCopy>)> on_copy;  // Sees each call to a device.
  double device_failure_chance = 0;  // Of each call that starts a copy.
  double peer_failure_chance = 0;    // Of each peer copy, after it has started.
  Topology topology;                 // GPU i is on the node whose id is i.
  std::vector<size_t> pinned_bytes;  // Each piece given to PinHost.

  Duration stopped{};       // In all, by StopProcess.
  Duration longest_idle{};  // For which a call waited with no disk, store or device at work.
  void ResetIdle() { longest_idle = idle_ = {}; }

 private:
  class Clock;
  class Disk;
  class Gpu;
  class Store;

  // Does a little of everything that is pending, or else jumps to the next event or `limit`.
  // True if it jumped with nothing pending.
  bool Tick(Time limit);
  Time Look();

  std::mt19937_64 random_;
  const int gpu_count_;
  Time now_{std::chrono::hours(1)};
  std::shared_ptr<Clock> clock_;
  std::vector<Disk*> disks_;
  std::vector<Gpu*> gpus_;
  Store* store_ = nullptr;
  Duration stop_{};
  int looks_until_stop_ = 0;
  Duration idle_{};
  std::vector<std::unique_ptr<FakeStream>> streams_;
  bool crashed_ = false;
};

}  // namespace reckv
