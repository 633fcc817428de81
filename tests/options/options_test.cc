#include "reckv/options.h"

#include <array>
#include <limits>
#include <string>

#include "base/config/nearest_name.h"
#include "base/quote.h"
#include "tests/support/status.h"
#include "tests/support/temp_folder.h"

namespace reckv {
namespace {

using testing::HasSubstr;

TEST(OptionsTest, DefaultsAreValid) { EXPECT_OK(Options().Validate()); }

TEST(OptionsTest, SetsEveryKindOfField) {
  Options options;
  ASSERT_OK(options.Set("device", "cuda:0,1"));
  ASSERT_OK(options.Set("cuda_graphs", "Off"));
  ASSERT_OK(options.Set("cpu_cache_gb", "0.25"));
  ASSERT_OK(options.Set("page_size", "16.0"));
  ASSERT_OK(options.Set("prefix_cache_min_tokens", "0"));
  EXPECT_EQ(options.device, "cuda:0,1");
  EXPECT_FALSE(options.cuda_graphs);
  EXPECT_EQ(options.cpu_cache_gb, 0.25);
  EXPECT_EQ(options.page_size, 16);
  EXPECT_EQ(options.prefix_cache_min_tokens, 0);
}

TEST(OptionsTest, WordsNameTheirEnumerators) {
  const auto with = [](std::string_view name, std::string_view text) {
    Options options;
    EXPECT_OK(options.Set(name, text));
    return options;
  };
  EXPECT_EQ(with("io_engine", "auto").io_engine, IoEngineKind::kAuto);
  EXPECT_EQ(with("io_engine", "io_uring").io_engine, IoEngineKind::kIoUring);
  EXPECT_EQ(with("io_engine", "THREADS").io_engine, IoEngineKind::kThreads);
  EXPECT_EQ(with("restore", "load").restore, Restore::kLoad);
  EXPECT_EQ(with("ssd_admission", "all").ssd_admission, SsdAdmission::kAll);
  EXPECT_EQ(with("ssd_admission", "returning").ssd_admission, SsdAdmission::kReturning);
}

TEST(OptionsTest, RefusalNamesOptionAndValueAndChangesNothing) {
  const std::pair<std::string, std::string> kBad[] = {
      {"cpu_cache_gb", "-1"},   {"cpu_cache_gb", "nan"}, {"cpu_cache_gb", "inf"},
      {"cpu_cache_gb", "1e30"}, {"cpu_cache_gb", "4GB"}, {"cpu_cache_gb", "1,5"},
      {"cpu_cache_gb", ""},     {"page_size", "0"},      {"page_size", "1.5"},
      {"page_size", "nan"},     {"threads", "-1"},       {"threads", "99999999999999999999"},
      {"cuda_graphs", "maybe"}, {"io_engine", "aio"},    {"cache_namespace", "a\nb"}};
  for (const auto& [name, text] : kBad) {
    Options options;
    EXPECT_TRUE(Fails(options.Set(name, text), kInvalid, name + " is " + Quote(text) + "; give "));
    EXPECT_OK(options.Validate());
  }
}

TEST(OptionsTest, UnknownNameGetsTheNearest) {
  EXPECT_TRUE(Fails(Options().Set("cpu-cache-GiB", "1"), kInvalid, "did you mean cpu_cache_gb?"));
}

TEST(OptionsTest, ValidateChecksFieldsSetDirectly) {
  using Limits = std::numeric_limits<double>;
  for (const double size : {-0.5, 1e18, Limits::quiet_NaN(), Limits::infinity()}) {
    EXPECT_TRUE(Fails(Options{.gpu_cache_gb = size}.Validate(), kInvalid, "gpu_cache_gb is "));
  }
  EXPECT_OK(Options{.audit_share = 1}.Validate());
  EXPECT_TRUE(Fails(Options{.audit_share = 1 + Limits::epsilon()}.Validate(), kInvalid, "a share"));
  EXPECT_TRUE(Fails(Options{.page_size = -3}.Validate(), kInvalid, "page_size is -3"));
  EXPECT_TRUE(Fails(Options{.io_engine = IoEngineKind{9}}.Validate(), kInvalid, "io_engine"));
}

TEST(OptionsTest, SsdTierNeedsAFolder) {
  Options options{.ssd_cache_gb = 1};
  EXPECT_TRUE(Fails(options.Validate(), kInvalid, "ssd_cache_dir names no folder"));
  options.ssd_cache_dir = " ; ";
  EXPECT_TRUE(Fails(options.Validate(), kInvalid, "ssd_cache_dir names no folder"));
  options.ssd_cache_dir = "/mnt/a;/mnt/b";
  EXPECT_OK(options.Validate());
}

TEST(OptionsTest, EachIsDescribedWithItsValueAndDocumented) {
  const std::string page = ReadWholeFile(RECKV_OPTIONS_PAGE);
  std::map<std::string_view, decltype(OptionInfo::value)> values;
  for (const OptionInfo& option : DescribeOptions({.threads = 3, .cpu_cache_gb = 0})) {
    values[option.name] = option.value;
    EXPECT_THAT(page, HasSubstr("| `" + std::string(option.name) + "` |"));
  }
  EXPECT_EQ(std::get<int64_t>(values["threads"]), 3);
  EXPECT_EQ(std::get<double>(values["cpu_cache_gb"]), 0);
  EXPECT_EQ(std::get<std::string>(values["io_engine"]), "auto");
  EXPECT_TRUE(std::get<bool>(values["cuda_graphs"]));
}

TEST(NearestNameTest, SuggestsASlipAndOtherwiseLists) {
  constexpr auto kKnown = std::to_array<std::string_view>({"user", "items", "actions"});
  EXPECT_EQ(SuggestName("itmes", kKnown), "did you mean items?");
  EXPECT_EQ(SuggestName("weather", kKnown), "use user, items or actions");
}

TEST(QuoteTest, GivesOneShortLineOfAscii) {
  EXPECT_EQ(Quote("a\n\"\xff"), R"("a\n\"\xff")");
  EXPECT_LT(Quote(std::string(100000, 'x')).size(), 100);
}

}  // namespace
}  // namespace reckv
