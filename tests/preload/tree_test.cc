// Suspending busy programs that `ckpt run` has started, and all that can go wrong meanwhile.

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "client/process/proc_files.h"
#include "common/limits.h"
#include "common/wait.h"
#include "tests/preload/commands.h"
#include "tests/support/test_server.h"

namespace ckptd::test {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

constexpr uint64_t kJobBytes = 16 * kMiB;  // Half of it is weights.

class Tree : public testing::Test, protected TempDir, protected Commands {
 protected:
  Tree() : Commands(path()) {}

  // Returns once it and its worker are busy.
  std::vector<pid_t> StartJob(const Words& words = {}) {
    Words command = {"env", "FAKE_CUDA=" + path(), std::string("LD_PRELOAD=") + kPreload,
                     "LD_LIBRARY_PATH=" + path() + ":client", "tests/preload/job"};
    command.insert(command.end(), words.begin(), words.end());
    const Process& job = *jobs_.emplace_back(std::make_unique<Process>(command));
    std::vector<pid_t> pids = {job.pid()};
    if (std::ranges::count(words, "worker") > 0) {
      EXPECT_TRUE(Eventually([&] { return job.out().ends_with('\n'); })) << job.error();
      pids.push_back(std::stoi(job.out()));
    }
    gpus_ = std::ranges::count(words, "capture") > 0 ? 1 : 2;
    ExpectRunning(pids);
    return pids;
  }

  uint64_t Rounds(pid_t pid, int gpu) const {
    const fs::path file = Of(pid, gpu == 0 ? "rounds0" : "rounds1");
    return exists(file) ? file_size(file) : 0;
  }

  // Each has checked its memory since.
  void ExpectRunning(const std::vector<pid_t>& pids) const {
    for (const pid_t pid : pids) {
      for (int gpu = 0; gpu < gpus_; ++gpu) {
        const uint64_t before = Rounds(pid, gpu);
        ASSERT_TRUE(Eventually([&] { return Rounds(pid, gpu) >= before + 2; }))
            << jobs_.back()->error();
      }
    }
  }

  void ExpectSuspended(const std::vector<pid_t>& pids) const {
    for (const pid_t pid : pids) EXPECT_TRUE(IsSuspended(pid)) << pid;
  }

  // Does `meanwhile` when the command has come to that step of the driver's, or to the store's
  // first write or read of a pack.
  std::unique_ptr<Process> StartAnd(const char* verb, pid_t pid, const std::string& step,
                                    const std::function<void(Process&)>& meanwhile) {
    const fs::path pause = InFake("pause_" + step);
    WriteFile(pause, "");
    disk_.SetHook([this](const std::string& change, const std::string& file) {
      while (change == "write" && file.ends_with(".pack") && exists(InFake("pause_write"))) {
        WriteFile(InFake("paused"), "");
        absl::SleepFor(absl::Milliseconds(5));
      }
      return absl::OkStatus();
    });
    std::unique_ptr<Process> command = Start(verb, pid, {url_});
    EXPECT_TRUE(Eventually([&] { return exists(InFake("paused")); })) << step << command->error();
    meanwhile(*command);
    fs::remove(pause);
    absl::SleepFor(absl::Milliseconds(50));
    fs::remove(InFake("paused"));
    return command;
  }

  std::vector<bool> Pins() {
    std::vector<bool> pins;
    for (const ckpt::CheckpointInfo& info : Must(run_.List())) pins.push_back(info.pinned);
    return pins;
  }

