// What the server's caches add to /metrics.
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/prometheus.h"
#include "serving/server/repository/cache_set.h"

namespace reckv::serving {

void CacheSet::ShowForgetFile(const ForgetGauges& gauges) {
  const MutexLock lock(mutex_);
  forget_gauges_ = gauges;
}

std::string CacheSet::PrometheusText() const {
  const MutexLock lock(mutex_);
  if (!forget_gauges_) return CachesText();
  Exposition out;
  out.Family("serve_forget_listed_users", "gauge", "Ids in the forget file.");
  out.Sample(forget_gauges_->listed_users);
  out.Family("serve_forget_pending_users", "gauge", "Listed users not yet erased everywhere.");
  out.Sample(forget_gauges_->pending_users);
  out.Family("serve_forget_file_errors", "gauge",
             "Lines of the forget file that are no id, and 1 more while it cannot be read.");
  out.Sample(forget_gauges_->errors);
  return CachesText() + out.Take();
}

std::string CacheSet::CachesText() const {
  if (entries_.size() == 1) return reckv::PrometheusText(entries_.front().cache.Stats());
  // Every cache has the same lines in the same order, and a family's samples must stay together.
  std::vector<std::string> merged;
  for (const Entry& entry : entries_) {
    const std::vector<std::string> lines =
        absl::StrSplit(reckv::PrometheusText(entry.cache.Stats()), '\n', absl::SkipEmpty());
    merged.resize(lines.size());
    for (size_t i = 0; i < lines.size(); ++i) {
      const std::string& line = lines[i];
      const size_t name = line.find_first_of("{ ");
      if (line.starts_with('#')) {
        merged[i] = line + '\n';
      } else {
        absl::StrAppend(&merged[i], line.substr(0, name), "{", Label("cache", entry.shape.name),
                        line[name] == '{' ? "," : "} ", line.substr(name + 1), "\n");
      }
    }
  }
  return absl::StrJoin(merged, "");
}

}  // namespace reckv::serving
