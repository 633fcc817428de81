#include "serving/server/erasure/forget_file.h"

#include <gmock/gmock.h>

#include <algorithm>

#include "reckv/log.h"
#include "serving/server/erasure/folder_marks.h"
#include "tests/support/status.h"
#include "tests/support/temp_folder.h"
#include "tests/support/utf16.h"

namespace reckv::serving {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using Users = std::vector<UserId>;

class ForgetFileTest : public testing::Test {
 protected:
  ForgetFileTest() {
    SetLogSink([this](LogLevel, std::string_view line) { log.append(line).push_back('\n'); });
  }
  ~ForgetFileTest() override { SetLogSink(nullptr); }

  // Rewrites the file in place, and gives the requests that are new. The time that passes makes up
  // for a file system whose clock has not ticked.
  Users Change(std::string_view text, int polls = 2) {
    const std::shared_ptr<const ForgetList> before = file.list();
    folder.Write("list", text);
    for (int poll = 0; poll < polls; ++poll) Must(file.Poll(now += std::chrono::seconds(2)));
    return NewRequests(*before, *file.list());
  }

  TempFolder folder;
  ForgetFile file{folder.path() / "list"};
  Time now;
  std::string log;
};

TEST_F(ForgetFileTest, ReadsIdsAsPeopleSaveThem) {
  for (const std::string& text : std::vector<std::string>{
           "7\n-1\n", "7\r\n18446744073709551615", "7\r-1\r", "\n 007\t\n\n-1 \n\n",
           "\xEF\xBB\xBFUser ID,\r\n\"7\",\r\n'-1';\r\n", "# May\n+7  # a ticket\n-1\n",
           "\xFF\xFE" + AsciiToUtf16("user_id\r\n7\r\n-1\r\n")}) {
    Change("");
    EXPECT_THAT(Change(text), ElementsAre(7, -1)) << text;
    EXPECT_EQ(file.bad_lines(), 0) << text;
  }
}

TEST_F(ForgetFileTest, LinesThatAreNoIdAreCountedAndLoggedOnce) {
  const std::string text = "ann\r\n1.23457E+11\n5.0\n1,234\n18446744073709551616\n0x10\n" +
                           std::string("8\0\n", 3) + "-9223372036854775809\n7\n-";
  EXPECT_THAT(Change(text), ElementsAre(7));
  EXPECT_EQ(file.bad_lines(), 9);
  EXPECT_THAT(log, HasSubstr("line 2 of"));
  EXPECT_THAT(log, HasSubstr("4 more lines"));
  EXPECT_THAT(Change(text + "3\n"), ElementsAre(-3));
  EXPECT_EQ(file.bad_lines(), 8);
  EXPECT_EQ(std::ranges::count(log, '\n'), 6);
}

TEST_F(ForgetFileTest, OnlyAddedLinesAreNewUnlessOthersHaveGone) {
  EXPECT_THAT(Change("1\n12"), ElementsAre(1, 12));
  EXPECT_THAT(Change("1\n123\n12"), ElementsAre(123, 12));
  EXPECT_THAT(Change("1\n123\n12\n"), IsEmpty());
  EXPECT_THAT(Change("1\n123\n12\n1\n"), ElementsAre(1));
  EXPECT_THAT(Change("0\r\n1\r\n5\r\n123\r\n12\r\n1\r\n"), ElementsAre(0, 5));
  EXPECT_THAT(Change("1\n2\n"), ElementsAre(1, 2));
  EXPECT_THAT(Change("2\n1\n"), ElementsAre(2, 1));
  EXPECT_THAT(Change("3\n1\n4\n"), ElementsAre(3, 1, 4));
  EXPECT_THAT(Change(""), IsEmpty());
}

TEST_F(ForgetFileTest, AFileThatIsSeenHalfRewrittenErasesNobodyAgain) {
  EXPECT_THAT(Change("1\n234\n5\n"), ElementsAre(1, 234, 5));
  for (const char* const part : {"", "1\n2", "1\n234\n"}) {
    EXPECT_THAT(Change(part, /*polls=*/1), IsEmpty());
    EXPECT_TRUE(file.is_cut_short());
  }
  EXPECT_THAT(Change("1\n234\n5\n6\n", /*polls=*/1), ElementsAre(6));
  EXPECT_THAT(Change("1\n234\n5\n7\n"), ElementsAre(1, 234, 5, 7));
  EXPECT_THAT(Change("1\n"), ElementsAre(1));
  EXPECT_FALSE(file.is_cut_short());
}

TEST(ForgetMarkTest, StandsOnlyForTheStartOfItsOwnList) {
  const std::string mark = MarkOf(Users{7, -1});
  EXPECT_EQ(mark, "v1 2 80ff472376abd497c12e34e6f6848beb");
  EXPECT_EQ(MarkedEntries(mark, Users{7, -1, 7}), 2);
  EXPECT_EQ(MarkedEntries(mark, Users{7}), 0);
  EXPECT_EQ(MarkedEntries(mark, Users{-1, 7}), 0);
  for (size_t i = 0; i < mark.size(); ++i) {
    std::string damaged = mark;
    damaged[i] ^= 1;
    EXPECT_EQ(MarkedEntries(damaged, Users{7, -1, 7}), 0);
    EXPECT_EQ(MarkedEntries(mark.substr(0, i), Users{7, -1, 7}), 0);
  }
}

TEST(ForgetMarkTest, FoldersVouchForTheLeastThatAnyWithBlocksHasApplied) {
  const TempFolder first;
  const TempFolder second;
  const std::vector<std::string> both = {first.path(), second.path()};
  const Users users = {7, 8, 9};
  const auto applied = [&] {
    const AppliedEntries entries = ReadFolderMarks(both, users);
    return std::pair<int, int>(entries.scrubbed, entries.swept);
  };
  EXPECT_EQ(applied(), std::pair(3, 3));
  ASSERT_OK(WriteFolderMarks({both.data(), 1}, {MarkOf(users), MarkOf(Users{7})}));
  EXPECT_EQ(applied(), std::pair(3, 1));
  second.Write("reckv.data", "");
  EXPECT_EQ(applied(), std::pair(0, 0));
  ASSERT_OK(WriteFolderMarks(both, {MarkOf(Users{7, 8}), FolderMarks::kSettled}));
  EXPECT_EQ(applied(), std::pair(2, 3));
}

}  // namespace
}  // namespace reckv::serving
