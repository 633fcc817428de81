// What this process may use of the machine, container limits included.
#pragma once

#include <cstdint>

namespace reckv {

int UsableCores();

// Memory that can be taken now without swapping or meeting the out-of-memory killer.
uint64_t AvailableMemoryBytes();

}  // namespace reckv
