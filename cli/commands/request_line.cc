#include "request_line.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdint>
#include <iterator>
#include <nlohmann/json.hpp>

#include "cli/wording.h"
#include "ranking_keys.h"

namespace reckv::tools {
namespace {

using Json = nlohmann::json;

struct Key {
  enum class Kind : uint8_t {
    kUser,
    kIds,
    kOp,
    kTier,
    kUsers,
    kRanking,
    kTime,
    kRetrieve,
    kSwitch
  };

  std::string_view name;
  Kind kind;
  std::vector<int64_t> Request::*ids = nullptr;
  bool Request::*flag = nullptr;
};

constexpr std::array kOwnKeys = {
    Key{"user", Key::Kind::kUser},
    Key{"context", Key::Kind::kIds, &Request::context},
    Key{"items", Key::Kind::kIds, &Request::items},
    Key{"actions", Key::Kind::kIds, &Request::actions},
    Key{"candidates", Key::Kind::kIds, &Request::candidates},
    Key{"timestamps", Key::Kind::kIds, &Request::timestamps},
    Key{"time", Key::Kind::kTime},
    Key{"retrieve", Key::Kind::kRetrieve},
    Key{"exclude_seen", Key::Kind::kSwitch, nullptr, &Request::exclude_seen},
    Key{"user_vector", Key::Kind::kSwitch, nullptr, &Request::user_vector},
    Key{"op", Key::Kind::kOp},
    Key{"tier", Key::Kind::kTier},
    Key{"users", Key::Kind::kUsers},
};

constexpr auto kKeys = [] {
  std::array<Key, kOwnKeys.size() + kRankingKeys.size()> keys{};
  auto* next = std::copy(kOwnKeys.begin(), kOwnKeys.end(), keys.data());
  for (const RankingKey& key : kRankingKeys) *next++ = {key.name, Key::Kind::kRanking};
  return keys;
}();

// Takes "id, " off the front of `text` for as long as another number follows, and stops at anything
// unusual. What is left is valid JSON exactly if the whole was.
void TakePlainIds(std::string_view& text, std::vector<int64_t>& ids) {
  const char* const end = text.data() + text.size();
  while (!text.empty()) {
    const bool negative = text.front() == '-';
    const char* const digits = text.data() + (negative ? 1 : 0);
    uint64_t magnitude = 0;
    auto [next, error] = std::from_chars(digits, end, magnitude);
    if (error != std::errc() || end - next < 3 || *next != ',') return;
    if ((*digits == '0' && next - digits > 1) || (negative && magnitude > INT64_MAX)) return;
    next += next[1] == ' ' ? 2 : 1;
    if (*next != '-' && (*next < '0' || *next > '9')) return;
    ids.push_back(static_cast<int64_t>(negative ? -magnitude : magnitude));
    text.remove_prefix(next - text.data());
  }
}

// The parser's view of the text, which lets an event handler read ahead of it. The end has no text.
struct SharedCursor {
  using iterator_category = std::input_iterator_tag;
  using value_type = char;
  using difference_type = std::ptrdiff_t;
  using pointer = const char*;
  using reference = char;

  char operator*() const { return unread->front(); }
  SharedCursor& operator++() {
    unread->remove_prefix(1);
    return *this;
  }
  bool operator==(const SharedCursor& /*end*/) const { return unread->empty(); }

  std::string_view* unread = nullptr;
};

// Receives nlohmann/json's SAX events; returning false stops the parser.
class LineBuilder {
 public:
  LineBuilder(std::string_view text, const LineRules& rules)
      : text_(text), unread_(text), line_{.op = rules.implied_op} {}

  Result<RequestLine> Build() && {
    Json::sax_parse(SharedCursor{&unread_}, SharedCursor{}, this);
    if (!error_.ok()) return error_;
    return std::move(line_);
  }

