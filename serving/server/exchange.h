// A transport's side of one call to a model: its bytes, their format, and the way back.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "serving/server/memory_budget.h"
#include "serving/server/protocol.h"

namespace reckv::serving {

// The call uses it from one thread at a time, in the order of the declarations. It skips to End if
// something fails, which may be by std::bad_alloc.
class Exchange {
 public:
  virtual ~Exchange() = default;

  virtual size_t body_bytes() const = 0;
  // Joins the pieces in which the body arrived, and frees them.
  virtual std::string TakeBody() = 0;
  virtual bool IsCompressed(std::string_view body) const = 0;

  // The most that Decode allocates. Both take any bytes.
  virtual uint64_t DecodingBytes(std::string_view body) const = 0;
  virtual Status Decode(std::string_view body) = 0;

  // The most that Encode allocates.
  virtual uint64_t EncodingBytes(const InferResponse& response) const = 0;
  virtual Status Encode(InferResponse response) = 0;

  // Sends the error, or else what was encoded, and keeps `memory` until the client has taken it.
  virtual void End(std::optional<Error> error, Reservation memory) noexcept = 0;

  // The transport sets what it knows beforehand, and Decode the rest.
  InferRequest request;
};

}  // namespace reckv::serving
