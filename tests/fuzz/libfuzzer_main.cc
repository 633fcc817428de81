// reckv_fuzz NAME CORPUS_FOLDER [libFuzzer's flags]
#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "reckv/log.h"
#include "tests/fuzz/fuzzers.h"

namespace {
const reckv::Fuzzer* chosen = nullptr;
}  // namespace

extern "C" int LLVMFuzzerInitialize(int* argc, char*** argv) {
  const std::span<const reckv::Fuzzer> fuzzers = reckv::Fuzzers();
  const std::string_view name = *argc > 2 ? (*argv)[1] : "";
  const auto found = std::ranges::find(fuzzers, name, &reckv::Fuzzer::name);
  if (found == fuzzers.end()) {
    std::string names;
    for (const reckv::Fuzzer& fuzzer : fuzzers) names.append(" ").append(fuzzer.name);
    std::fprintf(stderr, "usage: reckv_fuzz NAME CORPUS_FOLDER [-max_total_time=N]\nnames:%s\n",
                 names.c_str());
    std::exit(2);
  }
  chosen = &*found;
  if (const std::filesystem::path corpus = (*argv)[2]; !exists(corpus)) {
    create_directories(corpus);
    std::ofstream(corpus / "seed", std::ios::binary) << chosen->seed();
  }
  reckv::SetLogSink([](reckv::LogLevel, std::string_view) {});
  (*argv)[1] = (*argv)[0];
  ++*argv;
  --*argc;
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  chosen->run({reinterpret_cast<const char*>(data), size});
  return 0;
}
