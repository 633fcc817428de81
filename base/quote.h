#pragma once

#include <string>
#include <string_view>

namespace reckv {

// A user's text as a message shows it: in quotes, on one line, valid UTF-8, and cut short if long.
std::string Quote(std::string_view text);

// `text` with *** for whatever lies between its "://" and its last '@'.
std::string HideCredentials(std::string_view text);

}  // namespace reckv
