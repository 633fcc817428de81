// `reckv forget`: erases users on every replica of a fleet, and reports on each.
#include <algorithm>
#include <atomic>
#include <future>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "base/parse.h"
#include "base/quote.h"
#include "base/status.h"
#include "cli/files.h"
#include "cli/forget/erasure.h"

namespace reckv::tools {
namespace {

struct ForgetSettings {
  std::vector<cli::ServerUrl> urls;
  std::vector<UserId> users;
  std::string ca_file;
  double timeout_s = 600;  // A sweep of a large Redis takes minutes.
};

Result<UserId> ParseUser(const std::string& text) {
  if (const std::optional<UserId> user = ParseId(text)) return *user;
  return InvalidArgument(
      "the user is %s; give integers of at most 64 bits, in plain digits and separated by spaces",
      Quote(text));
}

// Gives nothing after --help.
Result<std::optional<ForgetSettings>> ParseForget(cli::Arguments arguments) {
  ForgetSettings settings;
  const auto add_urls = [&](const std::string& list) -> Status {
    RECKV_ASSIGN_OR_RETURN(const std::vector<std::string> words, cli::SplitList(list));
    for (const std::string& word : words) {
      RECKV_ASSIGN_OR_RETURN(settings.urls.emplace_back(), cli::ServerUrl::Parse(word));
    }
    return {};
  };
  cli::Command command = {
      "reckv forget",
      "Erases users on running servers: reckv forget --server URL[,URL] USER...\n"
      "It calls every address of every URL, reports on each, and fails unless all succeed.\n",
      {{.names = "--server",
        .value_name = "URL[,URL]",
        .help = "The replicas themselves, or a DNS name that has them all; not a balancer",
        .set = add_urls,
        .repeats = true},
       {"--timeout-s", "X", "The longest that a replica may take over one call [600]",
        cli::StoreNumber(settings.timeout_s, 1e-3, 1e6)},
       cli::CaFileFlag(settings.ca_file)}};

  // The users are set apart first, since a negative one would pass for a flag.
  std::vector<std::string> flags;
  std::vector<std::string> users;
  bool is_value = false;
  for (const std::string& word : arguments) {
    const bool is_flag = word.starts_with('-') && !absl::ascii_isdigit(word[1]);
    (is_flag || is_value ? flags : users).push_back(word);
    is_value = is_flag && word != "--" && word.find('=') == std::string::npos;
  }
  RECKV_ASSIGN_OR_RETURN(const bool go_on, cli::ParseFlags(command, flags));
  if (!go_on) return {std::nullopt};
  if (settings.urls.empty())
    return InvalidArgument(
        "--server is missing; give the replicas' URLs, as in --server a:8000,b:8000");
  if (users.empty()) return InvalidArgument("USER is missing; give the ids of the users to erase");
  for (const std::string& word : users) {
    RECKV_ASSIGN_OR_RETURN(settings.users.emplace_back(), ParseUser(word));
  }
  std::ranges::sort(settings.users);
  settings.users.erase(std::unique(settings.users.begin(), settings.users.end()),
                       settings.users.end());
  return {std::move(settings)};
}

void InParallel(size_t count, const std::function<void(size_t)>& work) {
  constexpr size_t kMostAtOnce = 256;
  std::atomic<size_t> next = 0;
  std::vector<std::future<void>> threads(std::min(count, kMostAtOnce));
  for (std::future<void>& thread : threads) {
    thread = std::async(std::launch::async, [&] {
      for (size_t index = next++; index < count; index = next++) work(index);
    });
  }
  for (std::future<void>& thread : threads) thread.get();
}

// Leaves out those that reach, at the same address, a replica that an earlier one reaches.
std::vector<Erasure*> WithoutDuplicates(std::span<Erasure> erasures) {
  std::set<std::pair<std::string, std::string>> seen;
  std::vector<Erasure*> distinct;
  for (Erasure& erasure : erasures) {
    const bool known = erasure.status().ok() && !erasure.replica().empty();
    if (!known || seen.emplace(erasure.server().address, erasure.replica()).second)
      distinct.push_back(&erasure);
  }
  return distinct;
}

std::string Counted(uint64_t count, const char* one, const char* many) {
  return absl::StrCat(count, " ", count == 1 ? one : many);
}

// Writes a line for each of `distinct`, which lie among `all`, and a summary.
Status Report(size_t users, std::span<Erasure* const> distinct, std::span<const Erasure> all) {
  std::string text;
  std::set<std::string> replicas;
  uint64_t blocks = 0;
  size_t failed = 0;
  for (const Erasure* const erasure : distinct) {
    const ServerAddress& server = erasure->server();
    const std::string erased = "erased " + Counted(erasure->erased_blocks(), "block", "blocks");
    text += server.url.shown;
    if (server.url.shown.find("/" + server.address) == std::string::npos)
      text += " at " + server.address;
    blocks += erasure->erased_blocks();
    if (const std::optional<size_t> other = server.other_loopback;
        other && !erasure->listening() && all[*other].listening()) {
      absl::StrAppend(&text, ": unused; the server listens at ", all[*other].server().address,
                      "\n");
    } else if (!erasure->status().ok()) {
      ++failed;
      absl::StrAppend(&text, ": FAILED: ", erasure->status().message(), "\n");
    } else if (erasure->replica().empty()) {
      replicas.insert(server.address);
      absl::StrAppend(&text, ": ", erased,
                      "; it gives no name, so make sure that it is no balancer\n");
    } else {
      // A replica may have an address in each family. Two containers may have one name.
      replicas.insert(erasure->replica() + ':' + server.url.port);
      absl::StrAppend(&text, ": replica ", Quote(erasure->replica()), " ", erased, "\n");
    }
  }
  absl::StrAppend(&text, "Erased ", Counted(blocks, "block", "blocks"), " of ",
                  Counted(users, "user", "users"), " on ",
                  Counted(replicas.size(), "replica", "replicas"),
                  ". A replica that is down or was not listed keeps its blocks, unless the users "
                  "are in its --forget-file.\n");
  RECKV_RETURN_IF_ERROR(cli::WriteOutput(cli::kStandardStream, text));
  if (failed == 0) return {};
  return Unavailable("the erasure is incomplete: %s failed; mend the cause, and run this again",
                     Counted(failed, "address", "addresses"));
}

Status Forget(cli::Arguments arguments) {
  RECKV_ASSIGN_OR_RETURN(const std::optional<ForgetSettings> settings, ParseForget(arguments));
  if (!settings) return {};
  const std::vector<ServerAddress> servers = ResolveAll(settings->urls);
  RECKV_ASSIGN_OR_RETURN(const std::unique_ptr<cli::HttpClient> client,
                         cli::HttpClient::Start(settings->ca_file));
  std::vector<Erasure> all;
  for (const ServerAddress& server : servers)
    all.emplace_back(*client, server, settings->timeout_s);
  InParallel(all.size(), [&](size_t index) { all[index].Probe(); });
  const std::vector<Erasure*> distinct = WithoutDuplicates(all);
  InParallel(distinct.size(), [&](size_t index) { distinct[index]->Erase(settings->users); });
  return Report(settings->users.size(), distinct, all);
}

}  // namespace
}  // namespace reckv::tools

int main(int argc, char** argv) {
  return reckv::cli::Main("reckv", argc, argv, reckv::tools::Forget);
}
