// `reckv serve`: start-up in order, and a clean end.
#include <sys/resource.h>

#include <csignal>
#include <string>
#include <thread>

#include "base/log.h"
#include "base/status.h"
#include "cli/serve/json_models.h"
#include "cli/serve/settings.h"
#include "serving/server/listener.h"

namespace reckv::tools {
namespace {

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
  const auto http = StartHttp(service, settings.transport);
  RECKV_ASSIGN_OR_RETURN(const auto grpc, StartGrpc(service, settings.transport));
  RECKV_ASSIGN_OR_RETURN(const auto http_port, Listener::Open(settings.host, settings.http_port,
                                                              settings.max_connections, *http));
  std::future<int> stopped = cli::CatchStopSignal();
  // After a quick restart a proxy may still take this server for ready. It repeats a gRPC call
  // whose connection is refused, but not one that is answered UNAVAILABLE, so it gets a second to
  // notice.
  std::shared_future<Result<std::unique_ptr<Listener>>> grpc_port;
  std::promise<void> admitting;  // An early return breaks it, which ends the wait too.
  grpc_port = std::async(std::launch::async, [&, admits = admitting.get_future()] {
    admits.wait_for(std::chrono::seconds(1));
    return Listener::Open(settings.host, settings.grpc_port, settings.max_connections, *grpc);
  });

  std::string waiting_for;
  const auto wait_for_model = [&](const Status& missing, Duration pause) -> Result<bool> {
    if (!settings.wait_for_model) return missing;
    RECKV_RETURN_IF_ERROR(grpc_port.get().status());
    cli::StartLog();
    if (std::exchange(waiting_for, missing.message()) != missing.message())
      LogInfo("waiting for a model, with HTTP on port %d: %s", http_port->port(), waiting_for);
    return stopped.wait_for(pause) == std::future_status::timeout;
  };
  RECKV_ASSIGN_OR_RETURN(const bool opened, repository.Open(wait_for_model));
  // No proxy has to notice the end of a server that was never ready.
  if (!opened || stopped.wait_for(Duration()) == std::future_status::ready) {
    repository.Close();
    return {};
  }

  service.StartAdmitting();
  admitting.set_value();
  RECKV_RETURN_IF_ERROR(grpc_port.get().status());
  cli::StartLog(settings.models.options);
  LogInfo("serving on %s:%d, and gRPC on port %d%s", settings.host, http_port->port(),
          (*grpc_port.get())->port(), settings.transport.tls ? ", with TLS" : "");
  // Whoever presses Ctrl-C has no proxy to wait for.
  if (stopped.get() != SIGINT && settings.drain_s > 0) {
    service.BeginLeaving();
    LogInfo("no longer ready, but serving for %g s more (--drain-s)", settings.drain_s);
    std::this_thread::sleep_for(FromSeconds(settings.drain_s));
  }
  LogInfo("stopping: finishing the requests that were accepted");
  service.Drain();
  repository.Close();
  return {};
}

Status Serve(cli::Arguments arguments) {
  cli::StampLog();
  RECKV_ASSIGN_OR_RETURN(const auto settings, ParseServeSettings(arguments));
  if (!settings) return {};
  RaiseFileLimit();
  serving::Repository repository(settings->models);
  RECKV_RETURN_IF_ERROR(ServeUntilStopped(*settings, repository));
  // Every answer is out, and right. A failing disk only makes the next start colder.
  if (const Status flushed = repository.Flush(); !flushed.ok())
    LogWarning("the final flush: %s", flushed.message());
  return {};
}

}  // namespace
}  // namespace reckv::tools

int main(int argc, char** argv) {
  return reckv::cli::Main("reckv", argc, argv, reckv::tools::Serve);
}
