// Writes Prometheus's text format, version 0.0.4.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "base/format.h"
#include "reckv/stats.h"

namespace reckv {

inline std::string Label(const char* name, const std::string& value) {
  const std::string escaped =
      absl::StrReplaceAll(value, {{"\\", "\\\\"}, {"\"", "\\\""}, {"\n", "\\n"}});
  return absl::StrCat(name, "=\"", escaped, "\"");
}

// Unlike a double in absl::StrCat, it keeps every digit of a large sum.
inline std::string MicrosecondsAsSeconds(uint64_t us) {
  return Formatted("%d.%06d", us / 1'000'000, us % 1'000'000);
}

class Exposition {
 public:
  // Starts the family that the next samples belong to.
  void Family(const std::string& name, const char* type, const std::string& help) {
    name_ = "reckv_" + name;
    absl::StrAppend(&text_, "# HELP ", name_, " ", help, "\n# TYPE ", name_, " ", type, "\n");
  }

  void Sample(const absl::AlphaNum& value, const std::string& labels = "",
              const char* suffix = "") {
    absl::StrAppend(&text_, name_, suffix, labels.empty() ? "" : "{" + labels + "}", " ", value,
                    "\n");
  }

  // counts[i] are the samples above bound(i - 1), up to bound(i). The last has no bound.
  template <typename Bound>
  void Histogram(std::span<const uint64_t> counts, const Bound& bound, const absl::AlphaNum& sum,
                 const std::string& labels) {
    uint64_t total = 0;
    for (size_t i = 0; i < counts.size(); ++i) {
      total += counts[i];
      const std::string most = i + 1 < counts.size() ? absl::StrCat(bound(i)) : "+Inf";
      Sample(total, labels + (labels.empty() ? "" : ",") + Label("le", most), "_bucket");
    }
    Sample(sum, labels, "_sum");
    Sample(total, labels, "_count");
  }

  void Histogram(const LatencyHistogram& latency, const std::string& labels = "") {
    const auto seconds = [](size_t i) {
      return static_cast<double>(LatencyHistogram::kBoundsUs[i]) / 1e6;
    };
    Histogram(latency.counts, seconds, MicrosecondsAsSeconds(latency.sum_us), labels);
  }

  std::string Take() { return std::move(text_); }

 private:
  std::string name_;
  std::string text_;
};

}  // namespace reckv
