// The programs as users run them.

#include <fcntl.h>
#include <unistd.h>
#include <csignal>
#include <filesystem>
#include <map>
#include <memory>
#include <nlohmann/json.hpp>
#include <span>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "ckpt/ckpt.hpp"
#include "common/fd.h"
#include "common/layout/dtype.h"
#include "common/limits.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/support/process.h"
#include "tests/support/safetensors_file.h"

namespace ckptd::test {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;
using Words = std::vector<std::string>;
using testing::HasSubstr;

constexpr char kCkpt[] = "client/cli/ckpt";
constexpr char kCkptd[] = "server/ckptd";

std::map<std::string, std::string> Tree(const std::string& folder) {
  std::map<std::string, std::string> files;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder)) {
    if (!entry.is_directory()) files[entry.path().lexically_relative(folder)] = ReadFile(entry);
  }
  return files;
}

// Exits with `status`, and says `text` on either stream.
void ExpectExit(const Words& command, int status, const std::string& text) {
  Process process(command);
  EXPECT_EQ(process.Wait(), status) << command.back();
  EXPECT_THAT(process.out() + process.error(), HasSubstr(text));
}

class Cli : public testing::Test {
 protected:
  Cli() {
    fs::create_directory(root_ / "store");
    WriteFile(file_, SafetensorsFile({"a", "b"}, 3 * kMiB + 1, 1));
    StartServer();
  }

  // Kills the one before it.
  void StartServer(Words command = {}) {
    server_.reset();
    command.insert(command.end(),
                   {kCkptd, "--data-dir", root_ / "store", "--listen", "127.0.0.1:0"});
    server_ = std::make_unique<Process>(command);
    EXPECT_TRUE(Eventually([&] { return server_->out().ends_with('\n'); })) << server_->error();
    const std::string line = server_->out();
    EXPECT_THAT(line, testing::MatchesRegex("listening on 127.0.0.1:[0-9]+\n"));
    base_ = "ckpt://" + line.substr(13, line.size() - 14);
    url_ = base_ + "/team/model";
  }

  static Json Ckpt(Words words, int status = 0) {
    words.insert(words.begin(), {kCkpt, "--json"});
    Process process(words);
    EXPECT_EQ(process.Wait(), status) << process.error();
    return Json::parse(process.out());
  }

  static void ExpectFailure(const Words& words, int status, const char* code, const char* cause) {
    const Json error = Ckpt(words, status)["error"];
    EXPECT_EQ(error["code"], code);
    EXPECT_THAT(error["message"].get<std::string>(), HasSubstr(cause));
  }

  std::vector<int> Steps() const {
    std::vector<int> steps;
    const Json listed = Ckpt({"ls", url_});
    for (const Json& checkpoint : listed["checkpoints"]) steps.push_back(checkpoint["step"]);
    return steps;
  }

  const TempDir root_;
  const std::string file_ = root_ / "in/model.safetensors";
  const std::string out_ = root_ / "out/deep";
  std::unique_ptr<Process> server_;
  std::string base_;
  std::string url_;
};

TEST_F(Cli, AFolderComesBackByteForByteAfterAKill) {
  std::string header = R"({"__metadata__":{"note":"é"})";
  size_t end = 0;
  for (const auto& dtype : std::span(kDTypes).subspan(1)) {
    const std::string name(dtype.name);
    absl::StrAppend(&header, ",\"", name, R"(":{"dtype":")", name,
                    R"(","shape":[2,4],"data_offsets":[)", end, ",", end + dtype.bits, "]}");
    end += dtype.bits;
  }
  WriteFile(root_ / "in/text encoder/all.safetensors",
            SafetensorsFile(header + "} ", RandomBytes(end, 2)));
  WriteFile(root_ / "in/other.safetensors", SafetensorsFile({"c", "unlisted"}, 10, 3));
  WriteFile(
      root_ / "in/model.safetensors.index.json",
      R"({"weight_map":{"a":"model.safetensors","b":"model.safetensors","c":"other.safetensors"}})");
  WriteFile(root_ / "in/配置.json", "{}\r\n");
  WriteFile(root_ / "in/a", "");

  const Json pushed = Ckpt({"push", root_ / "in", url_});
  EXPECT_EQ(pushed["url"], url_ + "@0");
  EXPECT_EQ(pushed["transport"], "shm");
  EXPECT_GT(pushed["bytes_sent"], 6 * kMiB);
  StartServer();
  EXPECT_EQ(Ckpt({"pull", url_, out_})["bytes"], pushed["bytes"]);
  EXPECT_TRUE(Tree(out_) == Tree(root_ / "in"));
  EXPECT_EQ(Ckpt({"show", url_})["tensors"].size(), 3 + kDTypes.size() - 1);
  ExpectExit({kCkpt, "show", url_}, 0, "F4           [2, 4]     4 B");
  ExpectExit({kCkpt, "verify", url_}, 0, "is whole");
}

