// Built on simdjson's On Demand parser. Its own tree would refuse a whole text for one integer
// beyond 64 bits, lose the spelling of numbers, and not say where an error is.
#include "base/json.h"

#include <simdjson.h>

#include <algorithm>
#include <set>
#include <stdexcept>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "base/quote.h"
#include "base/status.h"
#include "base/text_file.h"

namespace reckv {
namespace {

namespace ondemand = simdjson::ondemand;

// Where the string that opens at `quote` stops: at a quote, a control character or the text's end.
size_t EndOfString(std::string_view text, size_t quote) {
  size_t at = quote + 1;
  while (at < text.size() && text[at] != '"' && static_cast<uint8_t>(text[at]) >= ' ')
    at += text[at] == '\\' ? 2 : 1;
  return std::min(at, text.size());
}

// Overwrites the comments of `text` in its `copy`, so that every other byte keeps its place.
void BlankComments(std::string_view text, char* copy) {
  for (size_t at = 0; at < text.size(); ++at) {
    size_t end = at;
    if (text[at] == '"') {
      at = EndOfString(text, at);
    } else if (text.substr(at, 2) == "//") {
      end = std::min(text.find_first_of("\r\n", at), text.size());
    } else if (text.substr(at, 2) == "/*") {
      end = text.find("*/", at + 2);
      if (end == std::string_view::npos) return;
      end += 2;
    }
    if (end > at) at = std::fill_n(copy + at, end - at, ' ') - copy - 1;
  }
}

// simdjson checks quotes and UTF-8 for the whole text at once, so it cannot say where they fail.
size_t FindBrokenString(std::string_view text) {
  for (size_t at = 0; at < text.size(); ++at) {
    if (static_cast<uint8_t>(text[at]) >= 0x80) return at;
    if (text[at] != '"') continue;
    const size_t quote = std::exchange(at, EndOfString(text, at));
    if (at == text.size() || text[at] != '"' || !simdjson::validate_utf8(&text[quote], at - quote))
      return at;
  }
  return text.size();
}

Status SyntaxError(std::string_view text, size_t at, bool bad_utf8, const char* remedy) {
  constexpr size_t kBytesBefore = 24;
  constexpr size_t kBytesAfter = 12;
  const std::string_view before = text.substr(0, at);
  const size_t first = before.size() - std::min(before.size(), kBytesBefore);
  const std::string near = Quote(text.substr(first, before.size() - first + kBytesAfter));
  if (at >= text.size()) return InvalidArgument("the JSON is cut short after %s; %s", near, remedy);
  const size_t line = std::ranges::count(before, '\n') + 1;
  const std::string place = line > 1 ? absl::StrCat("line ", line) : absl::StrCat("byte ", at + 1);
  if (bad_utf8) return InvalidArgument("not valid UTF-8 at %s, near %s; convert it", place, near);
  return InvalidArgument("not valid JSON at %s, near %s; %s", place, near, remedy);
}

}  // namespace

// Throws simdjson_error for bad syntax, and invalid_argument for a broken rule.
class JsonDocument::Builder {
 public:
  Builder(JsonDocument& document, const JsonRules& rules)
      : nodes_(document.nodes_), texts_(document.texts_), rules_(rules) {}

  // Inlined, it reads a list of ids in half the time.
  [[gnu::always_inline]] void Add(ondemand::value value, size_t depth) {
    if (++values_ > rules_.max_values)
      Refuse("the JSON holds more than the limit of %d values", rules_.max_values);
    if (uint64_t bits = 0; !value.get(bits))
      return AddScalar(Kind::kUnsigned, static_cast<int64_t>(bits));
    AddOther(value, depth);
  }

 private:
  using Kind = JsonNode::Kind;

  void AddOther(ondemand::value value, size_t depth) {
    switch (value.type()) {
      case ondemand::json_type::number:
        return AddNumber(value);
      case ondemand::json_type::string:
        return AddText(Kind::kString, value.get_string());
      case ondemand::json_type::boolean:
        return AddScalar(Kind::kBoolean, value.get_bool().value());
      case ondemand::json_type::null:
        return AddScalar(Kind::kNull, value.is_null().value());  // It throws for "nil".
      default:
        return AddListOrObject(value, depth + 1);
    }
  }

  template <typename... Args>
  [[noreturn]] static void Refuse(const absl::FormatSpec<Args...>& format, const Args&... args) {
    throw std::invalid_argument(Formatted(format, args...));
  }

  void AddScalar(Kind kind, int64_t integer) {
    JsonNode& node = nodes_.emplace_back();
    node.kind = kind;
    node.integer = integer;
  }

  void AddText(Kind kind, std::string_view text) {
    nodes_.push_back({kind, static_cast<uint32_t>(text.size())});
    nodes_.back().text = texts_.data() + texts_.size();
    texts_.insert(texts_.end(), text.begin(), text.end());
  }

