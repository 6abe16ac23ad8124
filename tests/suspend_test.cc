// `ckpt suspend` and `ckpt resume`, against the fake driver.

#include <csignal>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "absl/time/clock.h"
#include "common/limits.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "nlohmann/json.hpp"
#include "tests/support/process.h"
#include "tests/support/test_server.h"

namespace ckptd::test {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::HasSubstr;
using Words = std::vector<std::string>;

// The trial transfer has to fit into it.
#ifdef __SANITIZE_THREAD__
constexpr absl::Duration kShortTimeout = absl::Seconds(8);
#else
constexpr absl::Duration kShortTimeout = absl::Seconds(3);
#endif

// A process that the fake driver takes for one with memory on both its GPUs.
class Target {
 public:
  explicit Target(const TempDir& fake) : folder_(fake / pid()) {
    WriteFile(folder_ / "state", "0");
    WriteFile(folder_ / "calls", "");
    Work();
  }

  std::string pid() const { return std::to_string(process_.pid()); }
  const Process& process() const { return process_; }
  fs::path operator/(const char* name) const { return folder_ / name; }

  void Work() {
    memory_ = {RandomBytes(5 * kMiB + 1, ++version_), RandomBytes(100, version_)};
    WriteFile(folder_ / "gpu0", memory_[0]);
    WriteFile(folder_ / "gpu1", memory_[1]);
  }

  bool RunsIntact() const {
    return ReadFile(folder_ / "state") == "0" && ReadFile(folder_ / "gpu0") == memory_[0] &&
           ReadFile(folder_ / "gpu1") == memory_[1];
  }
  bool IsSuspended() const {
    return ReadFile(folder_ / "state") == "2" && !exists(folder_ / "gpu0");
  }
  std::string TakeCalls() const {
    std::string calls = ReadFile(folder_ / "calls");
    WriteFile(folder_ / "calls", "");
    return calls;
  }

 private:
  const Process process_{{"sleep", "600"}};
  const fs::path folder_;
  Words memory_;
  uint64_t version_ = process_.pid();
};

class Suspend : public testing::Test {
 protected:
  std::unique_ptr<Process> Start(Words words) const {
    words.insert(words.begin(),
                 {"env", "FAKE_CUDA=" + fake_.path(), "LD_PRELOAD=tests/support/cuda/libcuda.so.1",
                  "ASAN_OPTIONS=verify_asan_link_order=0", "client/cli/ckpt", "--json"});
    return std::make_unique<Process>(words);
  }

  static nlohmann::json Finish(Process& command, int status, const std::string& text = "") {
    EXPECT_EQ(command.Wait(), status) << command.error();
    EXPECT_THAT(command.error(), HasSubstr(text));
    return nlohmann::json::parse(command.out());
  }

  nlohmann::json Ckpt(const Words& words, int status = 0, const std::string& text = "") const {
    return Finish(*Start(words), status, text);
  }

  // Does `meanwhile` when the driver has mapped the memory, and nothing can be aborted any more.
  std::unique_ptr<Process> StartAnd(const Words& words,
                                    const std::function<void(Process&)>& meanwhile) {
    WriteFile(fake_ / "pause", "");
    std::unique_ptr<Process> command = Start(words);
    EXPECT_TRUE(Eventually([&] { return fs::exists(fake_ / "paused"); })) << command->error();
    meanwhile(*command);
    fs::remove(fake_ / "pause");
    return command;
  }