TEST_F(Cli, ManagesSteps) {
  for (const char* step : {"", "", "@10", ""}) Ckpt({"push", file_, url_ + step});
  EXPECT_THAT(Steps(), testing::ElementsAre(0, 1, 10, 11));
  ExpectFailure({"push", file_, url_ + "@11"}, 1, "conflict", "exists");
  Ckpt({"pin", url_ + "@1"});
  Ckpt({"push", "--overwrite", file_, url_ + "@11", "--keep-last", "1"});
  EXPECT_THAT(Steps(), testing::ElementsAre(1, 11));
  ExpectExit({kCkpt, "ls", url_}, 0, "pinned");
  EXPECT_EQ(Ckpt({"ls", base_})["runs"][0]["latest_step"], 11);
  ExpectFailure({"rm", url_ + "@1"}, 1, "conflict", "pinned");
  Ckpt({"unpin", url_ + "@1"});
  Ckpt({"rm", url_ + "@11"});
  EXPECT_EQ(Ckpt({"rm", "--all", url_})["removed"], 1);
  EXPECT_THAT(Steps(), testing::IsEmpty());
}

TEST_F(Cli, EachFailureHasItsStatus) {
  Ckpt({"push", file_, url_});
  ExpectFailure({}, 2, "invalid_argument", "A command is required");
  ExpectFailure({"psuh", file_, url_}, 2, "invalid_argument", "psuh");
  ExpectFailure({"push", file_}, 2, "invalid_argument", "URL is required");
  ExpectFailure({"push", file_, base_}, 2, "invalid_argument", "names no run");
  ExpectFailure({"ls", "http://x"}, 2, "invalid_argument", "expected ckpt://");
  ExpectFailure({"ls", url_, "--timeout", "soon"}, 2, "invalid_argument", "--timeout");
  ExpectFailure({"rm", url_}, 2, "invalid_argument", "or give --all");
  ExpectFailure({"push", root_ / "none", url_}, 1, "failed", "No such file");
  ExpectFailure({"pull", url_, root_ / "in"}, 1, "failed", "not an empty folder");
  ExpectFailure({"pull", url_ + "@9", out_}, 3, "not_found", "no step 9");
  ExpectFailure({"push", file_, url_, "--transport", "rdma"}, 1, "failed", "offers no rdma");
  fs::resize_file(file_, kMiB);
  ExpectFailure({"push", root_ / "in", url_}, 1, "failed", "model.safetensors\": it is truncated");
  EXPECT_THAT(Steps(), testing::ElementsAre(0));

  server_->Signal(SIGSTOP);
  ExpectFailure({"ls", url_, "--timeout", "200ms"}, 4, "unavailable", "no answer for 200ms");
  server_.reset();
  ExpectFailure({"pull", url_, out_}, 4, "unavailable", "Connection refused");
  EXPECT_FALSE(fs::exists(root_ / "out"));
}

TEST_F(Cli, AFailedPullLeavesNothing) {
  Ckpt({"push", file_, url_});
  ExpectExit({"prlimit", "--fsize=100000", kCkpt, "pull", url_, out_}, 1, "File too large");
  fs::resize_file(fs::directory_iterator(root_ / "store/packs")->path(), 0);
  ExpectFailure({"verify", url_}, 1, "corrupt", R"("a")");
  ExpectFailure({"pull", url_, out_}, 1, "corrupt", "is damaged");
  EXPECT_FALSE(fs::exists(root_ / "out"));
}

