#include "serving/spare/spare_queue.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace reckv::serving {

void SpareQueue::Add(const Task& task, bool announced, Time now) {
  Entries added;
  added.push_back({task->key, &added});
  const auto entry = entries_.try_emplace(task->key, added.begin()).first->second;
  size_ = entries_.size();
  const bool keeps_place = entry->task && entry->task->device == task->device;
  SetTask(*entry, task);
  entry->announcements += announced ? 1 : 0;
  stats_.pending += announced ? 1 : 0;
  Lane& lane = lanes_[task->device];
  if (!keeps_place || (announced && entry->list == &lane.backlog))
    Move(entry, announced ? lane.urgent : lane.backlog, now);

  while (entries_.size() - ready_.size() > max_tasks_ || bytes_ > kMaxBytes) {
    Lane& longest = *std::ranges::max_element(lanes_, {}, &Lane::size);
    // The front of the backlog may be under way.
    if (!longest.backlog.empty()) {
      End(std::prev(longest.backlog.end()), &PrefetchStats::dropped);
      continue;
    }
    longest.flooded_until = now + kUrgentFor;
    End((longest.urgent.empty() ? longest.started : longest.urgent).begin(),
        &PrefetchStats::dropped);
  }
}

SpareQueue::Task SpareQueue::Next(size_t device, absl::FunctionRef<bool(uint64_t)> under_way,
                                  Time now) {
  Lane& lane = lanes_[device];
  const auto first_of = [&](const Entries& list) {
    const auto found = std::ranges::find_if_not(list, under_way, &Entry::key);
    return found == list.end() ? nullptr : found->task;
  };
  while (!first_of(lane.started) && !lane.urgent.empty()) {
    Move(now < lane.flooded_until ? std::prev(lane.urgent.end()) : lane.urgent.begin(),
         lane.started, now);
  }
  const Task started = first_of(lane.started);
  return started ? started : first_of(lane.backlog);
}

void SpareQueue::Finish(const SpareTask& task, Time now) {
  const auto entry = Holding(task);
  if (!entry) return;
  if ((*entry)->announcements == 0) return End(*entry, &PrefetchStats::used);
  (*entry)->tokens = task.tokens;
  SetTask(**entry, nullptr);
  Move(*entry, ready_, now);
  if (ready_.size() > kMaxReady) End(ready_.begin(), &PrefetchStats::wasted);
}

void SpareQueue::Drop(const SpareTask& task) {
  if (const auto entry = Holding(task)) End(*entry, &PrefetchStats::dropped);
}

void SpareQueue::DropAll() {
  while (!entries_.empty()) {
    const auto entry = entries_.begin()->second;
    End(entry, entry->task ? &PrefetchStats::dropped : &PrefetchStats::wasted);
  }
}

void SpareQueue::Claim(uint64_t key, int32_t tokens, int32_t cached_tokens) {
  const auto found = entries_.find(key);
  if (found == entries_.end()) return;
  const Entry& entry = *found->second;
  const bool helped = cached_tokens >= std::min(entry.tokens, tokens) / 2;
  End(found->second, entry.task ? &PrefetchStats::late
                     : helped   ? &PrefetchStats::used
                                : &PrefetchStats::wasted);
}

Time SpareQueue::Expire(Time now) {
  Time next = Time::max();
  const auto is_over = [&](const Entries& list, Duration time) {
    if (list.empty()) return false;
    const Time end = list.front().since + time;
    if (end > now) next = std::min(next, end);
    return end <= now;
  };
  for (Lane& lane : lanes_) {
    while (is_over(lane.started, kUrgentFor)) Move(lane.started.begin(), lane.backlog, now);
    while (is_over(lane.urgent, kUrgentFor)) {
      Move(lane.urgent.begin(), lane.backlog, now);
      lane.flooded_until = now + kUrgentFor;
    }
    while (is_over(lane.backlog, kKeptFor)) End(lane.backlog.begin(), &PrefetchStats::dropped);
  }
  while (is_over(ready_, kKeptFor)) End(ready_.begin(), &PrefetchStats::wasted);
  return next;
}

bool SpareQueue::IsPending(uint64_t key) const {
  const auto found = entries_.find(key);
  return found != entries_.end() && found->second->task;
}

std::optional<SpareQueue::Entries::iterator> SpareQueue::Holding(const SpareTask& task) const {
  const auto found = entries_.find(task.key);
  if (found == entries_.end() || found->second->task.get() != &task) return std::nullopt;
  return found->second;
}

void SpareQueue::Move(Entries::iterator entry, Entries& list, Time now) {
  list.splice(list.end(), *std::exchange(entry->list, &list), entry);
  entry->since = now;
}

void SpareQueue::SetTask(Entry& entry, Task task) {
  (entry.task ? stats_.pending : stats_.ready) -= entry.announcements;
  bytes_ -= entry.task ? entry.task->bytes : 0;
  entry.task = std::move(task);
  (entry.task ? stats_.pending : stats_.ready) += entry.announcements;
  bytes_ += entry.task ? entry.task->bytes : 0;
}

void SpareQueue::End(Entries::iterator entry, uint64_t PrefetchStats::*outcome) {
  SetTask(*entry, nullptr);
  stats_.ready -= entry->announcements;
  stats_.*outcome += entry->announcements;
  entries_.erase(entry->key);
  size_ = entries_.size();
  entry->list->erase(entry);
}

}  // namespace reckv::serving
