// Runs the fused attention kernels as nvcc compiled them into the library, inline PTX and all.
#include <filesystem>
#include <fstream>
#include <memory>
#include <regex>
#include <sstream>

#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "tests/cuda/attention_reference.h"
#include "tests/cuda/models.h"
#include "tests/cuda/ptx/kernel.h"
#include "tests/cuda/sim/simulator.h"
#include "tests/cuda/targets.h"
#include "tests/support/hstu_variants.h"

namespace reckv::cuda {
namespace {

using Kernels = std::map<std::string, std::string>;

// One for each architecture.
std::vector<std::string> PtxFiles() {
  std::vector<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator(RECKV_PTX_DIR)) {
    if (entry.path().extension() == ".ptx") names.push_back(entry.path().filename());
  }
  std::ranges::sort(names);
  return names;
}

Kernels FusedKernels(const std::string& file) {
  std::ostringstream text;
  text << std::ifstream(std::filesystem::path(RECKV_PTX_DIR) / file).rdbuf();
  Kernels kernels = ptx::SplitKernels(text.str());
  std::erase_if(kernels,
                [](const auto& kernel) { return kernel.first.find("Fused") == std::string::npos; });
  return kernels;
}

std::string KernelFor(const Kernels& kernels, const Dimensions& dims, bool plain) {
  const char* const narrow = dims.dtype == DType::kBf16 ? "Bf16E" : "Fp16E";
  const std::string mangled = absl::StrFormat(
      "%sLi%dENS0_%s", dims.dtype == DType::kFp32 ? "If" : narrow,
      FusedAttention(dims)->partials.head_stride, plain ? "13WithoutBiases" : "10WithBiases");
  for (const auto& [name, text] : kernels) {
    if (name.find(mangled) != std::string::npos) return text;
  }
  throw std::runtime_error("the PTX has no kernel " + mangled);
}

class Ptx : public TargetTest {
 protected:
  void SetUp() override {
    TargetTest::SetUp();
    sim::Reset({.multiprocessors = 2});
  }

  // From now on, `text` runs in place of whichever fused kernel is launched.
  void Interpret(const std::string& text) {
    const auto kernel = std::make_shared<ptx::Kernel>(Must(ptx::Kernel::Parse(text)));
    sim::SubstituteKernels([this,
                            kernel](const sim::KernelLaunch& launch) -> std::function<void()> {
      if (launch.argument_type != typeid(AttentionArgs) || launch.grid_rows > 1) return nullptr;
      return
          [this, kernel, argument = std::vector(launch.argument.begin(), launch.argument.end())] {
            ++threads_interpreted_;
            kernel->Run(argument);
          };
    });
  }

  // Two tiles of queries and three of keys, all ragged, with the causal edge across two of them.
  static AttentionCase CaseFor(const Dimensions& dims, bool plain) {
    AttentionCase c(dims, 24, 150, 70, 9);
    return plain ? c : c.AddBiases(/*window_tokens=*/100);
  }