  bool number_integer(int64_t value) { return Integer(value); }
  bool number_unsigned(uint64_t value) { return Integer(value); }
  // Also an integer beyond 64 bits. Even 5.0 is refused: whatever wrote it rounds large ids.
  bool number_float(double /*value*/, const std::string& text) {
    return Expects(Key::Kind::kRanking) ? SetRanking(text) : Misplaced(cli::Quote(text));
  }
  // As if the key were left out. But in an op, that could widen it from one user to all.
  bool null() {
    if (key_ == nullptr || ids_ != nullptr || Expects(Key::Kind::kUser) ||
        Expects(Key::Kind::kUsers))
      return Misplaced("null");
    line_.keys.pop_back();
    return true;
  }
  bool boolean(bool value) {
    if (!Expects(Key::Kind::kSwitch)) return Misplaced(value ? "true" : "false");
    line_.requests.back().*key_->flag = value;
    return true;
  }
  bool binary(const Json::binary_t& /*bytes*/) { return Misplaced("binary"); }

  bool string(std::string& text) {
    if (Expects(Key::Kind::kOp)) {
      line_.op = std::move(text);
    } else if (Expects(Key::Kind::kTier)) {
      line_.tier = std::move(text);
    } else {
      return Misplaced("the string " + cli::Quote(text));
    }
    return true;
  }

  bool start_array(size_t /*size*/) {
    if (ExpectsList()) {
      ids_ = Expects(Key::Kind::kUsers) ? &line_.listed_users : &(line_.requests.back().*key_->ids);
      // Ids are nearly all of a line, and the parser would spend as long on them as a small model
      // does on a hit. It has read no further than the bracket.
      list_ = unread_;
      TakePlainIds(unread_, *ids_);
      bytes_taken_ += list_.size() - unread_.size();
    } else if (key_ == nullptr && !line_.is_batch) {
      line_.is_batch = true;
    } else {
      return Misplaced("a list");
    }
    return true;
  }
  bool end_array() {
    if (ids_ != nullptr && key_->ids == &Request::candidates) {
      list_.remove_suffix(unread_.size());
      line_.signed_candidates.back() = list_.find('-') != std::string_view::npos;
    }
    ids_ = nullptr;
    if (line_.listed_users.size() <= kMaxListedUsers) return true;
    return Refuse(cli::BadInput("users has " + std::to_string(line_.listed_users.size()) +
                                " ids, over the limit of " + std::to_string(kMaxListedUsers) +
                                "; split them over several lines"));
  }

  bool start_object(size_t /*size*/) {
    if (key_ != nullptr) return Misplaced("an object");
    if (line_.requests.size() == kMaxBatchRequests) {
      return Refuse(cli::BadInput("the batch is over the limit of " +
                                  std::to_string(kMaxBatchRequests) + " requests; split it"));
    }
    line_.requests.emplace_back();
    line_.users.emplace_back();
    line_.signed_candidates.push_back(false);
    line_.keys.clear();
    return true;
  }
  bool key(const std::string& name) {
    const Result<const Key*> found = cli::FindByName("key", name, kKeys);
    if (!found.ok()) return Refuse(found.status());
    if (Has(name)) return Refuse(cli::BadInput(cli::Quote(name) + " appears twice; keep one"));
    key_ = *found;
    line_.keys.push_back(key_->name);
    return true;
  }
  bool end_object() {
    if (line_.op && line_.is_batch) {
      return Refuse(cli::BadInput("a batch holds only requests; give an op a line of its own"));
    }
    for (const std::string_view key : {"tier", "users"}) {
      if (!line_.op && Has(key)) {
        return Refuse(cli::BadInput("a request takes no " + cli::Quote(key) +
                                    R"(; remove it, or add an "op")"));
      }
    }
    if (!line_.op && !Has("user")) {
      return Refuse(cli::BadInput(R"(the request has no "user"; add the user's id)"));
    }
    key_ = nullptr;
    ++finished_requests_;
    return true;
  }

