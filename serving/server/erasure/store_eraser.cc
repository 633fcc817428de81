#include "serving/server/erasure/store_eraser.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "base/status.h"
#include "serving/server/erasure/forget_list.h"

namespace reckv::serving {
namespace {

// No request waits for these connections, so they need not share a low load_timeout_ms.
constexpr int kMinSweepTimeoutMs = 1000;

}  // namespace

StoreEraser::StoreEraser(const Options& options)
    : setup_{.url = options.remote_url,
             .cache_namespace = options.cache_namespace,
             .timeout =
                 std::chrono::milliseconds(std::max(options.load_timeout_ms, kMinSweepTimeoutMs))} {
}

Status StoreEraser::Connect() {
  if (store_) return {};
  RECKV_ASSIGN_OR_RETURN(store_, OpenMarkedRedisStore(setup_));
  return {};
}

Result<std::span<const UserId>> StoreEraser::FindUnmarked(std::span<const UserId> listed) {
  RECKV_RETURN_IF_ERROR(Connect());
  RECKV_ASSIGN_OR_RETURN(const std::string mark, store_->ReadMark());
  const std::optional<std::string> last = std::exchange(last_mark_, mark);
  if (last == mark) return listed.last(0);
  const size_t marked = MarkedEntries(mark, listed);
  // Another replica has read the file a moment earlier or later than this one.
  const bool of_another_list = marked == 0 && !mark.empty();
  return last && of_another_list ? listed.last(0) : listed.subspan(marked);
}

Result<uint64_t> StoreEraser::Sweep(std::span<const UserId> users) {
  RECKV_RETURN_IF_ERROR(Connect());
  const absl::flat_hash_set<UserId> owners(users.begin(), users.end());
  std::atomic<uint64_t> erased = 0;
  const auto matches = [&](std::span<const std::byte> head) {
    const std::optional<BlockInfo> block = ImageLayout::InfoOf(head);
    if (!block) return true;  // A damaged value could be anyone's.
    if (!owners.contains(block->owner)) return false;
    ++erased;
    return true;
  };
  RECKV_RETURN_IF_ERROR(store_->EraseIf(ImageLayout(1, 1, 0).header_bytes(), matches));
  return erased.load();
}

Status StoreEraser::WriteMark(std::span<const UserId> listed, size_t swept) {
  const std::string mark = swept == 0 ? "" : MarkOf(listed.first(swept));
  if (last_mark_ == mark || MarkedEntries(last_mark_.value_or(""), listed) > swept) return {};
  RECKV_RETURN_IF_ERROR(Connect());
  RECKV_RETURN_IF_ERROR(store_->WriteMark(mark));
  last_mark_ = mark;
  return {};
}

Result<bool> StoreEraser::RemoveMark() {
  RECKV_RETURN_IF_ERROR(Connect());
  RECKV_ASSIGN_OR_RETURN(const std::string mark, store_->ReadMark());
  if (!mark.empty()) RECKV_RETURN_IF_ERROR(store_->WriteMark(""));
  return !mark.empty();
}

}  // namespace reckv::serving
