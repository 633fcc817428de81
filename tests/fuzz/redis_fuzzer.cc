// A server's replies, through a real connection and then through each reader of their contents.
// The addresses that they name are parsed, and never connected to.
#include <fcntl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "absl/strings/str_cat.h"
#include "storage/redis/redis_identity.h"
#include "storage/redis/redis_slots.h"
#include "tests/fuzz/fuzzers.h"
#include "tests/support/status.h"
#include "tests/support/temp_folder.h"

namespace reckv {
namespace {

constexpr int kSeedReplies = 7;

class Listener {
 public:
  Listener() {
    sockaddr_un address = {.sun_family = AF_UNIX};
    endpoint_.socket_path.copy(address.sun_path, sizeof(address.sun_path) - 1);
    if (bind(socket_, reinterpret_cast<sockaddr*>(&address), sizeof(address)) != 0 ||
        listen(socket_, 1) != 0)
      throw std::runtime_error("cannot listen");
  }

  const Endpoint& endpoint() const { return endpoint_; }
  int Accept() const { return accept(socket_, nullptr, nullptr); }

 private:
  const TempFolder folder_;
  // The folder's own path may be too long for a socket.
  const Endpoint endpoint_ = {
      .socket_path =
          absl::StrCat("/proc/self/fd/", open(folder_.path().c_str(), O_PATH), "/socket")};
  const int socket_ = socket(AF_UNIX, SOCK_STREAM, 0);
};

std::string Bulk(const std::string& text) {
  return absl::StrCat("$", text.size(), "\r\n", text, "\r\n");
}

// A byte that says how many bytes arrive at a time, and then the replies.
std::string RedisSeed() {
  return absl::StrCat("\x20+OK\r\n", Bulk("8 bytes."), "-MOVED 5 a.invalid:1\r\n",
                      Bulk("role:master\r\nrun_id:1\r\n"), "*2\r\n", Bulk("mode"), Bulk("cluster"),
                      "*1\r\n*3\r\n:0\r\n:16383\r\n*2\r\n", Bulk(""), ":1\r\n",
                      Bulk("id a.invalid:1@2 myself,master - 0 0 1 connected 0-5 7\n"));
}

bool ReadReplies(std::string_view input) {
  static const Listener listener;
  if (input.empty()) return false;
  const size_t piece_bytes = 1 + 4 * static_cast<uint8_t>(input[0]);
  RedisIdentity identity;
  RedisConnection connection;
  Must(connection.Open(
      listener.endpoint(), nullptr, [&](const RedisCommand&, const RedisAnswer& answer) {
        identity.Learn(answer);
        ParseRedirection(answer.error(), listener.endpoint());
        if (answer.Is(REDIS_REPLY_STRING)) ParseSlotView(TextOf(*answer.reply));
        if (!answer.Is(REDIS_REPLY_ARRAY)) return;
        for (const SlotRange& range : ParseSlotMap(*answer.reply, listener.endpoint())) {
          if (range.first > range.last || range.last >= kRedisSlots)
            throw std::runtime_error("a bad range");
        }
      }));
  std::vector<std::byte> value(8);
  for (int i = 0; i < kSeedReplies; ++i) {
    RedisCommand command({"GET", "key"}, nullptr);
    command.into = value;
    connection.Add(std::move(command));
  }
  const int server = listener.Accept();
  Status status = connection.Send();
  for (size_t at = 1; at < input.size() && status.ok(); at += piece_bytes) {
    const std::string_view piece = input.substr(at, piece_bytes);
    if (write(server, piece.data(), piece.size()) < 0) throw std::runtime_error("cannot write");
    status = connection.Receive();
  }
  close(server);
  return status.ok() && connection.idle();
}

}  // namespace

const Fuzzer kRedisFuzzer = {"redis", RedisSeed, ReadReplies};

}  // namespace reckv
