// The model `rank`.
#pragma once

#include "cli/serve/json_lines.h"

namespace reckv::tools {

// A step of a call. A bad line gets {"error": ...} for its answer, and does not fail the others.
Status RankLines(Lines texts, const serving::Service& service, serving::Call& call);

}  // namespace reckv::tools