  FakeDisk disk_{kFakeDirectories};
  TestServer server_{disk_};
  const std::string url_ = server_.Url();
  ckpt::Run run_ = server_.Open();
  std::vector<std::unique_ptr<Process>> jobs_;
  int gpus_ = 2;
};

TEST_F(Tree, IsOneCheckpointThatIsPinnedMeanwhileAndSendsOnlyWhatHasChanged) {
  WriteFile(InFake("old"), "");
  const std::vector<pid_t> pids = StartJob({"worker"});
  for (int cycle = 0; cycle < 3; ++cycle) {
    const nlohmann::json report = Ckpt("suspend", pids[0], {url_});
    EXPECT_EQ(report["url"], url_ + "@" + std::to_string(cycle));
    EXPECT_EQ(report["pids"], pids);
    EXPECT_EQ(report["bytes"], 2 * kJobBytes);
    if (cycle > 0) {
      EXPECT_LE(report["bytes_sent"], kJobBytes);
    }
    ExpectSuspended(pids);
    EXPECT_THAT(Pins(), ElementsAre(true));
    if (cycle == 0) {
      Ckpt("suspend", pids[0], {url_}, 1, "is already suspended, to " + url_ + "@0");
      Ckpt("resume", pids[0], {server_.Url("other")}, 3,
           "saved as " + url_ + "@0.*stays suspended");
      Ckpt("resume", pids[0], {url_ + "@5"}, 3, "stays suspended");
      ExpectSuspended(pids);
      server_.Restart();
    }
    Ckpt("resume", pids[0], cycle == 0 ? Words() : Words{url_});
    ExpectRunning(pids);
    EXPECT_THAT(Pins(), ElementsAre(false));
  }
  Ckpt("resume", pids[0], {url_}, 1, "is not suspended");
  Ckpt("suspend", pids[0], {}, 2, "give a URL to suspend them all");
  Ckpt("suspend", pids[1]);  // By the driver alone.
  Ckpt("suspend", pids[0], {url_}, 1, "is already suspended; nothing was changed");
  Ckpt("resume", pids[1]);
  for (const std::string& url : {server_.Url("other"), url_}) {
    Ckpt("suspend", pids[0], {url});
    Ckpt("resume", pids[0]);
  }
  EXPECT_THAT(Pins(), ElementsAre(false));
  ExpectRunning(pids);
  EXPECT_EQ(jobs_[0]->error(), "");
}

TEST_F(Tree, ReplicasShareTheirWeightsAndEachGetsItsOwnMemoryBack) {
  const std::vector<pid_t> pids = {StartJob()[0], StartJob()[0], StartJob()[0]};
  EXPECT_GE(Ckpt("suspend", pids[0], {url_})["bytes_sent"], kJobBytes / 2);
  Ckpt("suspend", pids[1], {url_ + "@0"}, 1, "@0 is taken; give another step, or none.*still runs");
  // Both begin the same step.
  std::unique_ptr<Process> second;
  const std::unique_ptr<Process> first = StartAnd("suspend", pids[1], "write", [&](Process&) {
    second = Start("suspend", pids[2], {url_});
    EXPECT_TRUE(Eventually([&] { return disk_.Paths(".pack").size() >= 3; }));
  });
  EXPECT_LE(Finish(*first)["bytes_sent"], kJobBytes / 2);
  EXPECT_LE(Finish(*second)["bytes_sent"], kJobBytes / 2);
  EXPECT_THAT(Pins(), ElementsAre(true, true, true));
  for (const pid_t pid : pids) Ckpt("resume", pid, {url_});
  ExpectRunning(pids);
}

TEST_F(Tree, ACheckpointStaysPinnedWhileOthersMayNeedIt) {
  const std::vector<pid_t> pids = StartJob({"worker"});
  Ckpt("suspend", pids[0], {url_});
  EXPECT_THAT(Ckpt("resume", pids[1])["notes"][0].get<std::string>(), HasSubstr("stays pinned"));
  Ckpt("suspend", pids[1], {url_});
  EXPECT_THAT(Pins(), ElementsAre(true, true));
  EXPECT_THAT(Ckpt("resume", pids[0])["notes"][0].get<std::string>(), HasSubstr("suspended apart"));
  EXPECT_THAT(Pins(), ElementsAre(false, true));
  EXPECT_EQ(Ckpt("resume", pids[1], {"--keep"})["step"], 1);
  Ckpt("suspend", pids[0], {url_});
  EXPECT_THAT(Steps(run_), ElementsAre(1, 2));
  Ckpt("resume", pids[0]);
  ExpectRunning(pids);
}

TEST_F(Tree, AResumeTakesNothingFromThoseThatWereSuspendedApart) {
  const std::vector<pid_t> pids = {StartJob()[0], StartJob()[0]};
  for (const pid_t pid : pids) Ckpt("suspend", pid, {url_});
  Ckpt("resume", getpid(), {}, 1, "were suspended apart");
  EXPECT_THAT(Pins(), ElementsAre(true, true));
  Ckpt("resume", pids[0]);
  Ckpt("resume", getpid());
  ExpectRunning(pids);
}

TEST_F(Tree, ASilentProcessIsResumedLaterAndALostOneIsCalledLost) {
  const std::vector<pid_t> pids = StartJob();
  Ckpt("suspend", pids[0], {url_});
  WriteFile(InFake("pause_create"), "");
  Ckpt("resume", pids[0], {"--timeout=1s"}, 4, "does not answer; unless it runs on");
  WriteFile(Of(pids[0], "state"), "1");  // Another has locked it meanwhile.
  fs::remove(InFake("pause_create"));
  const std::unique_ptr<Process> again = Start("resume", pids[0]);
  if (again->Wait() != 0) {
    EXPECT_THAT(again->error(), HasSubstr("is not suspended"));
  }
  ExpectRunning(pids);
  Ckpt("suspend", pids[0], {url_});
  WriteFile(Of(pids[0], "state"), "3");
  Ckpt("resume", pids[0], {}, 1, "was lost by the driver, and has to be killed\n$");
}

TEST_F(Tree, AProcessThatDiesAsItIsAskedIsSaidToHaveEnded) {
  const pid_t pid = StartJob()[0];
  const fs::path library = InFake("libckpt.so.1");
  ASSERT_EQ(mkfifo(library.c_str(), 0600), 0);
  const std::unique_ptr<Process> command = Start("suspend", pid, {url_});
  const std::ofstream being_loaded(library);
  kill(pid, SIGKILL);
  Finish(*command, 1, "process [0-9]+ has ended; nothing was changed");
}

TEST_F(Tree, GoesToAFolderAndComesBetweenCaptures) {
  const std::vector<pid_t> pids = StartJob({"capture"});
  const ScopedVariable path("PATH", absl::StrCat("server:", std::getenv("PATH")));
  for (int cycle = 0; cycle < 3; ++cycle) {
    Ckpt("suspend", pids[0], {*this / "folder"});
    ExpectSuspended(pids);
    EXPECT_THAT(client::TreeOf(pids[0]), ElementsAre(pids[0]));
    Ckpt("resume", pids[0]);
    ExpectRunning(pids);
  }
}

TEST_F(Tree, WhatCannotBeSuspendedRunsRightAndIsRefusedUntouched) {
  const std::vector<pid_t> pids = {StartJob({"export"})[0], StartJob({"import"})[0],
                                   StartJob({"worker", "stranger"})[0]};
  Ckpt("suspend", pids[0], {url_}, 1, "it has exported GPU memory to other processes.*still runs");
  Ckpt("suspend", pids[1], {url_}, 1, "it has imported GPU memory.*still runs");
  Ckpt("suspend", pids[2], {url_}, 1, "uses CUDA without the library of `ckpt run`");
  for (const pid_t pid : pids) EXPECT_FALSE(exists(Of(pid, "calls")));
  EXPECT_THAT(Pins(), IsEmpty());
  ExpectRunning(pids);
}

TEST_F(Tree, GpusThatCannotReachEachOtherAreLeftToTheDriver) {
  WriteFile(InFake("no_peers"), "");
  const std::vector<pid_t> pids = StartJob();
  const nlohmann::json report = Ckpt("suspend", pids[0], {url_});
  EXPECT_EQ(report["bytes"], 0);
  EXPECT_GT(report["bytes_outside"], kJobBytes / 2);
  EXPECT_THAT(report["notes"][0].get<std::string>(), HasSubstr("CUDA_VISIBLE_DEVICES"));
  Ckpt("resume", pids[0]);
  ExpectRunning(pids);
}

TEST_F(Tree, AFailureOfOneInASuspendLetsAllRun) {
  const std::vector<pid_t> pids = StartJob({"worker"});
  for (const char* step : {"fail_unmap", "fail_lock", "fail_checkpoint"}) {
    WriteFile(Of(pids[1], step), "");
    Ckpt("suspend", pids[0], {url_}, 1, std::to_string(pids[1]) + ".*; process [0-9]+ still runs");
    fs::remove(Of(pids[1], step));
    ExpectRunning(pids);
    EXPECT_THAT(Pins(), ElementsAre(false)) << step;
  }
  disk_.SetHook([](const std::string& change, const std::string& /*file*/) {
    return change == "write" ? absl::ResourceExhaustedError("the disk is full") : absl::OkStatus();
  });
  Ckpt("suspend", pids[0], {url_}, 1, "the disk is full.*still runs");
  ExpectRunning(pids);

  const auto interrupt = [](const Process& command) {
    command.Signal(SIGINT);
    absl::SleepFor(5 * kCheckInterval);
  };
  Finish(*StartAnd("suspend", pids[0], "write", interrupt), 1, "cancelled.*still runs");
  ExpectRunning(pids);
  const auto lose_worker = [&](const Process& /*command*/) { kill(pids[1], SIGKILL); };
  const std::unique_ptr<Process> command = StartAnd("suspend", pids[0], "write", lose_worker);
  EXPECT_NE(command->Wait(), 0);
  EXPECT_THAT(command->error(), HasSubstr("has ended; the others still run"));
  ExpectRunning({pids[0]});
  EXPECT_THAT(Pins(), ElementsAre(false));
}

TEST_F(Tree, AFailureOfOneInAResumeLeavesAllSuspended) {
  const std::vector<pid_t> pids = StartJob({"worker"});
  Ckpt("suspend", pids[0], {url_});
  for (const char* step : {"fail_restore", "fail_unlock", "fail_create"}) {
    WriteFile(Of(pids[1], step), "");
    Ckpt("resume", pids[0], {}, 1, std::to_string(pids[1]) + ".*stays suspended");
    fs::remove(Of(pids[1], step));
    ExpectSuspended(pids);
  }
  const auto lose_server = [&](const Process& /*command*/) { server_.Stop(); };
  WriteFile(InFake("pause_restore"), "");
  const std::unique_ptr<Process> command = Start("resume", pids[0], {"--timeout=2s"});
  EXPECT_TRUE(Eventually([&] { return exists(InFake("paused")); }));
  lose_server(*command);
  fs::remove(InFake("pause_restore"));
  Finish(*command, 4, "stays suspended");
  EXPECT_THAT(command->error(), testing::Not(HasSubstr("overwritten")));
  ExpectSuspended(pids);
  server_.Restart();
  EXPECT_THAT(Pins(), ElementsAre(true));
  Ckpt("resume", pids[0]);
  ExpectRunning(pids);
}

TEST_F(Tree, WithoutTheServerASuspendThatCannotBeUndoneSaysSo) {
  const std::vector<pid_t> pids = StartJob();
  WriteFile(Of(pids[0], "fail_checkpoint"), "");
  WriteFile(InFake("pause_checkpoint"), "");
  const std::unique_ptr<Process> command = Start("suspend", pids[0], {url_, "--timeout=3s"});
  EXPECT_TRUE(Eventually([&] { return exists(InFake("paused")); })) << command->error();
  server_.Stop();
  fs::remove(InFake("pause_checkpoint"));
  Finish(*command, 1, "stays suspended until `ckpt resume`");
  Ckpt("suspend", pids[0], {url_, "--timeout=200ms"}, 4, "nothing was changed");
  server_.Restart();
  Ckpt("resume", pids[0]);
  ExpectRunning(pids);
}

TEST_F(Tree, TheDeathOfTheCommandAtAnyStepLeavesThemRunningOrResumable) {
  const std::vector<pid_t> pids = StartJob({"worker"});
  const auto die = [](Process& command) {
    command.Signal(SIGKILL);
    command.Wait();
  };
  StartAnd("suspend", pids[0], "write", die);
  ExpectRunning(pids);
  EXPECT_THAT(jobs_[0]->error(), HasSubstr(" runs on"));
  for (const char* step : {"unmap", "lock", "checkpoint"}) {
    StartAnd("suspend", pids[0], step, die);
    Ckpt("suspend", pids[0], {url_}, 1, "is already suspended");
    Ckpt("resume", pids[0]);
    ExpectRunning(pids);
  }
  EXPECT_THAT(jobs_[0]->error(), HasSubstr("stays suspended until `ckpt resume`"));
  for (const char* step : {"restore", "unlock", "create"}) {
    Ckpt("suspend", pids[0], {url_});
    StartAnd("resume", pids[0], step, die);
    const std::unique_ptr<Process> again = Start("resume", pids[0]);
    if (again->Wait() != 0) {
      EXPECT_THAT(again->error(), HasSubstr("is not suspended"));
    }
    ExpectRunning(pids);
  }
  Ckpt("suspend", pids[0], {url_});
  EXPECT_THAT(Pins(), ElementsAre(true));
}

TEST_F(Tree, TakesOneCommandAtATime) {
  const std::vector<pid_t> pids = StartJob();
  Finish(*StartAnd("suspend", pids[0], "lock", [&](Process&) {
    Ckpt("resume", pids[0], {}, 4, "another command is suspending or resuming");
  }));
  ExpectSuspended(pids);
}

}  // namespace
}  // namespace ckptd::test
