#include "benchmarks/replay/send_load.h"

#include <sys/prctl.h>

#include <random>
#include <thread>

#include "base/mutex.h"
#include "base/status.h"
#include "base/time.h"

namespace reckv::bench {
namespace {

// When each request arrives, from the start. Empty in a closed loop.
std::vector<Duration> DrawArrivals(const OfferedLoad& load) {
  std::vector<Duration> arrivals(load.rate > 0 ? load.requests : 0);
  std::mt19937_64 random(load.seed);
  Duration since = {};
  for (size_t index = 0; index < arrivals.size(); ++index) {
    if (index % load.burst == 0)
      since += FromSeconds(std::exponential_distribution(load.rate / load.burst)(random));
    arrivals[index] = since;
  }
  return arrivals;
}

}  // namespace

std::vector<double> LoadResult::Answered() const {
  std::vector<double> answered;
  for (const std::optional<double>& ms : latencies_ms) {
    if (ms) answered.push_back(*ms);
  }
  return answered;
}

Result<LoadResult> SendLoad(Engine& engine, const OfferedLoad& load) {
  return SendLoad(
      [&](size_t) -> Result<EngineTerm> {
        return EngineTerm{&engine, load.requests};
      },
      load);
}

Result<LoadResult> SendLoad(absl::FunctionRef<Result<EngineTerm>(size_t index)> term_from,
                            const OfferedLoad& load) {
  using Clock = std::chrono::steady_clock;
  prctl(PR_SET_TIMERSLACK, 1);  // The usual 50 µs of oversleeping would count as latency.
  Mutex mutex;
  CondVar ended;
  size_t open = 0;
  size_t slow = 0;
  Status failure;
  LoadResult result = {.latencies_ms = std::vector<std::optional<double>>(load.requests)};
  const auto end = [&](size_t index, Time due, Result<Answer> answer) {
    const double ms = 1000 * ToSeconds(Clock::now() - due);
    const MutexLock lock(mutex);
    if (answer.ok()) {
      result.latencies_ms[index] = ms;
      if (load.inspect) load.inspect(index, *answer);
    } else if (answer.status().code() != StatusCode::kResourceExhausted && !result.stopped) {
      failure = answer.status().At("request " + std::to_string(index + 1));
    }
    slow += !answer.ok() || ms > load.slow_ms ? 1 : 0;
    result.stopped |= slow > load.most_slow || !failure.ok();
    --open;
    ended.NotifyOne();
  };

  const std::vector<Duration> arrivals = DrawArrivals(load);
  const Duration lead = FromSeconds(load.prefetch_lead_ms / 1000);
  std::vector<Ticket> tickets;
  RECKV_ASSIGN_OR_RETURN(EngineTerm term, term_from(0));
  const Time start = Clock::now();
  size_t announced = load.rate > 0 && load.prefetch_lead_ms > 0 ? 0 : load.requests;
  const auto announce_until = [&](Time due) -> Status {
    for (; announced < term.end && start + arrivals[announced] <= due; ++announced) {
      Request request = load.make(announced);
      std::this_thread::sleep_until(start + arrivals[announced]);
      RECKV_RETURN_IF_ERROR(term.engine->Prefetch(std::move(request)));
    }
    return {};
  };
  const auto send_all = [&]() -> Status {
    for (size_t index = 0; index < load.requests; ++index) {
      if (index == term.end) {
        RECKV_ASSIGN_OR_RETURN(term, term_from(index));
      }
      Request request = load.make(index);
      Time due = load.rate > 0 ? start + arrivals[index] + lead : start;
      RECKV_RETURN_IF_ERROR(announce_until(due));
      std::this_thread::sleep_until(due);
      {
        const MutexLock lock(mutex);
        while (load.rate == 0 && open >= load.clients) ended.Wait(mutex);
        if (result.stopped) break;
        ++open;
      }
      if (load.rate == 0) due = Clock::now();
      const Deadline deadline =
          load.deadline_ms ? due + FromSeconds(*load.deadline_ms / 1000) : kNoDeadline;
      Engine& engine = load.route ? load.route(request) : *term.engine;
      tickets.push_back(
          engine.Submit(std::move(request), deadline, std::bind_front(end, index, due)));
    }
    return {};
  };
  const Status sent = send_all();

  const MutexLock lock(mutex);
  result.stopped |= !sent.ok();
  while (open > 0 && !result.stopped) ended.Wait(mutex);
  for (size_t i = 0; open > 0 && i < tickets.size(); ++i) tickets[i].Cancel();
  while (open > 0) ended.Wait(mutex);
  RECKV_RETURN_IF_ERROR(sent);
  RECKV_RETURN_IF_ERROR(failure);
  result.latencies_ms.resize(tickets.size());
  result.seconds = ToSeconds(Clock::now() - start);
  return result;
}

}  // namespace reckv::bench
