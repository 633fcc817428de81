#include "cli/serve/settings.h"

#include <algorithm>

#include "base/machine.h"
#include "base/quote.h"
#include "base/status.h"
#include "base/units.h"
#include "cli/commands/ranking_keys.h"
#include "cli/option_flags.h"
#include "cli/serve/json_models.h"
#include "device/device_choice.h"

namespace reckv::tools {
namespace {

// The name that NVIDIA's client asks for.
constexpr const char* kDefaultModelName = "hstu_model";
// A library's caller may want every answer, however late. A server's client has long gone.
constexpr int kDefaultMaxQueueMs = 5000;
constexpr int kMinCallMemoryMiB = 32;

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
  if (settings.tls_cert.empty() != settings.tls_key.empty())
    return InvalidArgument("--tls-cert and --tls-key go together; give both or neither");
  RECKV_RETURN_IF_ERROR(models.options.Validate());
  // No model would ever load on a wrong device, so the server would wait for good.
  return settings.wait_for_model ? ChooseDevice(models.options.device).status() : Status();
}

// Enough for the largest legal request, unless the machine is too small for that.
uint64_t DefaultCallMemoryBytes(const ServeSettings& settings) {
  const uint64_t wanted = std::max<uint64_t>(2 * kGiB, 64 * settings.limits.max_body_bytes);
  const uint64_t available = AvailableMemoryBytes();
  const uint64_t left =
      available - std::min(available, FromGiB(settings.models.options.cpu_cache_gb));
  return std::clamp<uint64_t>(left / 4, kMinCallMemoryMiB * kMiB, wanted);
}

}  // namespace

Result<std::optional<ServeSettings>> ParseServeSettings(cli::Arguments arguments) {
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
       {"--wait-for-model", "", "Stay live and not ready until there is a model that loads",
        cli::StoreSwitch(settings.wait_for_model)},
       {"--rollout-s", "N",
        "The longest that an old version answers while a new one warms; 0 switches at once [300]",
        [&](const std::string& text) { return option_flags.Set("rollout_s", text); }},
       {"--no-cache", "", "Open no cache, and compute every history",
        cli::StoreSwitch(models.no_cache)},
       {"--forget-file", "FILE", "User ids, one a line, to erase at start and as they are appended",
        cli::StoreText(models.forget_file)},
       {"--slow-ms", "N", "Log the calls that take longer, with their timings",
        [&](const std::string& text) {
          return cli::StoreNumber(settings.limits.slow_ms.emplace(), 0.0, 3.6e6)(text);
        }},
       {"--drain-s", "N", "After SIGTERM, serve so long while not ready, for proxies to notice [2]",
        cli::StoreNumber(settings.drain_s, 0.0, 3600.0)},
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
       {"--tls-cert", "FILE",
        "A certificate chain in PEM, for TLS on both ports; reread when renewed",
        cli::StoreText(settings.tls_cert)},
       {"--tls-key", "FILE", "Its private key, in PEM", cli::StoreText(settings.tls_key)}}};
  AddRankingFlags(models.ranking_defaults, command);
  option_flags.AddTo(command);
  RECKV_ASSIGN_OR_RETURN(const bool go_on, cli::ParseFlags(command, arguments));
  if (!go_on) return std::optional<ServeSettings>();

  // Either flag beats both keys.
  if (!models.model_dir.empty() || !models.repositories.empty())
    command.given.insert({"--model-dir", "--model-repository"});
  RECKV_ASSIGN_OR_RETURN(const cli::ChosenOptions chosen, option_flags.Resolve(&command));
  models.options = chosen.options;
  if (!chosen.given.contains("max_queue_ms")) models.options.max_queue_ms = kDefaultMaxQueueMs;
  if (!models.model_dir.empty() && models.model_name.empty()) models.model_name = kDefaultModelName;
  settings.limits.max_body_bytes = body_mib * kMiB;
  settings.transport.client_timeout = std::chrono::milliseconds(timeout_ms);
  RECKV_RETURN_IF_ERROR(CheckSettings(settings));
  if (!settings.tls_cert.empty()) {
    RECKV_ASSIGN_OR_RETURN(settings.transport.tls,
                           serving::TlsFiles::Open(settings.tls_cert, settings.tls_key));
  }
  const uint64_t memory_bytes =
      memory_mib > 0 ? memory_mib * kMiB : DefaultCallMemoryBytes(settings);
  settings.transport.grpc_buffer_bytes = memory_bytes / 4;
  settings.limits.memory_bytes = memory_bytes - settings.transport.grpc_buffer_bytes;
  return std::optional(std::move(settings));
}

}  // namespace reckv::tools
