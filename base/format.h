#pragma once

#include <new>
#include <string>
#include <utility>

#include "absl/strings/str_format.h"

namespace reckv {

// absl::StrFormat appends from a destructor, and so ends the process if memory has run out.
struct FormattedText {
  friend void AbslFormatFlush(FormattedText* sink, absl::string_view part) noexcept {
    try {
      sink->text.append(part.data(), part.size());
    } catch (const std::bad_alloc&) {
      sink->out_of_memory = true;
    }
  }

  std::string text;
  bool out_of_memory = false;
};

// This is absl::StrFormat, but it throws std::bad_alloc as other functions do.
template <typename... Args>
std::string Formatted(const absl::FormatSpec<Args...>& format, const Args&... args) {
  FormattedText sink;
  absl::Format(&sink, format, args...);
  if (sink.out_of_memory) throw std::bad_alloc();
  return std::move(sink.text);
}

}  // namespace reckv
