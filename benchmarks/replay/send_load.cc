#include "benchmarks/replay/send_load.h"

#include <sys/prctl.h>

#include <algorithm>
#include <deque>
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
    if (load.even) {
      since = FromSeconds(index / load.rate);
    } else if (index % load.burst == 0) {
      since += FromSeconds(std::exponential_distribution(load.rate / load.burst)(random));
    }
    arrivals[index] = since;
  }
  return arrivals;
}

class EngineTarget final : public Target {
 public:
  EngineTarget(absl::FunctionRef<Result<EngineTerm>(size_t)> term_from, const OfferedLoad& load)
      : term_from_(term_from), load_(load) {}

  Result<size_t> Enter(size_t index) override {
    RECKV_ASSIGN_OR_RETURN(term_, term_from_(index));
    return term_.end;
  }
  Status Prefetch(Request request) override { return term_.engine->Prefetch(std::move(request)); }
  void Submit(Request request, Deadline deadline, Engine::Done done) override {
    Engine& engine = load_.route ? load_.route(request) : *term_.engine;
    tickets_.push_back(engine.Submit(std::move(request), deadline, std::move(done)));
  }
  void CancelAll() override {
    for (const Ticket& ticket : tickets_) ticket.Cancel();
  }

 private:
  const absl::FunctionRef<Result<EngineTerm>(size_t)> term_from_;
  const OfferedLoad& load_;
  EngineTerm term_;
  std::vector<Ticket> tickets_;
};

class Sender {
 public:
  Sender(Target& target, const OfferedLoad& load)
      : target_(target),
        load_(load),
        arrivals_(DrawArrivals(load)),
        lead_(FromSeconds(load.prefetch_lead_ms / 1000)),
        result_{.latencies_ms = std::vector<std::optional<double>>(load.requests)} {}

  Result<LoadResult> Run() && {
    prctl(PR_SET_TIMERSLACK, 1);  // The usual 50 µs of oversleeping would count as latency.
    const Status sent = SendAll();
    const MutexLock lock(mutex_);
    result_.stopped |= !sent.ok();
    while (open_ > 0 && !result_.stopped) ended_.Wait(mutex_);
    if (open_ > 0) target_.CancelAll();
    while (open_ > 0) ended_.Wait(mutex_);
    RECKV_RETURN_IF_ERROR(sent);
    RECKV_RETURN_IF_ERROR(failure_);
    result_.latencies_ms.resize(sent_);
    result_.seconds = ToSeconds(Now() - start_);
    return std::move(result_);
  }

 private:
  static Time Now() { return std::chrono::steady_clock::now(); }

  Status SendAll() {
    RECKV_ASSIGN_OR_RETURN(term_end_, target_.Enter(0));
    start_ = Now();
    for (; sent_ < load_.requests; ++sent_) {
      if (sent_ == term_end_) {
        RECKV_ASSIGN_OR_RETURN(term_end_, target_.Enter(sent_));
      }
      Request request = load_.make(sent_);
      RECKV_ASSIGN_OR_RETURN(const Time due, load_.rate > 0 ? AwaitArrival() : AwaitClient());
      {
        const MutexLock lock(mutex_);
        if (result_.stopped) break;
        ++open_;
        result_.most_late_ms = std::max(result_.most_late_ms, 1000 * ToSeconds(Now() - due));
      }
      const Deadline deadline =
          load_.deadline_ms ? due + FromSeconds(*load_.deadline_ms / 1000) : kNoDeadline;
      target_.Submit(std::move(request), deadline, std::bind_front(&Sender::End, this, sent_, due));
    }
    return {};
  }

  bool MayAnnounce() const { return announced_ < std::min(term_end_, load_.requests); }

  // Waits until the next request of an open loop is due, and announces later ones meanwhile.
  Result<Time> AwaitArrival() {
    const Time due = start_ + arrivals_[sent_] + lead_;
    while (load_.prefetch_lead_ms > 0 && MayAnnounce() && start_ + arrivals_[announced_] <= due) {
      Request request = load_.make(announced_);
      std::this_thread::sleep_until(start_ + arrivals_[announced_++]);
      RECKV_RETURN_IF_ERROR(target_.Prefetch(std::move(request)));
    }
    std::this_thread::sleep_until(due);
    return due;
  }

  // The same for a closed loop, in which each free client takes a request and announces it.
  Result<Time> AwaitClient() {
    const MutexLock lock(mutex_);
    while (taken_.empty() || Now() < taken_.front()) {
      if (open_ + taken_.size() < load_.clients && MayAnnounce()) {
        if (load_.prefetch_lead_ms > 0) {
          const MutexUnlock unlock(mutex_);
          RECKV_RETURN_IF_ERROR(target_.Prefetch(load_.make(announced_)));
        }
        ++announced_;
        taken_.push_back(Now() + lead_);
      } else if (taken_.empty()) {
        ended_.Wait(mutex_);
      } else {
        ended_.WaitUntil(mutex_, taken_.front());
      }
    }
    taken_.pop_front();
    return Now();
  }

  void End(size_t index, Time due, Result<Answer> answer) {
    const Time now = Now();
    const double ms = 1000 * ToSeconds(now - due);
    const MutexLock lock(mutex_);
    if (answer.ok()) {
      result_.latencies_ms[index] = ms;
      if (load_.inspect) load_.inspect(index, *answer);
    }
    if (answer.ok() || answer.status().code() == StatusCode::kResourceExhausted) {
      last_response_ = now;
      failing_since_.reset();
    } else if (load_.patience_s) {
      if (!failing_since_) failing_since_ = std::max(due, last_response_);
      result_.gave_up |= ToSeconds(now - *failing_since_) >= *load_.patience_s;
    } else if (!result_.stopped) {
      failure_ = answer.status().At("request " + std::to_string(index + 1));
    }
    slow_ += !answer.ok() || ms > load_.slow_ms ? 1 : 0;
    result_.stopped |= slow_ > load_.most_slow || !failure_.ok() || result_.gave_up;
    --open_;
    ended_.NotifyOne();
  }

  Target& target_;
  const OfferedLoad& load_;
  const std::vector<Duration> arrivals_;
  const Duration lead_;
  Time start_;
  size_t term_end_ = 0;
  size_t sent_ = 0;
  size_t announced_ = 0;
  std::deque<Time> taken_;  // When each request is due that a client has taken and not yet sent.

  Mutex mutex_;
  CondVar ended_;
  size_t open_ ABSL_GUARDED_BY(mutex_) = 0;
  size_t slow_ ABSL_GUARDED_BY(mutex_) = 0;
  Time last_response_ ABSL_GUARDED_BY(mutex_);
  std::optional<Time> failing_since_ ABSL_GUARDED_BY(mutex_);
  Status failure_ ABSL_GUARDED_BY(mutex_);
  LoadResult result_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

std::vector<double> LoadResult::Answered() const {
  std::vector<double> answered;
  for (const std::optional<double>& ms : latencies_ms) {
    if (ms) answered.push_back(*ms);
  }
  return answered;
}

Result<LoadResult> SendLoad(Target& target, const OfferedLoad& load) {
  return Sender(target, load).Run();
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
  EngineTarget target(term_from, load);
  return SendLoad(target, load);
}

}  // namespace reckv::bench
