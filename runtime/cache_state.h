#pragma once

#include <algorithm>
#include <array>
#include <memory>
#include <utility>

#include "runtime/claims.h"
#include "runtime/downloader.h"
#include "runtime/remote_reader.h"
#include "runtime/remote_writer.h"
#include "runtime/ssd_janitor.h"
#include "runtime/ssd_reader.h"
#include "runtime/ssd_writer.h"
#include "runtime/tiers.h"
#include "runtime/uploader.h"

namespace reckv {

// How long background work may make no progress. No request waits for it, so a disk gets longer
// here than load_timeout_ms gives it.
inline Duration BackgroundPatience(const Options& options) {
  return std::max<Duration>(std::chrono::milliseconds(options.load_timeout_ms),
                            std::chrono::seconds(10));
}

// Everything that the cache's lock guards. Each member may hold leases on those before it.
struct CacheState {
  CacheState(Options cache_options, std::unique_ptr<Tiers> opened)
      : options(std::move(cache_options)),
        tiers(std::move(opened)),
        reader(*tiers, options),
        remote_reader(*tiers),
        uploader(*tiers, reader, remote_reader),
        writer(*tiers, reader, options, BackgroundPatience(options)),
        remote_writer(*tiers, remote_reader),
        downloader(*tiers, writer, remote_writer),
        janitor(*tiers, BackgroundPatience(options)),
        claims(options, *tiers, reader, remote_reader, uploader, downloader, writer.admission()) {}

  // In the order of one round: loads first.
  std::array<Stage*, 8> stages() {
    return {&reader,     &remote_reader, &uploader,      &claims,
            &downloader, &writer,        &remote_writer, &janitor};
  }

  const Options options;
  const std::unique_ptr<Tiers> tiers;
  SsdReader reader;
  RemoteReader remote_reader;
  Uploader uploader;
  SsdWriter writer;
  RemoteWriter remote_writer;
  Downloader downloader;
  SsdJanitor janitor;
  Claims claims;
};

}  // namespace reckv
