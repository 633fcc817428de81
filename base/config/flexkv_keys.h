// The keys of FlexKV's config files that are not options of RecKV.
#pragma once

#include <string_view>
#include <vector>

namespace reckv {

// A file that turns such a feature on must not run without it in silence.
bool IsMissingFlexKvFeature(std::string_view key);

// The settings of those features, the model's shape, and the tuning of FlexKV's own internals.
bool IsFlexKvKeyWithoutEffect(std::string_view key);

// The option that does the like of such a key. Empty if none does.
std::string_view OptionLike(std::string_view key);

// Of both kinds, for suggestions.
std::vector<std::string_view> FlexKvKeys();

}  // namespace reckv
