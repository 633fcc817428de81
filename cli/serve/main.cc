// `reckv serve`: flags, start-up in order, and a clean end.
#include <sys/resource.h>

#include <algorithm>
#include <string>

#include "base/machine.h"
#include "base/quote.h"
#include "base/status.h"
#include "base/text_file.h"
#include "base/units.h"
#include "cli/commands/ranking_keys.h"
#include "cli/option_flags.h"
#include "cli/serve/json_models.h"
#include "serving/server/listener.h"

namespace reckv::tools {
namespace {

// The name that NVIDIA's client asks for.
constexpr const char* kDefaultModelName = "hstu_model";
// A library's caller may want every answer, however late. A server's client has long gone.
constexpr int kDefaultMaxQueueMs = 5000;
constexpr int kMinCallMemoryMiB = 32;

struct ServeSettings {
  serving::RepositorySettings models;
  serving::TransportSettings transport;
  serving::CallLimits limits;
  uint64_t max_connections = 1024;  // On each port.
  std::string host = "127.0.0.1";
  int http_port = 8000;
  int grpc_port = 8001;
};

cli::Setter StorePem(std::string& target) {
  return [&target](const std::string& path) -> Status {
    RECKV_ASSIGN_OR_RETURN(target, ReadTextFile(path, kMiB));
    return target.empty() ? InvalidArgument("%s is empty; give a file in PEM", path) : Status();
  };
}

Status CheckSettings(const ServeSettings& settings) {
  const serving::RepositorySettings& models = settings.models;
  if (models.model_dir.empty() == models.repositories.empty())
    return InvalidArgument("give either --model-dir or --model-repository");
  if (!models.repositories.empty() && !models.options.model_version.empty()) {
    return InvalidArgument(
        "model_version is set, to %s, but one name cannot stand for the large tables of every "
        "version in a repository; leave it out, and they are hashed",
        Quote(models.options.model_version));
  }
  if (settings.transport.certificate.empty() != settings.transport.private_key.empty())
    return InvalidArgument("--tls-cert and --tls-key go together; give both or neither");
  return models.options.Validate();
}

// Enough for the largest legal request, unless the machine is too small for that.
uint64_t DefaultCallMemoryBytes(const ServeSettings& settings) {
  const uint64_t wanted = std::max<uint64_t>(2 * kGiB, 64 * settings.limits.max_body_bytes);
  const uint64_t available = AvailableMemoryBytes();
  const uint64_t left =
      available - std::min(available, FromGiB(settings.models.options.cpu_cache_gb));
  return std::clamp<uint64_t>(left / 4, kMinCallMemoryMiB * kMiB, wanted);
}

// Nothing if the flags asked only for help.
Result<std::optional<ServeSettings>> ParseSettings(cli::Arguments arguments) {
  ServeSettings settings = {.models = {.reserved_names = kJsonModelNames}};
  serving::RepositorySettings& models = settings.models;
  int body_mib = static_cast<int>(settings.limits.max_body_bytes / kMiB);
  int memory_mib = 0;
  int timeout_ms = static_cast<int>(settings.transport.client_timeout.count());
  cli::OptionFlags option_flags;
  cli::Command command{
      "reckv serve",
      "Serves models over HTTP and gRPC, in the Open Inference Protocol. It has no "
      "authentication.\n",
      {{"--model-dir", "DIR", "A folder with config.json and model.safetensors",
        cli::StoreText(models.model_dir)},
       {.names = "--model-repository",
        .value_name = "DIR",
        .help = "Or a folder of NAME/VERSION/, watched for new versions; may be repeated",
        .set =
            [&](const std::string& text) {
              return cli::StoreText(models.repositories.emplace_back())(text);
            },
        .repeats = true},
       {"--model-name", "NAME",
        "The name of --model-dir [hstu_model], or the repository's default model [its only one]",
        cli::StoreText(models.model_name)},
       {"--rollout-s", "N",
        "The longest that an old version answers while a new one warms; 0 switches at once [300]",
        [&](const std::string& text) { return option_flags.Set("rollout_s", text); }},
       {"--no-cache", "", "Open no cache, and compute every history",
        cli::StoreSwitch(models.no_cache)},
       {"--host", "ADDRESS", "Where to listen [127.0.0.1]", cli::StoreText(settings.host)},
       {"--http-port", "N", "Also has /metrics; 0 takes a free one [8000]",
        cli::StoreNumber(settings.http_port, 0, 65535)},
       {"--grpc-port", "N", "0 takes a free one [8001]",
        cli::StoreNumber(settings.grpc_port, 0, 65535)},
       {"--max-queue-ms", "N",
        "Shed a request that would wait longer for its batch; 0 is no limit [5000]",
        [&](const std::string& text) { return option_flags.Set("max_queue_ms", text); }},
       {"--max-body-mb", "N", "Most MiB in a request [32]", cli::StoreNumber(body_mib, 1, 1024)},
       {"--call-memory-mb", "N",
        "Most MiB that all calls hold together [2048, or a quarter of what is free]",
        cli::StoreNumber(memory_mib, kMinCallMemoryMiB, 1 << 24)},
       {"--max-connections", "N", "On each port [1024]",
        cli::StoreNumber<uint64_t>(settings.max_connections, 1, 1 << 20)},
       {"--client-timeout-ms", "N", "To send a whole request, or to take a whole response [10000]",
        cli::StoreNumber(timeout_ms, 10, 3'600'000)},
       {"--tls-cert", "FILE", "A certificate chain in PEM, for TLS on both ports",
        StorePem(settings.transport.certificate)},
       {"--tls-key", "FILE", "Its private key, in PEM", StorePem(settings.transport.private_key)}}};
  AddRankingFlags(models.ranking_defaults, command);
  option_flags.AddTo(command);
  RECKV_ASSIGN_OR_RETURN(const bool go_on, cli::ParseFlags(command, arguments));
  if (!go_on) return std::optional<ServeSettings>();

  RECKV_ASSIGN_OR_RETURN(const cli::ChosenOptions chosen, option_flags.Resolve());
  models.options = chosen.options;
  if (!chosen.given.contains("max_queue_ms")) models.options.max_queue_ms = kDefaultMaxQueueMs;
  if (!models.model_dir.empty() && models.model_name.empty()) models.model_name = kDefaultModelName;
  settings.limits.max_body_bytes = body_mib * kMiB;
  settings.transport.client_timeout = std::chrono::milliseconds(timeout_ms);
  RECKV_RETURN_IF_ERROR(CheckSettings(settings));
  const uint64_t memory_bytes =
      memory_mib > 0 ? memory_mib * kMiB : DefaultCallMemoryBytes(settings);
  settings.transport.grpc_buffer_bytes = memory_bytes / 4;
  settings.limits.memory_bytes = memory_bytes - settings.transport.grpc_buffer_bytes;
  return std::optional(std::move(settings));
}

// The usual soft limit of 1,024 files is under the default limit on connections.
void RaiseFileLimit() {
  rlimit files{};
  if (getrlimit(RLIMIT_NOFILE, &files) != 0) return;
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
}

// The ports open first, so that the server is live while its models load.
Status ServeUntilStopped(const ServeSettings& settings, serving::Repository& repository) {
  using serving::Listener;
  JsonModels json_models(repository);
  serving::Service service(repository, json_models.Aliases(), settings.limits);
  RECKV_ASSIGN_OR_RETURN(const auto http, StartHttp(service, settings.transport));
  RECKV_ASSIGN_OR_RETURN(const auto grpc, StartGrpc(service, settings.transport));
  RECKV_ASSIGN_OR_RETURN(const auto http_port, Listener::Open(settings.host, settings.http_port,
                                                              settings.max_connections, *http));
  RECKV_ASSIGN_OR_RETURN(const auto grpc_port, Listener::Open(settings.host, settings.grpc_port,
                                                              settings.max_connections, *grpc));
  const std::future<void> stopped = cli::CatchStopSignal();
  RECKV_RETURN_IF_ERROR(repository.Open());

  cli::StartLog(settings.models.options);
  service.StartAdmitting();
  cli::Log(Formatted("serving on %s:%d, and gRPC on port %d%s", settings.host, http_port->port(),
                     grpc_port->port(),
                     settings.transport.certificate.empty() ? "" : ", with TLS"));
  stopped.wait();
  cli::Log("stopping: finishing the requests that were accepted");
  service.Drain();
  repository.Close();
  return {};
}

Status Serve(cli::Arguments arguments) {
  RECKV_ASSIGN_OR_RETURN(const std::optional<ServeSettings> settings, ParseSettings(arguments));
  if (!settings) return {};
  RaiseFileLimit();
  serving::Repository repository(settings->models);
  RECKV_RETURN_IF_ERROR(ServeUntilStopped(*settings, repository));
  // Every answer is out, and right. A failing disk only makes the next start colder.
  if (const Status flushed = repository.caches().Flush(); !flushed.ok())
    cli::Log("warning: the final flush: " + flushed.message());
  return {};
}

}  // namespace
}  // namespace reckv::tools

int main(int argc, char** argv) {
  return reckv::cli::Main("reckv", argc, argv, reckv::tools::Serve);
}
