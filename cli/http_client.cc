#include "cli/http_client.h"

#include <curl/curl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <future>
#include <thread>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "base/json.h"
#include "base/mutex.h"
#include "base/quote.h"
#include "base/status.h"
#include "base/units.h"

namespace reckv::cli {
namespace {

constexpr long kConnectTimeoutMs = 10'000;
constexpr size_t kMaxReplyBytes = kGiB;

using CurlList = std::unique_ptr<curl_slist, decltype(&curl_slist_free_all)>;

CurlList ListOf(const std::vector<std::string>& lines) {
  curl_slist* list = nullptr;
  for (const std::string& line : lines) list = curl_slist_append(list, line.c_str());
  return {list, curl_slist_free_all};
}

// One call, from its setting up until its reply is handed over. libcurl points into it.
class Transfer {
 public:
  Transfer(HttpCall call, const std::string& ca_file, HttpClient::Done done)
      : call_(std::move(call)), done_(std::move(done)) {
    // Otherwise libcurl would wait for leave to send a large body.
    call_.headers.emplace_back("Expect:");
    headers_ = ListOf(call_.headers);
    Set(CURLOPT_PRIVATE, this);
    Set(CURLOPT_URL, call_.url.c_str());
    Set(CURLOPT_HTTPHEADER, headers_.get());
    Set(CURLOPT_HTTP_VERSION, long{CURL_HTTP_VERSION_1_1});
    Set(CURLOPT_PROXY, "");
    Set(CURLOPT_NOSIGNAL, 1L);
    Set(CURLOPT_CONNECTTIMEOUT_MS, kConnectTimeoutMs);
    Set(CURLOPT_TIMEOUT_MS, std::lround(1000 * call_.timeout_s));
    Set(CURLOPT_ERRORBUFFER, error_.data());
    Set(CURLOPT_WRITEFUNCTION, &Receive);
    Set(CURLOPT_WRITEDATA, this);
    Set(CURLOPT_PREREQFUNCTION, &AllowOneTry);
    Set(CURLOPT_PREREQDATA, this);
    if (call_.body) {
      Set(CURLOPT_POSTFIELDSIZE_LARGE, static_cast<curl_off_t>(call_.body->size()));
      Set(CURLOPT_POSTFIELDS, call_.body->data());
    }
    if (!ca_file.empty()) {
      Set(CURLOPT_CAINFO, ca_file.c_str());
      Set(CURLOPT_CAPATH, static_cast<const char*>(nullptr));
    }
    if (call_.address.empty()) return;
    connect_to_ = ListOf({"::" + call_.address});
    Set(CURLOPT_CONNECT_TO, connect_to_.get());
    Set(CURLOPT_FRESH_CONNECT, 1L);
    Set(CURLOPT_FORBID_REUSE, 1L);
  }

  CURL* handle() const { return handle_.get(); }

  void Finish(CURLcode code) {
    long status = 0;
    curl_easy_getinfo(handle(), CURLINFO_RESPONSE_CODE, &status);
    reply_.status = static_cast<int>(status);
    curl_header* length = nullptr;
    if (code != CURLE_OK) {
      NoteFailure(code);
    } else if (curl_easy_header(handle(), "Inference-Header-Content-Length", 0, CURLH_HEADER, -1,
                                &length) == CURLHE_OK &&
               !absl::SimpleAtoi(length->value, &reply_.json_bytes)) {
      reply_.json_bytes = 0;
    }
    done_(std::move(reply_));
  }

 private:
  template <typename Value>
  void Set(CURLoption option, Value value) {
    curl_easy_setopt(handle(), option, value);
  }

  static size_t Receive(char* bytes, size_t /*one*/, size_t size, void* self) {
    std::string& body = static_cast<Transfer*>(self)->reply_.body;
    if (body.size() + size > kMaxReplyBytes) return 0;
    body.append(bytes, size);
    return size;
  }

  // If a kept connection dies before the answer, libcurl tries a new one, which would hide that.
  static int AllowOneTry(void* self, char* /*peer*/, char* /*local*/, int /*peer_port*/,
                         int /*local_port*/) {
    return std::exchange(static_cast<Transfer*>(self)->tried_, true) ? CURL_PREREQFUNC_ABORT
                                                                     : CURL_PREREQFUNC_OK;
  }

  void NoteFailure(CURLcode code) {
    const std::string said = error_[0] != '\0' ? error_.data() : curl_easy_strerror(code);
    long os_error = 0;
    curl_easy_getinfo(handle(), CURLINFO_OS_ERRNO, &os_error);
    reply_.end = HttpReply::End::kBroken;
    switch (code) {
      case CURLE_COULDNT_CONNECT:
      case CURLE_COULDNT_RESOLVE_HOST:
        reply_.end = HttpReply::End::kNoConnection;
        reply_.error = (os_error != 0 ? ErrnoText(static_cast<int>(os_error)) : said) +
                       "; check the address, and that the server is running";
        break;
      case CURLE_OPERATION_TIMEDOUT:
        reply_.end = HttpReply::End::kTimedOut;
        reply_.error = said + (tried_ ? "; check the server, or raise --timeout-s"
                                      : "; check the address, and that the server is running");
        break;
      case CURLE_PEER_FAILED_VERIFICATION:
      case CURLE_SSL_CACERT_BADFILE:
        reply_.error = said + "; use the name in the certificate, and give its CA with --ca-file";
        break;
      case CURLE_ABORTED_BY_CALLBACK:
        reply_.error = "the connection was closed before the answer";
        break;
      case CURLE_WRITE_ERROR:
        reply_.error = "the answer is over the limit of 1 GiB";
        break;
      default:
        reply_.error = said + "; check the scheme, and that the port is the one for HTTP";
    }
  }

