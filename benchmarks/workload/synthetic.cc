// A history is a stream of tokens, first a prefix's and then the user's own, laid over the model's
// positions. A token is a function of its stream and position, so no history is stored.
#include "benchmarks/workload/synthetic.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <memory>
#include <numeric>
#include <random>

#include "base/units.h"
#include "benchmarks/common/model_folder.h"

namespace reckv::bench {
namespace {

using Random = std::mt19937_64;

// So that a history's positions stay within 32 bits however often its user returns.
constexpr uint32_t kMaxHistoryEvents = 1 << 30;

struct Prefix {
  uint32_t number = 0;  // Among the prefixes in use.
  uint32_t tokens = 0;
};

uint32_t DrawLength(const Spread& spread, double otherwise, Random& random) {
  const double mean = spread.mean.value_or(otherwise);
  if (spread.stdev > 0) {
    const double drawn = std::normal_distribution(mean, *spread.stdev)(random);
    return std::lround(std::clamp(drawn, spread.min.value_or(std::min(mean, 1.0)),
                                  spread.max.value_or(mean + 5 * *spread.stdev)));
  }
  if (spread.stdev) return std::lround(mean);
  return std::uniform_int_distribution<uint32_t>(spread.min.value_or(mean),
                                                 spread.max.value_or(mean))(random);
}

// By largest remainder, so each share is within one of its exact value and they sum to `total`.
std::vector<uint32_t> Apportion(uint32_t total, const std::vector<PrefixBucket>& buckets) {
  double weights = 0;
  for (const PrefixBucket& bucket : buckets) weights += bucket.weight;
  std::vector<uint32_t> shares;
  std::vector<double> remainders;
  for (const PrefixBucket& bucket : buckets) {
    const double exact = total * (bucket.weight / weights);
    remainders.push_back(exact - shares.emplace_back(static_cast<uint32_t>(exact)));
  }
  for (uint32_t given = std::accumulate(shares.begin(), shares.end(), 0U); given < total; ++given) {
    const auto largest = std::ranges::max_element(remainders);
    ++shares[largest - remainders.begin()];
    *largest = -1;
  }
  return shares;
}

// One for each user.
std::vector<Prefix> DealPrefixes(const DataSpec& spec, uint32_t users, Random& random) {
  const std::vector<uint32_t> shares = Apportion(users, spec.buckets);
  std::vector<Prefix> prefixes;
  prefixes.reserve(users);
  uint32_t first = 0;
  for (size_t i = 0; i < shares.size(); ++i) {
    const auto count = static_cast<uint32_t>(spec.buckets[i].count);
    for (uint32_t user = 0; user < shares[i]; ++user) {
      prefixes.push_back({first + user % count, static_cast<uint32_t>(spec.buckets[i].tokens)});
    }
    first += std::min(count, shares[i]);
  }
  std::shuffle(prefixes.begin(), prefixes.end(), random);
  return prefixes;
}

// The user of each sample. Users are numbered in the order of their first visits.
std::vector<uint32_t> DrawUsers(const DataSpec& spec, Random& random) {
  std::vector<uint32_t> users(static_cast<size_t>(spec.samples * spec.turns));
  if (spec.population == 0) {
    // Everyone takes a turn before anyone takes the next.
    for (size_t i = 0; i < users.size(); ++i) users[i] = i % static_cast<size_t>(spec.samples);
    return users;
  }
  std::vector<double> cumulative(static_cast<size_t>(spec.population));
  double sum = 0;
  for (size_t rank = 0; rank < cumulative.size(); ++rank) {
    cumulative[rank] = sum += std::pow(rank + 1.0, -spec.zipf);
  }
  constexpr uint32_t kUnseen = UINT32_MAX;
  std::vector<uint32_t> by_rank(cumulative.size(), kUnseen);
  uint32_t next = 0;
  std::uniform_real_distribution<double> unit;
  for (uint32_t& user : users) {
    if (unit(random) < spec.one_time_share) {
      user = next++;
      continue;
    }
    const auto rank =
        std::lower_bound(cumulative.begin(), cumulative.end() - 1, unit(random) * sum);
    uint32_t& member = by_rank[rank - cumulative.begin()];
    if (member == kUnseen) member = next++;
    user = member;
  }
  return users;
}

class Streams {
 public:
  Streams(const Vocabulary& vocabulary, uint64_t seed, std::vector<Prefix> prefixes)
      : vocabulary_(vocabulary), seed_(seed), prefixes_(std::move(prefixes)) {}

