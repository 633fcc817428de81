#pragma once

#include <memory>

#include "runtime/step/reservations.h"
#include "runtime/transfer/remote_lookup.h"

namespace reckv {

// Everything that the cache's lock guards. Each member may hold leases on those before it.
struct CacheState {
  CacheState(std::unique_ptr<Context> shared, std::unique_ptr<Tiers> opened)
      : owned_context(std::move(shared)), tiers(std::move(opened)) {}

  // One turn of the control thread: collects what has ended, and starts what can start. Says how
  // long that thread may then sleep.
  Duration RunRound();

  const std::unique_ptr<Context> owned_context;
  Context& context = *owned_context;
  const std::unique_ptr<Tiers> tiers;
  Reader reader{context, *tiers};
  Inquirer inquirer{context, *tiers, reader};
  Uploader uploader{context, *tiers, reader};
  Writer writer{context, *tiers};
  Downloader downloader{context, *tiers, writer};
  Reservations reservations{context, *tiers, reader, uploader, downloader};
  CacheState* kept_before = nullptr;  // If both had to be kept for good.
};

}  // namespace reckv