TEST_F(Cli, AServerThatCannotWriteKeepsWhatItHas) {
  Ckpt({"push", file_, url_});
  StartServer({"prlimit", "--fsize=100000"});
  ExpectFailure({"push", file_, url_, "--full"}, 1, "failed", "File too large");
  EXPECT_THAT(Steps(), testing::ElementsAre(0));
  Ckpt({"verify", url_});
}

// Through libckpt.so, as a user's program would.
TEST_F(Cli, PullsWhatAProgramSavedAndStaysInItsFolder) {
  std::string bytes = "12345678";
  ckpt::State state;
  state.Add("../w", {.data = bytes.data(), .dtype = ckpt::DType::kF32, .shape = {2}});
  for (const std::string& name : {std::string("../escape"), root_ / "escape"})
    state.AddBlob(name, &bytes);
  ckpt::Run run = Must(ckpt::Run::Open(url_));
  ASSERT_OK(Must(run.StartSave(0, state)).WaitDurable());
  EXPECT_EQ(Ckpt({"pull", url_, out_})["notes"].size(), 2);
  EXPECT_EQ(Tree(root_ / "out").size(), 4);  // With the record.
  EXPECT_EQ(Tree(out_).size(), 4);
  EXPECT_FALSE(fs::exists(root_ / "escape"));
  EXPECT_THAT(
      ReadFile(out_ + "/model.safetensors"),
      testing::AllOf(HasSubstr(R"("../w":{"data_offsets":[0,8],"dtype":"F32","shape":[2]})"),
                     testing::EndsWith(bytes)));

  Ckpt({"push", out_, url_ + "-pushed"});
  Ckpt({"cp", url_ + "-pushed", url_ + "-copied"});
  bytes = "00000000";
  ASSERT_OK(Must(Must(ckpt::Run::Open(url_ + "-copied")).Find(0)).Restore(state));
  EXPECT_EQ(bytes, "12345678");
}

TEST_F(Cli, StoredNamesReachTheTerminalAsText) {
  std::string bytes = "1234";
  ckpt::State state;
  state.Add("t\x1b[2J\xc2\x9b", {.data = bytes.data(), .dtype = ckpt::DType::kF32, .shape = {1}});
  state.AddBlob("b\x1b]0;\a\r\x7f", &bytes);
  ASSERT_OK(Must(Must(ckpt::Run::Open(url_)).StartSave(0, state)).WaitDurable());
  for (const Words& command : std::vector<Words>{{kCkpt, "show", url_},
                                                 {kCkpt, "show", url_, "--json"},
                                                 {kCkpt, "pull", url_, out_, "--select", "none"},
                                                 {kCkpt, "pull", url_, out_}}) {
    Process process(command);
    process.Wait();
    const std::string said = process.out() + process.error();
    EXPECT_THAT(said, HasSubstr("1b]0;"));
    EXPECT_EQ(said.find_first_of("\x1b\a\r\x7f\x9b"), std::string::npos) << said;
  }
  EXPECT_EQ(ReadFile(out_ + "/_b%1B%5D0%3B%07%0D%7F"), bytes);
}

TEST_F(Cli, TheShardedExampleResumesOnAnotherNumberOfRanks) {
  ExpectExit({"examples/sharded", url_, "4", "5"}, 0, "rank 3 equals an uninterrupted run");
  ExpectExit({"examples/sharded", url_, "3", "10"}, 0,
             "rank 0 resumed from step 5, and received 10911745 bytes");
}

TEST_F(Cli, DrawsProgressOnlyOnATerminal) {
  const Fd terminal(posix_openpt(O_RDWR | O_NOCTTY | O_NONBLOCK));
  ASSERT_EQ(unlockpt(terminal.get()), 0);
  const Fd held(open(ptsname(terminal.get()), O_RDWR | O_NOCTTY));
  EXPECT_EQ(Process({kCkpt, "push", file_, url_}, ptsname(terminal.get())).Wait(), 0);
  std::string drawn;
  EXPECT_TRUE(Eventually([&] {
    for (char c = 0; read(terminal.get(), &c, 1) == 1;) drawn += c;
    return absl::StrContains(drawn, "push [########################] 100%");
  }));
  Process piped({kCkpt, "push", file_, url_});
  EXPECT_EQ(piped.Wait(), 0);
  EXPECT_EQ(piped.error(), "");
}