  HttpCall call_;
  HttpClient::Done done_;
  HttpReply reply_;
  bool tried_ = false;
  std::array<char, CURL_ERROR_SIZE> error_ = {};
  CurlList headers_ = ListOf({});
  CurlList connect_to_ = ListOf({});
  std::unique_ptr<CURL, decltype(&curl_easy_cleanup)> handle_ = {curl_easy_init(),
                                                                 curl_easy_cleanup};
};

class CurlClient final : public HttpClient {
 public:
  CurlClient(CURLM* multi, std::string ca_file)
      : multi_(multi), ca_file_(std::move(ca_file)), thread_(&CurlClient::Run, this) {}

  ~CurlClient() override {
    {
      const MutexLock lock(mutex_);
      stopping_ = true;
    }
    curl_multi_wakeup(multi_);
    thread_.join();
    curl_multi_cleanup(multi_);
  }

  void Send(HttpCall call, Done done) override {
    auto transfer = std::make_unique<Transfer>(std::move(call), ca_file_, std::move(done));
    const MutexLock lock(mutex_);
    while (open_ >= kMaxOpenCalls) ended_.Wait(mutex_);
    arrived_.push_back(std::move(transfer));
    ++open_;
    curl_multi_wakeup(multi_);
  }

  void Drain() override {
    const MutexLock lock(mutex_);
    while (open_ > 0) ended_.Wait(mutex_);
  }

 private:
  void Run() {
    constexpr int kLongestSleepMs = 1000;
    while (AddArrivals()) {
      int count = 0;
      curl_multi_perform(multi_, &count);
      while (const CURLMsg* const message = curl_multi_info_read(multi_, &count)) {
        Transfer* transfer = nullptr;
        curl_easy_getinfo(message->easy_handle, CURLINFO_PRIVATE, &transfer);
        End(std::unique_ptr<Transfer>(transfer), message->data.result);
      }
      curl_multi_poll(multi_, nullptr, 0, kLongestSleepMs, nullptr);
    }
  }

  // Gives false once the thread may end.
  bool AddArrivals() {
    const MutexLock lock(mutex_);
    for (std::unique_ptr<Transfer>& transfer : std::exchange(arrived_, {})) {
      const MutexUnlock unlock(mutex_);
      if (curl_multi_add_handle(multi_, transfer->handle()) == CURLM_OK) {
        std::ignore = transfer.release();  // Run finds it again through its handle.
      } else {
        End(std::move(transfer), CURLE_OUT_OF_MEMORY);
      }
    }
    return !stopping_ || open_ > 0;
  }

  void End(std::unique_ptr<Transfer> transfer, CURLcode code) {
    curl_multi_remove_handle(multi_, transfer->handle());
    transfer->Finish(code);
    transfer.reset();
    const MutexLock lock(mutex_);
    --open_;
    ended_.NotifyAll();
  }

  CURLM* const multi_;  // Other threads may only wake it.
  const std::string ca_file_;
  Mutex mutex_;
  CondVar ended_;
  std::vector<std::unique_ptr<Transfer>> arrived_ ABSL_GUARDED_BY(mutex_);
  size_t open_ ABSL_GUARDED_BY(mutex_) = 0;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace

std::string HttpReply::Cause() const {
  if (end == End::kAnswered) return absl::StrCat("HTTP ", status);
  return end == End::kNoConnection ? "no connection"
         : end == End::kTimedOut   ? "timed out"
                                   : "connection failed";
}

std::string HttpReply::Detail() const {
  constexpr size_t kLongestMessage = 400;
  std::string why = error;
  if (end == End::kAnswered) {
    const Result<JsonDocument> document = JsonDocument::Parse(json(), {.remedy = ""});
    const std::optional<std::string_view> message =
        document.ok() ? document->root()["error"].string() : std::nullopt;
    why = message && message->size() <= kLongestMessage ? std::string(*message)
                                                        : Quote(message.value_or(body));
  }
  std::ranges::replace_if(
      why, [](unsigned char letter) { return letter < ' '; }, ' ');
  return why;
}

Result<std::unique_ptr<HttpClient>> HttpClient::Start(const std::string& ca_file) {
  static const CURLcode initialised = curl_global_init(CURL_GLOBAL_DEFAULT);
  CURLM* const multi = initialised == CURLE_OK ? curl_multi_init() : nullptr;
  if (multi == nullptr) return Unavailable("libcurl does not start; check its installation");
  curl_multi_setopt(multi, CURLMOPT_MAXCONNECTS, long{kMaxOpenCalls});
  return std::unique_ptr<HttpClient>(std::make_unique<CurlClient>(multi, ca_file));
}

HttpReply HttpClient::Call(HttpCall call) {
  const auto reply = std::make_shared<std::promise<HttpReply>>();
  std::future<HttpReply> future = reply->get_future();
  Send(std::move(call), [reply](HttpReply got) { reply->set_value(std::move(got)); });
  return future.get();
}

Flag CaFileFlag(std::string& path) {
  const auto store = [&path](const std::string& text) {
    path = text;
    if (access(path.c_str(), R_OK) == 0) return Status();
    return InvalidArgument("cannot read %s: %s; name a PEM file", Quote(path), ErrnoText(errno));
  };
  return {"--ca-file", "FILE", "Trust these CAs for https, in PEM [the system's]", store};
}

}  // namespace reckv::cli
