// Applies a list to the remote store, and keeps the store's mark of it.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>

#include "reckv/options.h"
#include "reckv/types.h"
#include "storage/remote_store.h"

namespace reckv::serving {

// It has connections of its own, so that a long sweep holds up no cache. One thread uses it.
class StoreEraser {
 public:
  explicit StoreEraser(const Options& options);

  // The end of `listed` that the store's mark does not vouch for. After the first call that is
  // empty, unless the mark has since been lost or set back.
  Result<std::span<const UserId>> FindUnmarked(std::span<const UserId> listed);
  // Gives the number of blocks that it has erased.
  Result<uint64_t> Sweep(std::span<const UserId> users);
  // Makes the mark stand for the first `swept` of `listed`, unless FindUnmarked last found that it
  // stands for more of them. A mark of nobody is no key at all.
  Status WriteMark(std::span<const UserId> listed, size_t swept);
  // Gives whether there was one.
  Result<bool> RemoveMark();

 private:
  Status Connect();

  const RemoteSetup setup_;
  std::unique_ptr<MarkedStore> store_;
  std::optional<std::string> last_mark_;  // As it was last read or written.
};

}  // namespace reckv::serving
