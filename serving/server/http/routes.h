// From an HTTP request to a call of the service, and back. It knows no socket.
#pragma once

#include <functional>
#include <string>

#include "serving/server/http/upload.h"
#include "serving/server/service.h"

namespace reckv::serving {

struct HttpRequest {
  std::string method;
  std::string target;
  Upload body;
  // The headers Inference-Header-Content-Length and Content-Encoding; empty if absent.
  std::string json_length = {};
  std::string encoding = {};
};

struct HttpResponse {
  // Counts it too.
  static HttpResponse Of(const Error& error, Service& service) noexcept;

  int status = 200;
  std::string body = {};
  const char* content_type = "application/json";
  size_t json_bytes = 0;    // Above 0 if binary tensors follow.
  Reservation memory = {};  // For `body`.
};

// Whether it asks for health or metrics, which are answered however busy the server is.
bool IsHttpProbe(std::string_view target);

// Unless this throws, `respond` runs once, on any thread, and perhaps before this returns. It must
// not throw.
CallHandle RouteHttp(Service& service, HttpRequest request,
                     std::function<void(HttpResponse)> respond);

}  // namespace reckv::serving
