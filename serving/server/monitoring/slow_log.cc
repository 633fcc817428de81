#include "serving/server/monitoring/slow_log.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/bad_alloc.h"
#include "base/log.h"
#include "base/quote.h"

namespace reckv::serving {
namespace {

constexpr int kBurstLines = 1000;
constexpr int kLinesPerSecond = 100;
constexpr Duration kBetweenCounts = std::chrono::seconds(1);

// Quote shows only the start of a text, but reads all of it, and a client's may have megabytes.
std::string QuoteStart(std::string_view text) { return Quote(text.substr(0, 1024)); }

std::string SlowCallLine(const InferRequest& request, const CallRecord& call,
                         const std::optional<Error>& error) {
  std::string models;
  std::string versions;
  for (const auto& [model, version] : call.models) {
    const char* const comma = models.empty() ? "" : ",";
    absl::StrAppend(&models, comma, model);
    absl::StrAppend(&versions, comma, version);
  }
  const auto ms = [](Duration time) { return 1000 * ToSeconds(time); };
  const auto [users, slowest, tokens] = call.Summarize(std::nullopt);
  return Formatted(
      "slow call: id=%s called=%s model=%s version=%s outcome=%s status=%d users=%d total_ms=%.3f "
      "queue_ms=%.3f loads_ms=%.3f compute_ms=%.3f other_ms=%.3f batch_size=%d tokens_gpu=%d "
      "tokens_cpu=%d tokens_ssd=%d tokens_remote=%d tokens_computed=%d",
      QuoteStart(request.id), QuoteStart(request.model), Quote(models), Quote(versions),
      kOutcomeNames[static_cast<size_t>(call.outcome)],
      error ? static_cast<int>(error->fault) : 200, users, ms(call.total), ms(slowest.queue),
      ms(slowest.loads), ms(slowest.compute), ms(call.total - slowest.total()), slowest.batch_size,
      tokens.gpu, tokens.cpu, tokens.ssd, tokens.remote, tokens.computed);
}

}  // namespace

SlowLog::SlowLog(std::optional<double> slow_ms)
    : limit_(slow_ms ? FromSeconds(*slow_ms / 1000) : Duration::max()) {
  if (slow_ms) writer_ = std::thread(&SlowLog::Write, this);
}

SlowLog::~SlowLog() {
  {
    const MutexLock lock(mutex_);
    stopping_ = true;
  }
  changed_.NotifyOne();
  if (writer_.joinable()) writer_.join();
}

bool SlowLog::Admit(Time now) {
  constexpr Duration kPerLine = FromSeconds(1.0 / kLinesPerSecond);
  const Time paid_until = std::max(paid_until_, now) + kPerLine;
  if (paid_until > now + kBurstLines * kPerLine || lines_.size() >= kBurstLines) return false;
  paid_until_ = paid_until;
  return true;
}

void SlowLog::Add(const InferRequest& request, const CallRecord& call,
                  const std::optional<Error>& error) noexcept {
  if (call.total < limit_) return;
  const MutexLock lock(mutex_);
  try {
    if (Admit(std::chrono::steady_clock::now())) {
      lines_.push_back(SlowCallLine(request, call, error));
      return changed_.NotifyOne();
    }
  } catch (const std::bad_alloc&) {  // The line is then left out too.
  }
  if (++left_out_ == 1) changed_.NotifyOne();
}

void SlowLog::Write() {
  PrepareThreadForBadAlloc();
  const MutexLock lock(mutex_);
  for (Time next_count = {}; !stopping_ || !lines_.empty() || left_out_ > 0;) {
    const Time now = std::chrono::steady_clock::now();
    const bool counts = left_out_ > 0 && (stopping_ || now >= next_count);
    if (lines_.empty() && !counts) {
      left_out_ > 0 ? changed_.WaitUntil(mutex_, next_count) : changed_.Wait(mutex_);
      continue;
    }
    if (counts) next_count = now + kBetweenCounts;
    const uint64_t left_out = counts ? std::exchange(left_out_, 0) : 0;
    const std::vector<std::string> lines = std::exchange(lines_, {});
    const MutexUnlock unlock(mutex_);
    try {
      for (const std::string& line : lines) Log(LogLevel::kWarning, line);
      if (counts) {
        LogWarning("left out the lines of %d slow calls, beyond %d a second; raise --slow-ms",
                   left_out, kLinesPerSecond);
      }
    } catch (const std::bad_alloc&) {  // Without memory, nothing can be logged.
    }
  }
}

}  // namespace reckv::serving