  const TempDir fake_;
  Target target_{fake_};
  const std::string pid_ = target_.pid();
  FakeDisk disk_{kFakeDirectories};
  TestServer server_{disk_};
  const std::string url_ = server_.Url();
  ckpt::Run run_ = server_.Open();
};

TEST_F(Suspend, WithNoUrlTheDriverKeepsTheMemory) {
  WriteFile(fake_ / "old", "");
  Ckpt({"resume", pid_}, 1, "is not suspended");
  EXPECT_EQ(Ckpt({"suspend", pid_})["pid"], target_.process().pid());
  EXPECT_TRUE(target_.IsSuspended());
  Ckpt({"suspend", pid_}, 1, "is already suspended");
  WriteFile(fake_ / "full", "");
  EXPECT_EQ(Ckpt({"resume", pid_}, 1, "still suspended")["error"]["code"], "no_space");
  fs::remove(fake_ / "full");
  Ckpt({"resume", pid_});
  EXPECT_TRUE(target_.RunsIntact());
  EXPECT_EQ(target_.TakeCalls(), "lock checkpoint restore unlock ");
}

TEST_F(Suspend, WhatTheDriverRefusesLeavesTheProcessRunning) {
  WriteFile(target_ / "busy", "");
  Ckpt({"suspend", pid_, "--lock-timeout", "50ms"}, 4, "did not finish within 50ms");
  Ckpt({"suspend", pid_, url_}, 4, "still runs");
  fs::remove(target_ / "busy");
  WriteFile(fake_ / "no_host_memory", "");
  Ckpt({"suspend", pid_}, 1, "still runs");
  EXPECT_EQ(target_.TakeCalls(), "lock unlock ");
  WriteFile(target_ / "state", "1");
  Ckpt({"suspend", pid_}, 1, "is locked");
  Ckpt({"resume", pid_});
  EXPECT_TRUE(target_.RunsIntact());
}

TEST_F(Suspend, AWrongPidIsNamed) {
  const Process plain({"sleep", "600"});
  Ckpt({"suspend", std::to_string(plain.pid())}, 1, "does not use CUDA");
  Ckpt({"suspend", "2000000000"}, 1, "there is no process 2000000000");
  for (const char* typed : {"0", "12x", "99999999999"}) Ckpt({"suspend", typed}, 2, "PID");
  Ckpt({"suspend", pid_, ""}, 2, "ckpt://");
  Ckpt({"suspend", pid_, "--lock-timeout", "soon"}, 2, "--lock-timeout");
  target_.process().Signal(SIGSTOP);
  ASSERT_TRUE(Eventually([&] {
    return ReadFile("/proc/" + pid_ + "/status").find("(stopped)") != std::string::npos;
  }));
  Ckpt({"suspend", pid_}, 1, "is stopped");
  EXPECT_EQ(target_.TakeCalls(), "");
}

TEST_F(Suspend, ToAUrlIsDurableBeforeTheDriverLetsGo) {
  disk_.SetHook([&](const std::string& change, const std::string& path) {
    if ((change == "sync" && path.ends_with(".pack")) || change == "rename") {
      EXPECT_EQ(ReadFile(target_ / "state"), "4");
    }
    return absl::OkStatus();
  });
  EXPECT_EQ(Ckpt({"suspend", pid_, url_})["url"], url_ + "@0");
  disk_.SetHook({});
  EXPECT_TRUE(target_.IsSuspended());
  EXPECT_FAILS(run_.Remove(0), ckpt::Code::kConflict, "pinned");
  EXPECT_TRUE(Eventually([&] { return disk_.Paths(".pack").size() <= 2; }));
  Ckpt({"resume", pid_}, 1, "give it here too");
  server_.Restart();
  Ckpt({"resume", pid_, url_});
  EXPECT_TRUE(target_.RunsIntact());
  EXPECT_EQ(target_.TakeCalls(), "lock checkpoint complete restore complete unlock ");

  EXPECT_EQ(Ckpt({"suspend", pid_, url_})["bytes_sent"], 0);
  Ckpt({"resume", pid_, url_});
  run_ = server_.Open();
  ASSERT_OK(run_.Pin(1));
  target_.Work();
  Ckpt({"suspend", pid_, url_});
  Ckpt({"resume", pid_, url_ + "@1"}, 1, "last suspended to step 2");
  Ckpt({"resume", pid_, url_});
  EXPECT_TRUE(target_.RunsIntact());
  EXPECT_THAT(Steps(run_), ElementsAre(1, 2));
}

TEST_F(Suspend, AllThatCanFailEarlyLeavesTheProcessUntouched) {
  WriteFile(fake_ / "old", "");
  Ckpt({"suspend", pid_, url_}, 1, "`ckpt run` did not start it");
  fs::remove(fake_ / "old");
  Ckpt({"suspend", pid_, url_, "--transport", "rdma"}, 1, "offers no rdma");
  WriteFile(fake_ / "full", "");  // So that it may have a lot to save.
  disk_.SetCapacity(100 * kMiB);
  Ckpt({"suspend", pid_, url_}, 1, "no space left");
  server_.Stop();
  Ckpt({"suspend", pid_, url_}, 4, "cannot reach");
  EXPECT_EQ(target_.TakeCalls(), "");
}

TEST_F(Suspend, AFailureHalfWayPutsTheProcessBack) {
  const std::string undone = "lock checkpoint complete restore complete unlock ";
  Finish(*StartAnd({"suspend", pid_, url_},
                   [](Process& command) {
                     for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGINT}) {
                       command.Signal(signal);
                       // In a burst they may go to gRPC's threads, where ThreadSanitizer puts them
                       // off.
                       absl::SleepFor(absl::Milliseconds(200));
                     }
                   }),
         1, "still runs");
  EXPECT_EQ(target_.TakeCalls(), undone);
  fs::remove(fake_ / "paused");
  Finish(*StartAnd({"suspend", pid_, url_, "--timeout", absl::FormatDuration(kShortTimeout)},
                   [&](Process& /*command*/) { server_.Stop(); }),
         4, "still runs");
  EXPECT_EQ(target_.TakeCalls(), undone);
  EXPECT_TRUE(target_.RunsIntact());
}

