#include "serving/server/submission.h"

#include <algorithm>
#include <utility>

#include "hstu/model.h"

namespace reckv::serving {
namespace {

// Enough for full batches on several devices. The queue must have room for four windows.
constexpr size_t kMaxWindow = 64;

uint64_t WorkBytes(const Request& request) {
  return kWorkBytesPerRequest +
         sizeof(int64_t) * (request.items.size() + request.candidates.size());
}

uint64_t WorkBytes(const Result<Answer>& answer) {
  if (!answer.ok()) return kWorkBytesPerRequest;
  return kWorkBytesPerRequest + sizeof(RankedItem) * answer->ranked.size() +
         sizeof(float) * (answer->logits.size() + answer->user_vector.size());
}

size_t WindowOf(std::span<const ModelLease> models) {
  if (models.empty()) return 1;
  return std::clamp<size_t>(models.front()->options.max_queued_requests / 4, 1, kMaxWindow);
}

// The most that a request and its answer hold outside the engine.
uint64_t BytesAtRest(const Request& request, const ModelDescription& model) {
  const uint64_t ids = request.context.capacity() + request.items.capacity() +
                       request.actions.capacity() + request.candidates.capacity() +
                       request.timestamps.capacity();
  const uint64_t floats =
      request.candidates.size() * model.num_outputs + (request.user_vector ? model.hidden_size : 0);
  const uint64_t ranked =
      request.candidates.size() + std::clamp<int64_t>(request.retrieve, 0, int64_t{1} << 48);
  return kKiB + ids * sizeof(int64_t) + floats * sizeof(float) + ranked * sizeof(RankedItem);
}

// The K and V that the CPU keeps for a history which runs uncached, if they are more than the
// workspace that any pass may have.
uint64_t UncachedBytes(const ServedModel& served, const Request& request) {
  const ModelConfig& config = ModelCore::Of(*served.model)->loaded().config();
  const Options& options = served.options;
  int64_t events = std::ssize(request.items);
  if (options.max_history_len > 0) events = std::min<int64_t>(events, options.max_history_len);
  if (config.truncate_history) events = std::min(events, config.max_events());
  const uint64_t tokens = config.Tokens(events);
  const uint64_t bytes =
      tokens * config.num_layers * 2 * config.attention_width() * ElementBytes(config.dtype);
  if (bytes <= kMaxPassBytes || served.model->device() != "cpu") return 0;
  const bool is_run = events <= config.max_events() &&
                      (served.model->description().retrieves || !request.candidates.empty());
  const bool fits =
      served.cache && tokens <= served.cache->Stats().capacity_blocks.gpu * options.page_size;
  return is_run && !fits ? bytes : 0;
}

// What a request needs only in the engine, such as the rows of large tables, counts for one window.
uint64_t PeakBytes(std::span<const ModelLease> models, std::span<const Request> requests) {
  uint64_t all_bytes = 0;
  uint64_t resting_bytes = 0;
  uint64_t most_working_bytes = 0;
  uint64_t uncached_bytes = 0;  // Such long histories run one after another.
  for (size_t i = 0; i < requests.size(); ++i) {
    const ServedModel& served = *models[i];
    const Request& request = requests[i];
    const uint64_t peak = served.model->PeakBytes(request);
    const uint64_t resting = std::min(peak, BytesAtRest(request, served.model->description()));
    all_bytes += peak;
    resting_bytes += resting;
    most_working_bytes = std::max(most_working_bytes, peak - resting);
    uncached_bytes = std::max(uncached_bytes, UncachedBytes(served, request));
  }
  return uncached_bytes +
         std::min(all_bytes, resting_bytes + WindowOf(models) * most_working_bytes);
}

}  // namespace

Status Submission::Start(Call& call, std::vector<ModelLease> models, std::vector<Request> requests,
                         Encoder encoder) {
  const std::span<CallRecord::User> records = call.BeginUsers(models);
  RECKV_RETURN_IF_ERROR(call.DropInputs(encoder.held_bytes + PeakBytes(models, requests)));
  const std::shared_ptr<Submission> self(
      new Submission(call, std::move(models), std::move(requests), records, std::move(encoder)));
  const bool wanted = call.OnCancel([weak = std::weak_ptr(self)] {
    if (const std::shared_ptr<Submission> open = weak.lock()) open->Stop(Call::Cancelled());
  });
  if (!wanted) return Call::Cancelled();
  self->mutex_.Lock();
  self->Advance();
  return {};
}

Submission::Submission(Call& call, std::vector<ModelLease> models, std::vector<Request> requests,
                       std::span<CallRecord::User> records, Encoder encoder)
    : call_(call.shared_from_this()),
      deadline_(call.request().deadline),
      decoding_(call.WorkedTime()),
      window_(WindowOf(models)),
      encoder_(std::move(encoder)),
      models_(std::move(models)),
      requests_(std::move(requests)),
      answers_(requests_.size(), Answer()),
      records_(records) {
  tickets_.reserve(requests_.size());
}

void Submission::Advance() noexcept {
  const bool more = failure_.ok() && submitted_ < requests_.size();
  if (submitting_ || unanswered_ > (more ? window_ / 2 : 0)) return mutex_.Unlock();
  submitting_ = true;
  const size_t first = submitted_;
  const size_t end = std::min(requests_.size(), first + window_ - unanswered_);
  mutex_.Unlock();
  if (!more) return Conclude();
  // Only the first window may be submitted from here. This thread may be the engine's after that.
  uint64_t work_bytes = first == 0 ? 0 : Workers::kLimits.front();
  for (size_t i = first; i < end; ++i) work_bytes += WorkBytes(requests_[i]);
  call_->Run(work_bytes, [self = shared_from_this(), end] { self->Submit(end); });
}

void Submission::Submit(size_t end) noexcept {
  mutex_.Lock();
  while (failure_.ok() && submitted_ < end) {
    const size_t index = submitted_++;
    ++unanswered_;
    const Duration window_loads = latest_loads_;
    Ticket ticket;
    try {
      const MutexUnlock unlock(mutex_);
      ticket = models_[index]->engine.Submit(
          std::move(requests_[index]), deadline_,
          [self = shared_from_this(), index, window_loads](Result<Answer> answer) {
            self->Deliver(index, window_loads, std::move(answer));
          },
          call_->arrived(), &records_[index].timings);
    } catch (const std::bad_alloc&) {
      const MutexUnlock unlock(mutex_);
      Deliver(index, window_loads, OutOfMemory());
    }
    if (failure_.ok()) {
      tickets_.push_back(std::move(ticket));
    } else {
      const MutexUnlock unlock(mutex_);
      ticket.Cancel();
    }
  }
  if (submitted_ == requests_.size()) models_.clear();
  submitting_ = false;
  Advance();
}

void Submission::Deliver(size_t index, Duration window_loads, Result<Answer> answer) noexcept {
  CallRecord::User& record = records_[index];
  Timings& timings = record.timings;
  timings.queue -= std::min(timings.queue, decoding_);
  // As in the engine, a load that waits for earlier loads is waiting for the disk.
  if (timings.loads > Duration::zero()) {
    const Duration behind_loads = std::min(timings.queue, window_loads);
    timings.queue -= behind_loads;
    timings.loads += behind_loads;
  }
  if (answer.ok()) {
    record.tokens = answer->tokens;
    answer->timings = timings;
  }
  if (answer.ok() || (answer.status().code() == StatusCode::kInvalidArgument &&
                      encoder_.bad_requests == BadRequests::kFailAlone)) {
    answers_[index] = std::move(answer);
  } else {
    Stop(CatchingBadAlloc([&] { return AtRequest(answer.status(), index, answers_.size()); }));
  }
  mutex_.Lock();
  latest_loads_ = timings.loads;
  --unanswered_;
  Advance();
}

void Submission::Stop(Status reason) noexcept {
  std::vector<Ticket> tickets;
  {
    const MutexLock lock(mutex_);
    if (failure_.ok()) failure_ = std::move(reason);
    tickets.swap(tickets_);
  }
  for (const Ticket& ticket : tickets) ticket.Cancel();
}

void Submission::Conclude() noexcept {
  call_->EndUsers();
  models_.clear();
  uint64_t work_bytes = 0;
  for (const Result<Answer>& answer : answers_) work_bytes += WorkBytes(answer);
  call_->Then(work_bytes, [self = shared_from_this()] { return self->Encode(); });
}

Status Submission::Encode() {
  Result<std::vector<Tensor>> outputs = std::vector<Tensor>();
  {
    // These are freed before the call gives up their memory.
    const std::vector<Result<Answer>> answers = std::move(answers_);
    const Encoder encoder = std::move(encoder_);
    {
      const MutexLock lock(mutex_);
      requests_ = std::vector<Request>();
      tickets_ = std::vector<Ticket>();
      RECKV_RETURN_IF_ERROR(failure_);
    }
    outputs = encoder.encode(answers);
  }
  return outputs.ok() ? call_->Finish(*std::move(outputs)) : outputs.status();
}

}  // namespace reckv::serving