  void Append(const Visit& visit, uint32_t first_event, Request& request) const {
    const Prefix prefix = prefixes_[visit.user];
    const Stream shared = Open(prefixes_.size() + prefix.number, 0);
    const Stream own = Open(visit.user, prefix.tokens);
    const auto id_at = [&](const IdTable& table, uint32_t position) {
      return table.IdOfRow((position < prefix.tokens ? shared : own).Row(table, position));
    };
    request.user = visit.user;
    for (uint32_t position = 0; position < vocabulary_.context_tables(); ++position) {
      request.context.push_back(id_at(vocabulary_.context(position), position));
    }
    const IdTable& items = vocabulary_.items();
    const IdTable* const actions = vocabulary_.actions();
    auto position = static_cast<uint32_t>(vocabulary_.config().Tokens(first_event));
    for (uint32_t event = first_event; event < visit.events; ++event) {
      request.items.push_back(id_at(items, position++));
      if (actions != nullptr) request.actions.push_back(id_at(*actions, position++));
    }
    InventTimes(vocabulary_.config(), first_event, request);
    const Stream slate = {.key = Mix(own.key, visit.events)};
    for (uint32_t i = 0; i < vocabulary_.CandidatesOf(visit); ++i) {
      request.candidates.push_back(items.IdOfRow(slate.Row(items, i)));
    }
  }

 private:
  struct Stream {
    int64_t Row(const IdTable& table, uint32_t position) const {
      if (position - start < digits) return counter[position - start];
      return static_cast<int64_t>((Mix(key + position) >> 32) * table.rows() >> 32);
    }

    uint64_t key = 0;
    uint32_t start = 0;
    uint32_t digits = 0;
    std::array<uint32_t, 64> counter{};
  };

  const IdTable& TableAt(uint32_t position) const {
    if (position < vocabulary_.context_tables()) return vocabulary_.context(position);
    const bool item =
        (position - vocabulary_.context_tables()) % vocabulary_.config().tokens_per_event() == 0;
    return item ? vocabulary_.items() : *vocabulary_.actions();
  }

  // A stream begins with its number, lowest digit first, each digit in the base of its table.
  Stream Open(uint64_t number, uint32_t start) const {
    Stream stream = {.key = Mix(seed_, number), .start = start};
    for (uint64_t largest = 2 * prefixes_.size();
         largest > 0 && stream.digits < stream.counter.size(); ++stream.digits) {
      const uint64_t base = TableAt(start + stream.digits).rows();
      stream.counter[stream.digits] = static_cast<uint32_t>(number % base);
      number /= base;
      largest /= base;
    }
    return stream;
  }

  Vocabulary vocabulary_;
  uint64_t seed_;
  std::vector<Prefix> prefixes_;  // By user.
};

}  // namespace

Workload MakeSynthetic(const DataSpec& spec, const Vocabulary& vocabulary,
                       const SyntheticOptions& options) {
  Random random(options.seed);
  std::vector<uint32_t> users = DrawUsers(spec, random);
  std::vector<Prefix> prefixes = DealPrefixes(spec, std::ranges::max(users) + 1, random);
  users.resize(std::min<uint64_t>(users.size(), options.max_requests));

  Workload workload;
  workload.has_prefixes = std::ranges::any_of(prefixes, &Prefix::tokens);
  workload.visits.reserve(users.size());
  std::vector<uint32_t> events;  // By user, for those seen so far.
  uint64_t digest = options.seed;
  for (const uint32_t user : users) {
    const bool first = user == events.size();
    const auto draw = [&](const Spread& usual, const Spread& at_first, double otherwise) {
      return DrawLength(first && at_first.mean ? at_first : usual, otherwise, random);
    };
    const auto events_in = [&](int64_t tokens) {
      return DivCeil<int64_t>(std::max<int64_t>(tokens, 0), vocabulary.config().tokens_per_event());
    };
    if (first) {
      events.push_back(events_in(prefixes[user].tokens +
                                 int64_t{draw(spec.prompt_tokens, spec.first_prompt_tokens, 0)} -
                                 vocabulary.config().Tokens(0)));
    } else {
      const int64_t more = spec.turns > 1 ? events_in(DrawLength(spec.prompt_tokens, 0, random))
                                          : DrawLength(spec.new_events, 1, random);
      events[user] = std::min<int64_t>(events[user] + more, kMaxHistoryEvents);
    }
    const Visit& visit = workload.visits.emplace_back(
        Visit{user, events[user],
              draw(spec.output_tokens, spec.first_output_tokens, options.candidates)});
    for (const uint32_t part :
         {user, visit.events, visit.candidates, prefixes[user].number, prefixes[user].tokens}) {
      digest = Mix(digest, part);
    }
  }
  workload.facts = {.events = std::accumulate(events.begin(), events.end(), uint64_t{0}),
                    .users = events.size(),
                    .requests = users.size(),
                    .digest = digest};
  const auto streams =
      std::make_shared<Streams>(vocabulary, options.seed ^ options.salt, std::move(prefixes));
  workload.append = std::bind_front(&Streams::Append, streams);
  return workload;
}

}  // namespace reckv::bench
