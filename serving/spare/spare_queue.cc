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
  Entries& list = announced ? lane.urgent : lane.warming;
  if (!keeps_place || entry->list == &lane.stale || (announced && entry->list == &lane.warming))
    Move(entry, list, now);
  while (entries_.size() - ready_.size() > max_tasks_ || bytes_ > kMaxBytes) DropLeastUrgent(now);
}

// The fronts of `warming` and `stale` may be under way.
void SpareQueue::DropLeastUrgent(Time now) {
  Lane& lane = *std::ranges::max_element(lanes_, {}, &Lane::size);
  if (!lane.stale.empty() || lane.warming.size() > lane.urgent.size()) {
    return End(std::prev((lane.stale.empty() ? lane.warming : lane.stale).end()),
               &PrefetchStats::dropped);
  }
  lane.flooded_until = now + kUrgentFor;
  End((lane.urgent.empty() ? lane.started : lane.urgent).begin(), &PrefetchStats::dropped);
}

SpareQueue::Task SpareQueue::Next(size_t device, absl::FunctionRef<bool(uint64_t)> under_way,
                                  Time now) {
  Lane& lane = lanes_[device];
  const auto first_of = [&](const Entries& list) {
    const auto found = std::ranges::find_if_not(list, under_way, &Entry::key);
    return found == list.end() ? nullptr : found->task;
  };
  while (!first_of(lane.started) && !lane.urgent.empty()) {
    const bool flooded = now < lane.flooded_until;
    const bool warms = flooded && !lane.warming.empty() && lane.warms_next;
    lane.warms_next = !warms;
    Move(warms     ? lane.warming.begin()
         : flooded ? std::prev(lane.urgent.end())
                   : lane.urgent.begin(),
         lane.started, now);
  }
  for (const Entries* list : {&lane.started, &lane.warming, &lane.stale}) {
    if (Task task = first_of(*list)) return task;
  }
  return nullptr;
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
    while (is_over(lane.started, kUrgentFor)) Move(lane.started.begin(), lane.stale, now);
    while (is_over(lane.urgent, kUrgentFor)) {
      Move(lane.urgent.begin(), lane.stale, now);
      lane.flooded_until = now + kUrgentFor;
    }
    for (Entries* list : {&lane.warming, &lane.stale}) {
      while (is_over(*list, kKeptFor)) End(list->begin(), &PrefetchStats::dropped);
    }
  }
  while (is_over(ready_, kKeptFor)) End(ready_.begin(), &PrefetchStats::wasted);
  return next;
}

std::vector<SpareQueue::Task> SpareQueue::PendingTasks() const {
  std::vector<Task> tasks;
  for (const Lane& lane : lanes_) {
    for (const Entries* list : {&lane.started, &lane.urgent, &lane.warming, &lane.stale}) {
      for (const Entry& entry : *list) tasks.push_back(entry.task);
    }
  }
  return tasks;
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
