#pragma once

#include <cstdint>
#include <vector>

#include "runtime/index/tier_index.h"

namespace reckv {

// Whether the block in a gpu page has been seen below, which decides if it is written back.
enum class PageOrigin : uint8_t {
  kComputed,  // The block has not been below yet.
  kCopied,    // The block has been written back, or was loaded.
  kDecoded,   // The block cannot be written back: it came through a codec, or its inputs are gone.
};

constexpr PageOrigin OriginOfLoad(OffloadCodec codec) {
  return codec == OffloadCodec::kNone ? PageOrigin::kCopied : PageOrigin::kDecoded;
}

inline int32_t PageOf(const Lease& lease) { return static_cast<int32_t>(Index(lease.slot())); }

// The index of one device's pool. A slot is a page.
class PoolIndex : public TierIndex {
 public:
  PoolIndex(uint32_t pages, EvictionPolicy policy) : TierIndex(pages, policy), origins_(pages) {
    CountByOwner();
  }

  PageOrigin origin(SlotId page) const { return origins_[Index(page)]; }
  void NoteInputsGone(SlotId page) { origins_[Index(page)] = PageOrigin::kDecoded; }
  void NoteDownload(const Lease& page) { origins_[PageOf(page)] = PageOrigin::kCopied; }

  void PublishLoaded(const Lease& page, const BlockInfo& info, PageOrigin origin,
                     Standing standing = {.reused = true}) {
    Publish(page, info, standing);
    origins_[PageOf(page)] = origin;
  }

  // A step has ended with `page`. Commit a history from its end, so that it loses its tail first
  // and what remains is a prefix. If another step was first, `page` becomes that one's.
  void Commit(Lease& page, const BlockInfo& info, bool computed, Use use, VersionTag version = 0) {
    if (computed) {
      if (Publish(page, info, Standing::OfComputed(version, use))) {
        origins_[PageOf(page)] = PageOrigin::kComputed;
        return;
      }
      if (const std::optional<SlotId> first = Find(info.key)) page = Acquire(*first);
    }
    Touch(page.slot(), use);
  }

 private:
  std::vector<PageOrigin> origins_;
};

}  // namespace reckv
