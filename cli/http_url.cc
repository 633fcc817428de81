#include <curl/curl.h>

#include "absl/strings/str_cat.h"
#include "base/quote.h"
#include "base/status.h"
#include "cli/http_client.h"

namespace reckv::cli {
namespace {

// Frees a string of libcurl's, which may be null.
std::string Take(char* text) {
  const std::unique_ptr<char, decltype(&curl_free)> owner(text, curl_free);
  return text != nullptr ? text : "";
}

// It is empty if the URL has no such part.
std::string PartOf(CURLU* url, CURLUPart part, unsigned flags = 0) {
  char* text = nullptr;
  curl_url_get(url, part, &text, flags);
  return Take(text);
}

std::string BaseOf(CURLU* url) {
  const std::string whole = PartOf(url, CURLUPART_URL);
  return whole.substr(0, whole.find_last_not_of('/') + 1);
}

}  // namespace

std::string EscapeForPath(const std::string& text) {
  return Take(curl_easy_escape(nullptr, text.c_str(), 0));
}

Result<ServerUrl> ServerUrl::Parse(const std::string& text) {
  const bool has_scheme = text.find("://") != std::string::npos;
  const std::string whole = has_scheme ? text : "http://" + text;
  const auto refuse = [&](const char* why) {
    return InvalidArgument(
        "%s is no server's URL: %s; give one like http://host:8000, https://host/prefix or "
        "[::1]:8000",
        Quote(HideCredentials(whole).substr(whole.size() - text.size())), why);
  };
  const std::unique_ptr<CURLU, decltype(&curl_url_cleanup)> owner(curl_url(), curl_url_cleanup);
  CURLU* const url = owner.get();
  if (const CURLUcode code = curl_url_set(url, CURLUPART_URL, whole.c_str(), 0); code != CURLUE_OK)
    return refuse(curl_url_strerror(code));
  if (const std::string scheme = PartOf(url, CURLUPART_SCHEME);
      scheme != "http" && scheme != "https") {
    return refuse("its scheme is neither http nor https");
  }
  if (whole.find_first_of("?#") != std::string::npos) return refuse("it has a query or a fragment");
  // Reports that repeat the command line know a password only by the scheme before it.
  if (!has_scheme && text.find('@') != std::string::npos)
    return refuse("it has a user but no scheme");
  if (!has_scheme && PartOf(url, CURLUPART_PORT).empty())
    curl_url_set(url, CURLUPART_PORT, "8000", 0);

  ServerUrl parsed = {.base = BaseOf(url),
                      .host = PartOf(url, CURLUPART_HOST),
                      .port = PartOf(url, CURLUPART_PORT, CURLU_DEFAULT_PORT)};
  std::erase_if(parsed.host, [](char letter) { return letter == '[' || letter == ']'; });
  if (const std::string zone = PartOf(url, CURLUPART_ZONEID); !zone.empty())
    absl::StrAppend(&parsed.host, "%", zone);
  for (const CURLUPart part : {CURLUPART_USER, CURLUPART_PASSWORD})
    curl_url_set(url, part, nullptr, 0);
  parsed.shown = BaseOf(url);
  return parsed;
}

}  // namespace reckv::cli
