// The methods of the services in services/, on serialised messages. It knows no socket.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <variant>

#include "serving/server/service.h"

namespace reckv::serving {

// A message that has arrived. `take` joins its pieces, and frees them.
struct GrpcMessage {
  size_t bytes;
  std::function<std::string()> take;
};

// Runs once, on any thread, and perhaps before the call that it was given to has returned. It must
// not throw, and keeps the reservation until the message is written.
using GrpcReply = std::function<void(std::variant<std::string, Error>, Reservation)>;

// Whether a request is compressed.
bool IsPackedMessage(std::string_view message);

// `method` is a whole path, such as "/inference.GRPCInferenceService/ModelInfer".
bool IsGrpcMethod(std::string_view method);
// Such a method takes any number of messages, and answers each with one.
bool IsGrpcStream(std::string_view method);
// Whether it asks for health, which is answered however busy the server is.
bool IsGrpcProbe(std::string_view method);

// Takes any bytes, which may be compressed. If it throws, `reply` does not run.
CallHandle CallGrpcMethod(Service& service, std::string_view method, GrpcMessage message,
                          Deadline deadline, GrpcReply reply);

}  // namespace reckv::serving
