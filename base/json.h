// Reading JSON, and writing its numbers.
#pragma once

#include <array>
#include <charconv>
#include <cmath>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "reckv/status.h"

namespace reckv {

struct JsonRules {
  const char* remedy;  // Ends the message of a syntax error.
  size_t max_depth = 16;
  size_t max_values = SIZE_MAX;
  bool allow_comments = false;
  bool allow_repeated_keys = true;
};

// A document lists its nodes in the order of the text. In an object, a key's node precedes its
// value's.
struct JsonNode {
  enum class Kind : uint8_t {
    kAbsent,
    kNull,
    kBoolean,
    kUnsigned,
    kNegative,
    kReal,  // A number with a fraction, an exponent or more than 64 bits. It is kept as text.
    kString,
    kList,
    kObject
  };

  Kind kind = Kind::kAbsent;
  uint32_t size = 0;  // The bytes of `text`, or the values in a list or an object.
  union {
    int64_t integer = 0;
    const char* text;
    size_t descendants;  // The nodes that a list or an object holds, at any depth.
  };
};

// A view of one value, valid while its JsonDocument lives. Any call is safe on any kind of value,
// so value["a"]["b"].integer() needs only one check.
class JsonValue {
 public:
  struct Iterator {
    JsonValue operator*() const { return JsonValue(node + key_nodes); }
    void operator++() { node = (**this).end().node; }
    bool operator==(const Iterator&) const = default;

    const JsonNode* node;
    int key_nodes;  // 1 in an object, and 0 in a list.
  };

  explicit JsonValue(const JsonNode* node = &kAbsentNode) : node_(node) {}

  bool is_absent() const { return Is(Kind::kAbsent); }
  bool is_null_or_absent() const { return Is(Kind::kNull) || is_absent(); }
  bool is_list() const { return Is(Kind::kList); }
  bool is_object() const { return Is(Kind::kObject); }
  // Whether it is an integer that was written with a minus sign.
  bool is_negative() const { return Is(Kind::kNegative); }

  // Each of these is empty if the value has another type. Integers have 64 bits, signed or
  // unsigned, so -1 and 18446744073709551615 give the same integer(). natural() is 0 to INT64_MAX.
  std::optional<bool> boolean() const {
    return Is(Kind::kBoolean) ? std::optional(node_->integer != 0) : std::nullopt;
  }
  std::optional<int64_t> integer() const {
    return Is(Kind::kUnsigned) || is_negative() ? std::optional(node_->integer) : std::nullopt;
  }
  std::optional<int64_t> natural() const {
    return !is_negative() && integer() >= 0 ? integer() : std::nullopt;
  }
  std::optional<double> number() const;
  std::optional<std::string_view> string() const {
    return Is(Kind::kString) ? std::optional(text()) : std::nullopt;
  }

  // The values in a list or an object. Any other value has none.
  size_t size() const { return has_values() ? node_->size : 0; }
  Iterator begin() const { return {node_ + 1, is_object()}; }
  Iterator end() const {
    return {node_ + 1 + (has_values() ? node_->descendants : 0), is_object()};
  }
  // The last value that has this key, or else an absent one.
  JsonValue operator[](std::string_view key) const;
  // Only a value that was taken from an object has a key.
  std::string_view key() const { return JsonValue(node_ - 1).text(); }

  // A string's contents, a number as it was written, or the Excerpt of any other value.
  std::string Text() const;
  // The value on one short line, for a message.
  std::string Excerpt() const;

 private:
  using Kind = JsonNode::Kind;
  static constexpr JsonNode kAbsentNode = {};

  bool Is(Kind kind) const { return node_->kind == kind; }
  bool has_values() const { return is_list() || is_object(); }
  std::string_view text() const { return {node_->text, node_->size}; }

  const JsonNode* node_;
};

class JsonDocument {
 public:
  // Takes any bytes. At worst, for a list of single digits, it needs 13 times their size while it
  // runs, and the document keeps 8 times their size.
  static Result<JsonDocument> Parse(std::string_view text, const JsonRules& rules);

  JsonDocument(JsonDocument&&) = default;
  JsonValue root() const { return JsonValue(nodes_.data()); }

 private:
  class Builder;
  JsonDocument() = default;

  std::vector<JsonNode> nodes_;
  std::vector<char> texts_;  // Nodes point into it, so it never outgrows its first capacity.
};

// Appends the fewest digits that read back to `number`. JSON has no NaN or infinity, so those are
// null.
template <typename Number>
void AppendJsonNumber(Number number, std::string& json) {
  std::array<char, 32> digits;
  if (std::isfinite(number)) {
    json.append(digits.data(), std::to_chars(digits.begin(), digits.end(), number).ptr);
  } else {
    json += "null";
  }
}

}  // namespace reckv
