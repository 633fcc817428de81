// A request and its answer as the bodies of an `infer` call, in binary tensors.
#pragma once

#include "cli/http_client.h"
#include "reckv/hstu.h"

namespace reckv::bench {

enum class Wanted : uint8_t { kPrefetch, kLogits, kLogitsAndTimings };

// Gives the call's body and headers. Every call but a prefetch also asks for the token counts.
cli::HttpCall EncodeRequest(const Request& request, bool takes_actions, Wanted wanted);

struct ServedAnswer {
  Answer answer;
  std::string version;  // Of the model that gave it.
};

// Fails if the reply lacks something that was `wanted`.
Result<ServedAnswer> DecodeAnswer(const cli::HttpReply& reply, Wanted wanted, size_t candidates);

}  // namespace reckv::bench
