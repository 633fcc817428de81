// The repository's account of itself: what is in service, and why everything else is not.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "base/mutex.h"
#include "serving/server/protocol.h"
#include "serving/server/repository/listing.h"
#include "serving/server/repository/served_set.h"

namespace reckv::serving {

// Any thread may use it.
class RepositoryIndex {
 public:
  // Replaces all that it says of a model's skipped folders, and logs what it has not said before.
  void Set(const std::string& name, const std::vector<Skipped>& skipped);
  // It lasts until the next Set.
  void SetLoading(const std::string& name, const std::string& version);
  // Drops the models and the repositories that `listing` does not have.
  void Prune(const Listing& listing);

  std::vector<IndexEntry> List(const ServedSet& served) const;

 private:
  struct Notes {
    std::vector<std::string> loading;
    std::vector<Skipped> skipped;
  };

  mutable Mutex mutex_;
  std::map<std::string, Notes> notes_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace reckv::serving
