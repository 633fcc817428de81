#include <map>
#include <string>

#include "absl/strings/str_cat.h"
#include "base/config/folders.h"
#include "base/text_file.h"
#include "reckv/log.h"
#include "reckv/options.h"
#include "tests/support/status.h"
#include "tests/support/temp_folder.h"
#include "tests/support/utf16.h"

namespace reckv {
namespace {

using testing::HasSubstr;
using testing::Not;
using Settings = std::map<std::string, std::string>;

class ConfigFileTest : public testing::Test {
 protected:
  ConfigFileTest() {
    SetLogSink([this](LogLevel /*level*/, std::string_view line) { log_ += line; });
  }
  ~ConfigFileTest() override { SetLogSink({}); }

  Settings Read(std::string_view content) {
    Settings settings;
    for (const Setting& setting : Must(ReadConfigFile(folder_.Write("c.yml", content)))) {
      settings[setting.name] = setting.text;
    }
    return settings;
  }
  testing::AssertionResult Refuses(std::string_view content, std::string_view message) {
    return Fails(ReadConfigFile(folder_.Write("c.yml", content)), StatusCode::kInvalidArgument,
                 message);
  }

  TempFolder folder_;
  std::string log_;
};

TEST_F(ConfigFileTest, ReadsAFlexKvFileAndReportsWhatHasNoEffect) {
  EXPECT_EQ(Read("cpu_cache_gb: 32\nssd_cache_gb: 1024.0  # One drive.\n"
                 "ssd_cache_dir: /data0/kv/ ; /data1/kv/;\n"
                 "enable_gds: false\nenable_nixl: no\nenable_p2p_cpu: False\nenable_p2p_ssd: 0\n"
                 "enable_3rd_remote: off\nuse_mooncake_store_backend: null\n"
                 "use_hugepage_cpu_buffer: true\nredis_password: hunter2\nlocal_ip:\n"),
            (Settings{{"cpu_cache_gb", "32"},
                      {"ssd_cache_gb", "1024.0"},
                      {"ssd_cache_dir", "/data0/kv/;/data1/kv/"}}));
  EXPECT_THAT(log_, HasSubstr("use_hugepage_cpu_buffer"));
  EXPECT_THAT(log_, HasSubstr("redis_password"));
  EXPECT_THAT(log_, Not(HasSubstr("hunter2")));
}

TEST_F(ConfigFileTest, FlexKvsShapeAndTuningKeysHaveNoEffect) {
  const Settings settings =
      Read(ReadWholeFile(RECKV_TEST_DATA_DIR "/more-shapes/flexkv-with-shape.yml") +
           "iouring_entries: 512\n");
  EXPECT_EQ(settings.at("cpu_cache_gb"), "0.01");
  EXPECT_THAT(log_, testing::AllOf(HasSubstr("num_kv_heads"), HasSubstr("iouring_entries")));
}

TEST(FoldersTest, HomeAndVariablesAreExpandedAndAUrlIsRefused) {
  setenv("HOME", "/home/me", 1);
  setenv("RECKV_TEST_DISK", "/disk", 1);
  EXPECT_EQ(Must(ExpandFolders("~/kv;${RECKV_TEST_DISK}/a~b")), "/home/me/kv;/disk/a~b");
  EXPECT_TRUE(Fails(ExpandFolders("$HOME/kv"), kInvalid, "${NAME}"));
  EXPECT_TRUE(Fails(ExpandFolders("~no-such-user/kv"), kInvalid, "no such user"));
  EXPECT_TRUE(Fails(ExpandFolders("${RECKV_TEST_UNSET}/kv"), kInvalid, "RECKV_TEST_UNSET"));
  EXPECT_TRUE(Fails(Options{.ssd_cache_gb = 1, .ssd_cache_dir = "s3://bucket/kv"}.Validate(),
                    kInvalid, "URL"));
}

TEST_F(ConfigFileTest, EveryWayOfSavingGivesTheSameSettings) {
  const std::string yaml = "cpu_cache_gb: 0\r\nssd_cache_dir:\r\n  - /a\r\n  - /b";
  const std::string json =
      "{\n\t\"cpu_cache_gb\":0,\n\t\"ssd_cache_dir\":\t[\"\\/a\", \"/b\"]\n}\n";
  for (const std::string& content :
       {yaml, json, "\xEF\xBB\xBF" + yaml, "\xFF\xFE" + AsciiToUtf16(json),
        "\xFF\xFE" + AsciiToUtf16(yaml), "---\n" + yaml + "\n...\n",
        "# Caf\xE9\n" + yaml + "\n---\n"}) {
    EXPECT_EQ(Read(content), (Settings{{"cpu_cache_gb", "0"}, {"ssd_cache_dir", "/a;/b"}}));
  }
}

TEST_F(ConfigFileTest, EmptyFileSetsNothing) {
  for (const char* content : {"", "# Nothing yet.\n", "{}"}) EXPECT_EQ(Read(content), Settings());
}

TEST_F(ConfigFileTest, RefusesMissingFeaturesByName) {
  for (const std::string key : {"enable_gds", "enable_nixl", "enable_p2p_cpu", "enable_p2p_ssd",
                                "enable_3rd_remote", "use_mooncake_store_backend"}) {
    EXPECT_TRUE(Refuses(key + ": true", key + " is true"));
  }
  EXPECT_TRUE(Refuses("enable_gds: [false]", "enable_gds is a list"));
}

TEST_F(ConfigFileTest, ErrorsNameFileLineAndCause) {
  EXPECT_TRUE(Refuses("threads: 1\ncpu_cach_gb: 2",
                      "c.yml: line 2: unknown key \"cpu_cach_gb\"; did you mean cpu_cache_gb?"));
  EXPECT_TRUE(Refuses("cpu_cache_gb: lots", "line 1: cpu_cache_gb is \"lots\""));
  EXPECT_TRUE(Refuses("cpu_cache_gb:", "cpu_cache_gb is \"\""));
  EXPECT_TRUE(Refuses("device: [cpu]", "device is a list"));
  EXPECT_TRUE(Refuses("ssd_cache_dir: [[a]]", "ssd_cache_dir is nested"));
  EXPECT_TRUE(Refuses(R"({"threads": 1, "threads": 2})", "already set on line 1"));
  EXPECT_TRUE(Refuses("{\"threads\": 1", "line 1: "));
  EXPECT_TRUE(
      Refuses("#\nthreads:\xC2\xA0"
              "1\ndevice: cpu",
              "line 2: a no-break space"));
  EXPECT_TRUE(Refuses("threads=1", "not keys with values"));
  EXPECT_TRUE(Refuses("threads: 1\n---\nthreads: 2", "line 3: more follows"));
  EXPECT_TRUE(Refuses("{\"threads\": 1},", "more follows"));
  EXPECT_TRUE(Refuses(std::string("thr\0\0eads", 9), "not text"));
  EXPECT_TRUE(Fails(ReadConfigFile(folder_.path()), StatusCode::kInvalidArgument, "cannot read"));
  EXPECT_TRUE(Fails(ReadConfigFile(folder_.path() / "no"), StatusCode::kInvalidArgument, "/no: "));
}

TEST_F(ConfigFileTest, LimitsSizeNestingAndAliases) {
  EXPECT_TRUE(Refuses(std::string(200000, '#'), "over the limit of 128 KiB"));
  EXPECT_TRUE(Refuses("local_a: " + std::string(100000, '['), "nested deeper"));
  EXPECT_TRUE(Refuses("local_a: &a [*a]", "contains itself"));

  std::string laughs = "local_0: &a0 " + std::string(1000, 'x') + "\n";
  for (int i = 1; i < 60; ++i) {
    absl::StrAppend(&laughs, "local_", i, ": &a", i, " [*a", i - 1, ", *a", i - 1, "]\n");
  }
  EXPECT_EQ(Read(laughs + "model_version: *a0").at("model_version").size(), 1000);
  EXPECT_TRUE(Refuses(laughs + "ssd_cache_dir: *a59", "nested"));
  laughs += "ssd_cache_dir:\n";
  for (int i = 0; i < 5000; ++i) laughs += "- *a0\n";
  EXPECT_TRUE(Refuses(laughs, "at most 16384 bytes"));
}

TEST(TextDecoderTest, DecodesWhereverThePiecesBreak) {
  const std::string text = "a\xC3\xA9\xE2\x82\xAC\xF0\x9F\x8E\xAC";
  for (const std::string& saved :
       {text, std::string("\xFF\xFE\x61\0\xE9\0\xAC\x20\x3C\xD8\xAC\xDF", 12),
        std::string("\xFE\xFF\0\x61\0\xE9\x20\xAC\xD8\x3C\xDF\xAC", 12)}) {
    TextDecoder decoder;
    std::string decoded;
    for (const char& byte : saved) decoded += Must(decoder.Decode({&byte, 1}));
    EXPECT_EQ(decoded.append(Must(decoder.Decode(""))), text);
  }
}

TEST_F(ConfigFileTest, RefusesUtf16ThatIsUnmarkedOrDamaged) {
  const std::string wide = AsciiToUtf16("page_size: 8\n");
  EXPECT_TRUE(Refuses(wide, "UTF-16 without a byte-order mark"));
  EXPECT_TRUE(Refuses("\xFF\xFE" + wide + "\n", "cut short"));
  EXPECT_TRUE(Refuses("\xFF\xFE\x01\xDC" + wide, "damaged"));
}

}  // namespace
}  // namespace reckv
