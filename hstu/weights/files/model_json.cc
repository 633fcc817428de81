#include "hstu/weights/files/model_json.h"

#include <set>
#include <vector>

#include "base/status.h"

namespace reckv {
namespace {

constexpr size_t kMaxDepth = 8;
constexpr size_t kMaxValues = size_t{1} << 18;
constexpr size_t kExcerptChars = 80;

// Reads the text once without keeping it, so that a tree is built only within the limits.
class Screen final : public Json::json_sax_t {
 public:
  const Status& status() const { return status_; }

  bool null() override { return Count(); }
  bool boolean(bool) override { return Count(); }
  bool number_integer(int64_t) override { return Count(); }
  bool number_unsigned(uint64_t) override { return Count(); }
  bool number_float(double, const std::string&) override { return Count(); }
  bool string(std::string&) override { return Count(); }
  bool binary(binary_t&) override { return Count(); }
  bool start_object(size_t) override { return Enter(); }
  bool start_array(size_t) override { return Enter(); }
  bool end_object() override { return Leave(); }
  bool end_array() override { return Leave(); }

  bool key(std::string& name) override {
    return open_keys_.back().insert(name).second ||
           Refuse(InvalidArgument("has the key %s twice; remove one", Excerpt(name)));
  }

  bool parse_error(size_t, const std::string& token, const Json::exception& error) override {
    std::string reason = error.what();
    reason.erase(0, reason.find("] ") + 2);  // The library's error number.
    // The offending token may be long, and need not be text.
    if (const size_t echo = reason.find("; last read"); echo != std::string::npos) {
      reason = reason.substr(0, echo) + " near " + Excerpt(token);
    }
    return Refuse(InvalidArgument("is not valid JSON: %.300s", reason));
  }

 private:
  bool Refuse(Status why) {
    status_ = std::move(why);
    return false;
  }
  bool Count() {
    return ++values_ <= kMaxValues ||
           Refuse(InvalidArgument("holds more than the limit of %d JSON values", kMaxValues));
  }
  bool Enter() {
    open_keys_.emplace_back();
    if (open_keys_.size() <= kMaxDepth) return Count();
    return Refuse(InvalidArgument("nests deeper than the limit of %d levels", kMaxDepth));
  }
  bool Leave() {
    open_keys_.pop_back();
    return true;
  }

  Status status_;
  size_t values_ = 0;
  std::vector<std::set<std::string>> open_keys_;
};

}  // namespace

Result<Json> ParseJsonObject(std::string_view text) {
  constexpr bool kIgnoreComments = true;
  const char* const end = text.data() + text.size();
  Screen screen;
  if (!Json::sax_parse(text.data(), end, &screen, Json::input_format_t::json, /*strict=*/true,
                       kIgnoreComments)) {
    return screen.status();
  }
  Json value = Json::parse(text.data(), end, nullptr, /*allow_exceptions=*/false, kIgnoreComments);
  if (!value.is_object()) return InvalidArgument("holds %s, not a JSON object", Excerpt(value));
  return value;
}

std::string Excerpt(const Json& value) {
  const std::string text =
      value.dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace);
  return text.size() <= kExcerptChars ? text : text.substr(0, kExcerptChars) + "...";
}

}  // namespace reckv
