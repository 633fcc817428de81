#include "benchmarks/logs/json_rows.h"

#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "base/quote.h"
#include "base/status.h"

namespace reckv::bench {

// Receives nlohmann/json's SAX events; returning false stops the parser.
class JsonRows::Handler {
 public:
  explicit Handler(JsonRows& rows) : rows_(rows) {}

  bool too_deep() const { return open_.size() > kMaxDepth; }

  bool null() { return Add("null"); }
  bool boolean(bool value) { return Add(value ? "1" : "0"); }
  bool number_integer(int64_t value) { return Add(absl::StrCat(value)); }
  bool number_unsigned(uint64_t value) { return Add(absl::StrCat(value)); }
  bool number_float(double /*value*/, const std::string& text) { return Add(text); }
  bool string(const std::string& text) {
    return Add(lists_ == 0
                   ? text
                   : '"' + absl::StrReplaceAll(text, {{"\\", "\\\\"}, {"\"", "\\\""}}) + '"');
  }
  static bool binary(const nlohmann::json::binary_t& /*bytes*/) { return false; }

  bool start_object(size_t /*size*/) { return Open(); }
  bool key(const std::string& name) {
    path_.resize(open_.back());
    absl::StrAppend(&path_, path_.empty() ? "" : ".", name);
    return true;
  }
  bool end_object() { return Close(); }
  bool start_array(size_t /*size*/) {
    ++lists_;
    empty_list_ = true;
    return !open_.empty() && Open();
  }
  bool end_array() {
    --lists_;
    return Close() && (!empty_list_ || lists_ > 0 || Add("[]"));
  }
  static bool parse_error(size_t /*position*/, const std::string& /*token*/,
                          const std::exception& /*error*/) {
    return false;
  }

 private:
  bool Open() {
    open_.push_back(path_.size());
    return !too_deep();
  }
  bool Close() {
    path_.resize(open_.back());
    open_.pop_back();
    return true;
  }

  bool Add(const std::string& value) {
    empty_list_ = false;
    auto column = rows_.columns_.find(path_);
    if (column == rows_.columns_.end()) {
      if (rows_.frozen_ || rows_.header_.size() == kMaxColumns) return !open_.empty();
      column = rows_.columns_.emplace(path_, rows_.header_.size()).first;
      rows_.header_.push_back(path_);
      rows_.cells_.emplace_back();
    }
    std::string& cell = rows_.cells_[column->second];
    if (lists_ == 0) {
      cell = value;
    } else {
      if (!cell.empty()) cell.back() = ',';
      absl::StrAppend(&cell, cell.empty() ? "[" : "", lists_ > 1 ? "(" + value + ")" : value, "]");
    }
    return !open_.empty();
  }

  JsonRows& rows_;
  std::string path_;
  std::vector<size_t> open_;  // The length of the path at each object and list that is open.
  int lists_ = 0;
  bool empty_list_ = false;
};

Status JsonRows::Split(std::string_view line) {
  for (std::string& cell : cells_) cell.clear();
  Handler handler(*this);
  if (nlohmann::json::sax_parse(line, &handler)) return {};
  if (handler.too_deep())
    return InvalidArgument("it is nested over the limit of %d levels; flatten it", kMaxDepth);
  return InvalidArgument("%s is not one JSON object; write one on each line, with double quotes",
                         Quote(line));
}

}  // namespace reckv::bench