TEST_F(Cli, BenchMeasuresAndCleansUp) {
  const Json result = Ckpt({"bench", base_, "--size", "64MiB", "--repeat", "2"});
  EXPECT_EQ(result["bytes"], 64 * kMiB);
  for (const std::string figure :
       {"link_put", "link_get", "disk_write", "disk_read", "save", "restore"}) {
    EXPECT_GT(result[figure + "_gb_per_s"]["min"], 0) << figure;
  }
  EXPECT_THAT(result["save_bottleneck"], testing::AnyOf("link", "disks", "processors"));
  const Json link =
      Ckpt({"bench", base_, "--size", "1001", "--only", "link", "--transport", "tcp"});
  EXPECT_EQ(link["transport"], "tcp");
  EXPECT_FALSE(link.contains("save_gb_per_s"));
  EXPECT_TRUE(Eventually([&] { return fs::is_empty(root_ / "store/packs"); }));
  EXPECT_EQ(Ckpt({"ls", base_})["runs"].size(), 0);
}

TEST_F(Cli, TheServerRefusesWhatWouldBeUnsafe) {
  const std::string empty = root_ / "empty";
  fs::create_directory(empty);
  ExpectExit({kCkptd}, 2, "--data-dir is required");
  ExpectExit({kCkptd, "--data-dir", empty, "--cache-size", "-1"}, 2, "--cache-size");
  ExpectExit({kCkptd, "--data-dir", empty, "--listen", "h:p"}, 2, "--listen");
  ExpectExit({kCkptd, "--data-dir", empty, "--listen", "0.0.0.0:0"}, 2, "--insecure");
  ExpectExit({kCkptd, "--data-dir", root_ / "unmounted", "--listen=127.0.0.1:0"}, 1,
             "No such file");
  ExpectExit({kCkptd, "--data-dir", root_ / "store", "--listen=127.0.0.1:0"}, 1,
             "in use by another ckptd");
  ExpectExit({kCkptd, "--data-dir", empty, "--listen", base_.substr(7)}, 1, "already in use");
  ExpectExit({kCkpt, "push", "--help"}, 0, "Example:");
  server_->Signal(SIGTERM);
  EXPECT_EQ(server_->Wait(), 0);
}

TEST(Library, ExportsOnlyItsOwnFunctions) {
  Process nm({"nm", "--dynamic", "--defined-only", "--just-symbols", "client/libckpt.so.1"});
  ASSERT_EQ(nm.Wait(), 0);
  const Words symbols = absl::StrSplit(nm.out(), '\n', absl::SkipEmpty());
  EXPECT_THAT(symbols, testing::Each(testing::ContainsRegex("^(ckpt_|CKPT_0)")));
  EXPECT_THAT(symbols, testing::Contains("ckpt_run_open@@CKPT_0.1"));
}

TEST(Library, HasAVersionedSoname) {
  ExpectExit({"objdump", "--private-headers", "client/libckpt.so.1"}, 0, " libckpt.so.1\n");
}

TEST(Demo, RestoresFromAClusterThatHasLostANode) {
  Process demo({"examples/cluster_demo.sh", kCkptd, kCkpt, "examples/train", "8"});
  EXPECT_EQ(demo.Wait(), 0) << demo.error();
  EXPECT_THAT(demo.out(), testing::ContainsRegex("bit for bit.*down.*1 of 2 +demo@"));
}

TEST(Demo, RestoresAfterBothEndsAreKilled) {
  ExpectExit({"examples/demo.sh", kCkptd, "examples/train", "tcp", "127.0.0.1", "8"}, 0,
             "equals an uninterrupted run bit for bit");
}

}  // namespace
}  // namespace ckptd::test
