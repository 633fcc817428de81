#pragma once

#include <memory>

#include "runtime/step/reservations.h"
#include "runtime/transfer/remote_lookup.h"

namespace reckv {

// Everything that the cache's lock guards. Each member may hold leases on those before it.
struct CacheState {
  CacheState(std::unique_ptr<Context> shared, std::unique_ptr<Tiers> opened)
      : owned_context(std::move(shared)), tiers(std::move(opened)) {}

  const std::unique_ptr<Context> owned_context;
  Context& context = *owned_context;
  const std::unique_ptr<Tiers> tiers;
  Reader reader{context, *tiers};
  RemoteLookup remote_lookup{context, *tiers};
  Uploader uploader{context, *tiers, reader};
  Writer writer{context, *tiers};
  Downloader downloader{context, *tiers, writer};
  Reservations reservations{context, *tiers, reader, uploader, downloader};
  Time next_background_poll;  // When the fences that no step waits for are polled again.
  // Links the states that are leaked on purpose, because I/O may still touch their pages.
  CacheState* next_leaked = nullptr;
};

}  // namespace reckv
