#include "tests/support/process.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace ckptd::test {

Process::Process(std::vector<std::string> command, const std::string& error_path) {
  std::vector<char*> words(command.size() + 1);
  std::ranges::transform(command, words.begin(), [](std::string& word) { return word.data(); });
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  const std::string error = error_path.empty() ? directory_ / "error" : error_path;
  posix_spawn_file_actions_addopen(&files, 1, (directory_ / "out").c_str(), O_WRONLY | O_CREAT,
                                   0600);
  posix_spawn_file_actions_addopen(&files, 2, error.c_str(), O_WRONLY | O_CREAT | O_NOCTTY, 0600);
  // A ckptd must write its state somewhere, and the sandbox's home is read-only.
  std::string state = "XDG_STATE_HOME=" + directory_ / "state";
  std::vector<char*> variables = {state.data()};
  for (char** variable = environ; variables.back() != nullptr; ++variable)
    variables.push_back(*variable);
  const int failed = posix_spawnp(&pid_, words[0], &files, nullptr, words.data(), variables.data());
  posix_spawn_file_actions_destroy(&files);
  if (failed != 0) throw std::runtime_error("cannot start " + command[0]);
}

Process::~Process() {
  Signal(SIGKILL);
  Wait();
}

void Process::Signal(int signal) const {
  if (pid_ != 0) kill(pid_, signal);
}

int Process::Wait() {
  int status = 0;
  if (pid_ != 0) waitpid(std::exchange(pid_, 0), &status, 0);
  return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

}  // namespace ckptd::test