TEST_F(Suspend, WithNoWayBackItWaitsForTheServer) {
  WriteFile(fake_ / "no_host_memory", std::to_string(5 * kMiB + 1));
  const auto command =
      StartAnd({"suspend", pid_, url_, "--timeout", absl::FormatDuration(kShortTimeout)},
               [&](Process& /*command*/) { server_.Stop(); });
  ASSERT_TRUE(
      Eventually([&] { return command->error().find("trying again") != std::string::npos; }));
  server_.Restart();
  Finish(*command, 0);
  Ckpt({"resume", pid_, url_});
  EXPECT_TRUE(target_.RunsIntact());
}

TEST_F(Suspend, AResumeTakesOnlyThisProcessesLastMemory) {
  Target other(fake_);
  ASSERT_OK(SaveBytes(run_, 0, "weights"));
  Ckpt({"suspend", pid_, url_});
  Ckpt({"resume", pid_, url_});
  Ckpt({"suspend", other.pid(), url_});
  target_.Work();
  Ckpt({"suspend", pid_, server_.Url("later")});
  target_.TakeCalls();
  Ckpt({"resume", pid_, url_ + "@0"}, 1, "was not made by `ckpt suspend`");
  Ckpt({"resume", pid_, url_ + "@1"}, 1, "has run since");
  EXPECT_EQ(Ckpt({"resume", pid_, url_}, 1, "is of another process")["error"]["code"], "mismatch");
  Ckpt({"resume", pid_, url_ + "@9"}, 3);
  EXPECT_EQ(target_.TakeCalls(), "");
  run_ = server_.Open();
  ASSERT_OK(SaveBytes(run_, 3, "weights"));
  ASSERT_OK(run_.Pin(3));
  EXPECT_EQ(Ckpt({"resume", other.pid(), url_})["step"], 2);
  EXPECT_TRUE(other.RunsIntact());
}

TEST_F(Suspend, TheDriversTimeDoesNotCountAgainstTheSave) {
  const auto take_long = [&](Process& /*command*/) { absl::SleepFor(2 * kShortTimeout); };
  Finish(*StartAnd({"suspend", pid_, url_, "--timeout", absl::FormatDuration(kShortTimeout)},
                   take_long),
         0);
}

TEST_F(Suspend, AResumeThatCannotBeUndoneIsFinishedByTheNext) {
  Ckpt({"suspend", pid_, url_});
  const auto fail_both = [&](Process& /*command*/) {
    server_.Stop();
    WriteFile(fake_ / "old", "");
  };
  Finish(*StartAnd({"resume", pid_, url_, "--timeout", absl::FormatDuration(kShortTimeout)},
                   fail_both),
         1, "only with this URL");
  fs::remove(fake_ / "old");
  server_.Restart();
  Ckpt({"resume", pid_, url_});
  EXPECT_TRUE(target_.RunsIntact());
}

TEST_F(Suspend, AResumeThatFailsCanBeTriedAgain) {
  Ckpt({"suspend", pid_, url_});
  WriteFile(fake_ / "full", "");
  Ckpt({"resume", pid_, url_}, 1, "it needs 5 MiB");
  fs::remove(fake_ / "full");
  target_.TakeCalls();
  Finish(*StartAnd({"resume", pid_, url_, "--timeout", absl::FormatDuration(kShortTimeout)},
                   [&](Process& /*command*/) { server_.Stop(); }),
         4, "is still suspended");
  EXPECT_EQ(target_.TakeCalls(), "restore complete checkpoint complete ");
  server_.Restart();
  Ckpt({"resume", pid_, url_});
  EXPECT_TRUE(target_.RunsIntact());
}

}  // namespace
}  // namespace ckptd::test