  int64_t threads_interpreted_ = 0;
};

class EachPtx : public Ptx, public testing::WithParamInterface<std::string> {};

TEST_P(EachPtx, EveryFusedKernelMatchesFloat64) {
  const Kernels kernels = FusedKernels(GetParam());
  size_t tested = 0;
  for (const DType dtype : {DType::kBf16, DType::kFp16, DType::kFp32}) {
    for (const int head_dim : {25, 64, 96, 256}) {
      for (const bool plain : {true, false}) {
        const Dimensions dims = Heads(dtype, head_dim < 96 ? 2 : 1, head_dim);
        Interpret(KernelFor(kernels, dims, plain));
        EXPECT_TRUE(MatchesFloat64(CaseFor(dims, plain), /*fused=*/true, /*blocks=*/5))
            << "dtype " << static_cast<int>(dtype) << ", d " << head_dim << ", plain " << plain;
        EXPECT_GT(std::exchange(threads_interpreted_, 0), 0);
        ++tested;
      }
    }
  }
  EXPECT_EQ(tested, kernels.size());
}

INSTANTIATE_TEST_SUITE_P(Files, EachPtx, testing::ValuesIn(PtxFiles()), [](const auto& file) {
  return absl::StrReplaceAll(file.param, {{".", "_"}});
});

TEST_F(Ptx, FurtherAttemptsMendWhatTensorCoresSpoil) {
  const Kernels kernels = FusedKernels(PtxFiles().back());
  for (const DType dtype : {DType::kBf16, DType::kFp16}) {
    for (const bool plain : {true, false}) {
      const Dimensions dims = Heads(dtype, 1, 32);
      Interpret(KernelFor(kernels, dims, plain));
      const AttentionCase c = WithHugeWeights(CaseFor(dims, plain));
      EXPECT_TRUE(MatchesFloat64(c, /*fused=*/true, /*blocks=*/2));
      EXPECT_TRUE(SpoilsOnlyDependents(c, /*fused=*/true, /*blocks=*/2, /*key=*/120, kPartV, NAN));
    }
  }
  EXPECT_GT(threads_interpreted_, 0);
}

TEST_F(Ptx, EachModelVariantMatchesFloat64) {
  const Kernels kernels = FusedKernels(PtxFiles().back());
  for (const Variant& variant : Variants()) {
    SCOPED_TRACE(variant);
    // Random weights of format 2 have a bias by distance.
    Interpret(KernelFor(kernels, Heads(DType::kFp16, 2, 32), /*plain=*/false));
    CheckedModel model(variant.Of(SmallModelConfig(DType::kFp16, 16, 2, 32)), TinyOptions("cuda"));
    threads_interpreted_ = 0;
    model.Check({model.MakeRequest(41, 3), model.MakeRequest(2, 2)});
    EXPECT_GT(threads_interpreted_, 0);
  }
}

TEST_F(Ptx, AWindowAloneTakesTheKernelWithoutBiases) {
  const Dimensions dims = Heads(DType::kBf16, 1, 32);
  EXPECT_FALSE(Scoring{.window = 100}.biased());
  Interpret(KernelFor(FusedKernels(PtxFiles().back()), dims, /*plain=*/true));
  AttentionCase c = CaseFor(dims, /*plain=*/true);
  c.window = 100;
  EXPECT_TRUE(MatchesFloat64(c, /*fused=*/true, /*blocks=*/2));
  EXPECT_GT(threads_interpreted_, 0);
}

TEST_F(Ptx, ATimeBiasTakesOneGlobalLoadForEachScore) {
  constexpr int kHistory = 512;
  const Dimensions dims = Heads(DType::kBf16, 1, 32);
  Interpret(KernelFor(FusedKernels(PtxFiles().back()), dims, /*plain=*/false));
  const auto loads_per_score = [&](int new_tokens, int candidates) {
    AttentionCase c(dims, 32, kHistory, new_tokens, candidates);
    c.AddBiases(/*window_tokens=*/0).bucket_bounds = {1, 4, 16, 64, 256, 1024};
    ptx::global_loads = 0;
    EXPECT_TRUE(MatchesFloat64(c, /*fused=*/true, /*blocks=*/1));
    const double loads =
        static_cast<double>(ptx::global_loads) / (kHistory * (new_tokens + candidates));
    std::printf("%d history rows and %d candidates: %.2f loads a score\n", new_tokens, candidates,
                loads);
    return loads;
  };
  // The page table and the notes of each step add a little.
  EXPECT_NEAR(loads_per_score(64, 0), 1, 0.4);
  EXPECT_LT(loads_per_score(0, 64), 0.4);
}

TEST_F(Ptx, MistakesInTheInlinePtxAreCaught) {
  const std::pair<const char*, const char*> mistakes[] = {
      {R"(\.trans)", ""},
      {R"((x2\.f32 \S+) (%\w+), (%\w+);)", "$1 $3, $2;"},                   // A pair's halves.
      {R"((\}, \{%r\d+), (%r\d+), (%r\d+), (%r\d+\}))", "$1, $3, $2, $4"},  // Two of A.
      {R"(\{(%r\d+), (%r\d+)\}, \{)", "{$2, $1}, {"},                       // Those of B.
      {R"(setp\.eq\.u32 absent)", "setp.lt.u32 absent"},  // No zeros for absent rows.
      {R"(f32\.bf16\.bf16)", "f32.f16.f16"}};
  const Dimensions dims = Heads(DType::kBf16, 2, 64);
  const std::string right = KernelFor(FusedKernels(PtxFiles().back()), dims, /*plain=*/true);
  for (const auto& [pattern, replacement] : mistakes) {
    Interpret(std::regex_replace(right, std::regex(pattern), replacement));
    EXPECT_FALSE(MatchesFloat64(CaseFor(dims, true), /*fused=*/true, /*blocks=*/5)) << pattern;
  }
}

TEST_F(Ptx, WhatIsUnknownIsRefused) {
  for (const char* line : {"wgmma.fence.sync.aligned;\n", "add.sat.s32 %r1, %r2, %r3;\n",
                           "mov.u32 %r1, %laneid;\n", ".local .b8 depot[8];\n"}) {
    EXPECT_TRUE(Fails(ptx::Kernel::Parse(line), StatusCode::kInvalidArgument, "unknown"));
  }
}

}  // namespace
}  // namespace reckv::cuda