  // The library's own message repeats the last token, however long it is.
  bool parse_error(size_t position, const std::string& /*token*/, const Json::exception& error) {
    constexpr size_t kShownBytes = 24;
    position += bytes_taken_;
    const size_t end = std::min(position, text_.size());
    const size_t shown = std::min(end, kShownBytes);
    std::string cause = "not valid JSON";
    if (std::string_view(error.what()).find("ill-formed UTF-8") != std::string_view::npos) {
      cause = "not valid UTF-8";
    } else if (position > text_.size()) {
      cause = "the JSON is cut short";
    }
    error_ = cli::BadInput(cause + " at byte " + std::to_string(end) + ", the end of " +
                           cli::Quote(text_.substr(end - shown, shown)) +
                           "; write one whole JSON object or list on each line");
    return false;
  }

 private:
  template <typename Number>
  bool Integer(Number value) {
    if (ids_ != nullptr) {
      ids_->push_back(static_cast<int64_t>(value));
    } else if (Expects(Key::Kind::kUser)) {
      line_.requests.back().user = static_cast<UserId>(value);
      line_.users.back() = std::to_string(value);
    } else if (Expects(Key::Kind::kTime)) {
      line_.requests.back().time = static_cast<int64_t>(value);
    } else if (Expects(Key::Kind::kRetrieve)) {
      line_.requests.back().retrieve = static_cast<int64_t>(value);
    } else if (Expects(Key::Kind::kRanking)) {
      return SetRanking(std::to_string(value));
    } else {
      return Misplaced(std::to_string(value));
    }
    return true;
  }

  bool SetRanking(const std::string& number) {
    const Status status = line_.requests.back().ranking.Set(key_->name, number);
    return status.ok() || Refuse(status);
  }

  bool Expects(Key::Kind kind) const {
    return ids_ == nullptr && key_ != nullptr && key_->kind == kind;
  }
  bool ExpectsList() const { return Expects(Key::Kind::kIds) || Expects(Key::Kind::kUsers); }
  bool Has(std::string_view name) const {
    return std::find(line_.keys.begin(), line_.keys.end(), name) != line_.keys.end();
  }

  // Refuses a value, shown as `seen`, that is not what its place takes.
  bool Misplaced(const std::string& seen) {
    std::string place = line_.is_batch ? "it" : "the line";
    std::string wanted = R"(an object such as {"user": 7, "items": [1], "candidates": [2]})";
    if (key_ != nullptr) {
      place = key_->name;
      if (ids_ != nullptr) place += '[' + std::to_string(ids_->size()) + ']';
      if (ids_ != nullptr || Expects(Key::Kind::kUser) || Expects(Key::Kind::kTime) ||
          Expects(Key::Kind::kRetrieve)) {
        wanted = "an integer of at most 64 bits, in plain digits";
      } else if (Expects(Key::Kind::kRanking)) {
        wanted = "a number, or leave it out";
      } else if (Expects(Key::Kind::kSwitch)) {
        wanted = "true or false";
      } else if (key_->ids == &Request::timestamps) {
        wanted = "a list of Unix seconds";
      } else {
        wanted = ExpectsList() ? "a list of ids" : "a string";
      }
    }
    return Refuse(cli::BadInput(place + " is " + seen + "; give " + wanted));
  }

  bool Refuse(const Status& error) {
    error_ = line_.is_batch ? error.At("request " + std::to_string(finished_requests_)) : error;
    return false;
  }

  std::string_view text_;
  std::string_view unread_;
  std::string_view list_;   // The text from the latest list of ids on.
  size_t bytes_taken_ = 0;  // Past the parser, which does not count them.
  RequestLine line_;
  Status error_;
  size_t finished_requests_ = 0;
  const Key* key_ = nullptr;             // The latest key of the open object, if one is open.
  std::vector<int64_t>* ids_ = nullptr;  // The open list of ids, if any.
};

}  // namespace

Result<RequestLine> ParseRequestLine(std::string_view text, const LineRules& rules) {
  // The parser would take a zero byte for the end, and ignore what follows.
  if (const size_t zero = text.find('\0'); zero != std::string_view::npos) {
    return cli::BadInput("byte " + std::to_string(zero + 1) + " is zero; save the input as text");
  }
  return LineBuilder(text, rules).Build();
}

}  // namespace reckv::tools
