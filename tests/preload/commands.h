// `ckpt` on the fake driver, and what that shows of a process.
#ifndef CKPTD_TESTS_PRELOAD_COMMANDS_H_
#define CKPTD_TESTS_PRELOAD_COMMANDS_H_

#include <sys/types.h>

#include <filesystem>
#include <memory>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "tests/support/checks.h"
#include "tests/support/process.h"

namespace ckptd::test {

using Words = std::vector<std::string>;

inline constexpr char kPreload[] = "client/preload/libckpt_run.so";

class Commands {
 public:
  explicit Commands(std::filesystem::path fake) : fake_(std::move(fake)) {}

  std::filesystem::path InFake(const std::string& name) const { return fake_ / name; }
  std::filesystem::path Of(pid_t pid, const char* name) const {
    return fake_ / std::to_string(pid) / name;
  }

  std::unique_ptr<Process> Start(const char* verb, pid_t pid, const Words& more = {}) const {
    Words words = {"env",
                   "FAKE_CUDA=" + fake_.string(),
                   "LD_PRELOAD=",
                   "LD_LIBRARY_PATH=tests/support/cuda",
                   "client/cli/ckpt",
                   "--json",
                   verb,
                   std::to_string(pid)};
    words.insert(words.end(), more.begin(), more.end());
    return std::make_unique<Process>(words);
  }

  static nlohmann::json Finish(Process& command, int status = 0, const std::string& text = "") {
    EXPECT_EQ(command.Wait(), status) << command.error();
    EXPECT_THAT(command.error(), testing::ContainsRegex(text.empty() ? "^$" : text));
    return nlohmann::json::parse(command.out());
  }

  nlohmann::json Ckpt(const char* verb, pid_t pid, const Words& more = {}, int status = 0,
                      const std::string& text = "") const {
    return Finish(*Start(verb, pid, more), status, text);
  }

  // The driver has it, and it has no memory on a GPU.
  bool IsSuspended(pid_t pid) const {
    const std::string proc = "/proc/" + std::to_string(pid);
    for (const auto& open : std::filesystem::directory_iterator(proc + "/fd")) {
      std::error_code closed;
      if (read_symlink(open.path(), closed).string().starts_with("/memfd:gpu")) return false;
    }
    return ReadFile(Of(pid, "state")) == "2" &&
           ReadFile(proc + "/maps").find("memfd:gpu") == std::string::npos;
  }

 private:
  std::filesystem::path fake_;
};

}  // namespace ckptd::test

#endif  // CKPTD_TESTS_PRELOAD_COMMANDS_H_
