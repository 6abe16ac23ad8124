#include "common/names.h"

#include <filesystem>
#include <string>
#include <utility>
#include <vector>

#include "common/limits.h"
#include "common/local_user.h"
#include "common/text.h"
#include "gtest/gtest.h"
#include "tests/support/checks.h"

namespace ckptd {
namespace {

TEST(UrlTest, ReadsEveryForm) {
  for (const auto& [text, expected] : std::vector<std::pair<std::string, std::string>>{
           {"ckpt://store", "ckpt://store:7470"},
           {"ckpt://store/", "ckpt://store:7470"},
           {"CKPT://store:1/team/llama/", "ckpt://store:1/team/llama"},
           {"ckpt://a, b:1,[::1],a/r", "ckpt://a:7470,b:1,[::1]:7470/r"},
           {" ckpt://[::1]:9/a@007\r\n", "ckpt://[::1]:9/a@7"},
           {"ckpt://h/模型@9223372036854775807", "ckpt://h:7470/模型@9223372036854775807"}}) {
    EXPECT_EQ(test::Must(ParseUrl(text)).ToString(), expected);
  }
}

TEST(UrlTest, TakesAFolder) {
  const std::string here = std::filesystem::current_path();
  for (const auto& [text, expected] : std::vector<std::pair<std::string, std::string>>{
           {"/a//b/./c/\r\n", "/a/b/c"},
           {"./a b,c@007", here + "/a b,c@7"},
           {"../a", here + "/../a"},
           {".@3", here + "@3"},
           {"/lr@5/", "/lr@5/"},
           {"/lr@5/@6", "/lr@5/@6"},
           {"/me@host/a", "/me@host/a"},
           {"~root/a", test::Must(HomeOf("root")) + "/a"}}) {
    const Url url = test::Must(ParseUrl(text));
    EXPECT_EQ(url.ToString(), expected);
    EXPECT_EQ(test::Must(ParseUrl(expected)).folder, url.folder);
    EXPECT_EQ(url.run, "default");
  }
  EXPECT_FAILS(ParseUrl("~no such user/a"), Code::kInvalidArgument, "no home directory");
}

TEST(UrlTest, NamesWhatIsWrong) {
  for (const auto& [text, cause] : std::vector<std::pair<std::string, std::string>>{
           {"store/run", "expected ckpt://"},
           {"ckpt:///run", "host is missing"},
           {"ckpt://a,/r", "host is missing"},
           {"ckpt://7470/r", "a number, not a host"},
           {"ckpt://a:1,ckpt://b:2/r", "as ckpt://A,B/RUN"},
           {"ckpt://h:0/r", "cannot be 0"},
           {"ckpt://a,b:0/r", "cannot be 0"},
           {"ckpt://h:65536/r", "up to 65535"},
           {"ckpt://::1/r", "IPv6"},
           {"ckpt://[%]/r", "only an IPv6 address goes in brackets"},
           {"ckpt://h@3", "needs a run"},
           {"ckpt://h/r@-1", "whole number"},
           {"ckpt://h/r@9223372036854775808", "whole number"},
           {"ckpt://h/a/../b", R"("..")"},
           {"ckpt://h/a b", R"(may not contain " ")"},
           {"ckpt://h/a\x1b[0m", "control character"},
           {"ckpt://h/ckptd_token_0123456789abcdef", "looks like a token"},
           {"ckpt://h/\xff", "UTF-8"},
           {"ckpt://h/" + std::string(513, 'x'), "longer than 512"}}) {
    EXPECT_FAILS(ParseUrl(text), Code::kInvalidArgument, cause) << text;
  }
}

TEST(TextTest, EscapesOnlyWhatATerminalWouldObey) {
  EXPECT_EQ(Printable("é\n\x1b\xc2\x9b\xff层"), R"(é\x0a\x1b\xc2\x9b\xff层)");
  EXPECT_EQ(Printable("a\u2028b"), R"(a\xe2\x80\xa8b)");
  EXPECT_EQ(Printable("ckptd_token_" + std::string(64, 'f') + "@ckptd_token_1"),
            "ckptd_token_...@ckptd_token_1");
  EXPECT_FALSE(IsUtf8("\xc0\x80"));
  EXPECT_FALSE(IsUtf8("\xed\xa0\x80"));
  EXPECT_EQ(FormatBytes(17), "17 B");
  EXPECT_EQ(FormatBytes(3 * kGiB / 2), "1.5 GiB");
}

}  // namespace
}  // namespace ckptd
