// Stands in for the Redis client in a build without hiredis or OpenSSL.
#include "base/status.h"
#include "storage/remote_store.h"

namespace reckv {

Result<std::unique_ptr<MarkedStore>> OpenMarkedRedisStore(const RemoteSetup& /*setup*/) {
  return InvalidArgument(
      "remote_url is set, but this build has no remote tier; install libhiredis-dev and libssl-dev "
      "and build again, or leave remote_url unset");
}

Result<std::unique_ptr<RemoteStore>> OpenRedisStore(const RemoteSetup& setup) {
  return OpenMarkedRedisStore(setup).status();
}

}  // namespace reckv