  // Add has already taken the numbers that are unsigned integers.
  void AddNumber(ondemand::value value) {
    if (int64_t bits = 0; !value.get(bits)) return AddScalar(Kind::kNegative, bits);
    const std::string_view token = value.raw_json_token();
    static_cast<void>(value.get_double().value());  // It throws if the number is malformed.
    AddText(Kind::kReal, token.substr(0, token.find_first_of(" \t\r\n")));
  }

  void AddListOrObject(ondemand::value value, size_t depth) {
    if (depth > rules_.max_depth)
      Refuse("the JSON nests deeper than the limit of %d levels; flatten it", rules_.max_depth);
    const bool is_list = value.type() == ondemand::json_type::array;
    const size_t index = nodes_.size();
    nodes_.push_back({is_list ? Kind::kList : Kind::kObject});
    uint32_t size = 0;
    if (is_list) {
      for (const ondemand::value element : value.get_array()) {
        Add(element, depth);
        ++size;
      }
    } else {
      std::set<std::string_view> keys;
      for (ondemand::field field : value.get_object()) {
        const std::string_view key = field.unescaped_key();
        if (!rules_.allow_repeated_keys && !keys.insert(key).second)
          Refuse("the JSON has the key %s twice; remove one", Quote(key));
        AddText(Kind::kString, key);
        Add(field.value(), depth);
        ++size;
      }
    }
    nodes_[index].size = size;
    nodes_[index].descendants = nodes_.size() - index - 1;
  }

  std::vector<JsonNode>& nodes_;
  std::vector<char>& texts_;
  const JsonRules& rules_;
  size_t values_ = 0;
};

Result<JsonDocument> JsonDocument::Parse(std::string_view text, const JsonRules& rules) {
  // Editors put a byte order mark in front, and C programs zeros behind.
  if (text.starts_with(kUtf8Mark)) text.remove_prefix(kUtf8Mark.size());
  while (text.ends_with('\0')) text.remove_suffix(1);

  // Inside brackets, the root is a value like any other, and errors at the end get a place too.
  std::string padded(text.size() + 2 + simdjson::SIMDJSON_PADDING, ' ');
  const std::string_view copy(&padded[1], text.copy(&padded[1], text.size()));
  padded[0] = '[';
  padded[text.size() + 1] = ']';
  if (rules.allow_comments) BlankComments(text, &padded[1]);

  ondemand::parser parser;
  ondemand::document source;
  const simdjson::error_code error =
      parser.iterate(padded.data(), text.size() + 2, padded.size()).get(source);
  if (error == simdjson::MEMALLOC || error == simdjson::CAPACITY)
    return ResourceExhausted("there is no room to read %d bytes of JSON; split it", text.size());
  if (error)
    return SyntaxError(text, FindBrokenString(copy), error == simdjson::UTF8_ERROR, rules.remedy);
  const auto position = [&]() -> size_t {
    const char* next = nullptr;
    return source.current_location().get(next) ? SIZE_MAX : next - copy.data();
  };

  JsonDocument document;
  document.nodes_.reserve(text.size() / 2 + 1);  // Pages that stay untouched cost nothing.
  document.texts_.reserve(text.size());
  try {
    Builder(document, rules).Add(source.at(0), 0);
    if (position() == text.size()) return document;
  } catch (const std::invalid_argument& refusal) {
    return InvalidArgument("%s", refusal.what());
  } catch (const simdjson::simdjson_error&) {
    // The parser has stopped at the fault, as it has if text follows the root.
  }
  return SyntaxError(text, position(), /*bad_utf8=*/false, rules.remedy);
}

std::optional<double> JsonValue::number() const {
  double number = 0;
  if (!(integer() || Is(Kind::kReal)) || !absl::SimpleAtod(Text(), &number)) return std::nullopt;
  return number;
}

JsonValue JsonValue::operator[](std::string_view key) const {
  JsonValue found;
  if (!is_object()) return found;
  for (const JsonValue value : *this) {
    if (value.key() == key) found = value;
  }
  return found;
}

std::string JsonValue::Text() const {
  if (Is(Kind::kString) || Is(Kind::kReal)) return std::string(text());
  if (Is(Kind::kUnsigned)) return absl::StrCat(static_cast<uint64_t>(node_->integer));
  if (Is(Kind::kNegative)) return absl::StrCat(node_->integer);
  if (Is(Kind::kBoolean)) return node_->integer != 0 ? "true" : "false";
  return is_null_or_absent() ? "null" : Excerpt();
}

std::string JsonValue::Excerpt() const {
  constexpr size_t kMaxBytes = 80;
  if (Is(Kind::kString)) return Quote(text());
  if (Is(Kind::kReal) && node_->size > kMaxBytes) return Text().substr(0, kMaxBytes) + "...";
  if (!has_values()) return Text();
  std::string excerpt = is_list() ? "[" : "{";
  for (const JsonValue value : *this) {
    if (excerpt.size() > kMaxBytes) return excerpt.ends_with("...") ? excerpt : excerpt + "...";
    absl::StrAppend(&excerpt, excerpt.size() > 1 ? "," : "",
                    is_list() ? "" : Quote(value.key()) + ":", value.Excerpt());
  }
  return excerpt + (is_list() ? "]" : "}");
}

}  // namespace reckv
