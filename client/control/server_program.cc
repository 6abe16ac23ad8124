#include "client/control/server_program.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>
#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <optional>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/limits.h"
#include "common/log.h"
#include "common/text.h"

namespace ckptd::client {
namespace {

namespace fs = std::filesystem;

fs::path DirectoryOfLoaded(const void* address) {
  Dl_info info{};
  if (address == nullptr || dladdr(address, &info) == 0 || info.dli_fname == nullptr) return {};
  std::error_code ignored;
  return fs::canonical(info.dli_fname, ignored).parent_path();
}

// Beside the library, as in the wheel and in dist/; or beside the program; or else on PATH.
std::string FindServerProgram() {
  std::error_code ignored;
  for (const fs::path& directory : {DirectoryOfLoaded(kVersion).parent_path() / "bin",
                                    fs::read_symlink("/proc/self/exe", ignored).parent_path()}) {
    const fs::path program = directory / "ckptd";
    if (program.is_absolute() && fs::is_regular_file(program, ignored)) return program;
  }
  return "ckptd";
}

// On a host without rdma-core, this process has the wheel's spare copy, and ckptd needs it too.
std::vector<std::string> ServerEnvironment() {
  const fs::path verbs = DirectoryOfLoaded(dlsym(RTLD_DEFAULT, "ibv_get_device_list"));
  std::string libraries(absl::NullSafeStringView(std::getenv("LD_LIBRARY_PATH")));
  if (verbs.filename() == "spare")
    absl::StrAppend(&libraries, libraries.empty() ? "" : ":", verbs.string());
  std::vector<std::string> variables;
  if (!libraries.empty()) variables.push_back("LD_LIBRARY_PATH=" + libraries);
  for (char** variable = environ; *variable != nullptr; ++variable) {
    if (!absl::StartsWith(*variable, "LD_")) variables.emplace_back(*variable);
  }
  return variables;
}

std::vector<char*> AsArray(std::vector<std::string>& words) {
  std::vector<char*> array(words.size() + 1);
  std::ranges::transform(words, array.begin(), [](std::string& word) { return word.data(); });
  return array;
}

// It gets none of the job's descriptors, and leaves its terminal and its process group.
absl::Status Spawn(std::vector<std::string> words, int output) {
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_adddup2(&files, output, STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&files, output, STDERR_FILENO);
  posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addclosefrom_np(&files, STDERR_FILENO + 1);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID);
  std::vector<std::string> variables = ServerEnvironment();
  pid_t child = 0;
  const int error = posix_spawnp(&child, words[0].c_str(), &files, &attributes,
                                 AsArray(words).data(), AsArray(variables).data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  if (error == ENOENT) {
    return absl::InternalError(
        "a folder needs the program ckptd, which is neither beside libckpt nor on PATH");
  }
  if (error != 0) return ErrnoError(error, "cannot start " + words[0]);
  // It exits at once, and its own child serves.
  while (waitpid(child, nullptr, 0) < 0 && errno == EINTR) continue;
  return absl::OkStatus();
}

// The status on its last line, or nothing while that has not come.
std::optional<absl::Status> VerdictIn(absl::string_view said) {
  if (!absl::ConsumeSuffix(&said, "\n")) return std::nullopt;
  const std::pair<std::string, std::string> line =
      absl::StrSplit(said.substr(said.rfind('\n') + 1), absl::MaxSplits(' ', 1));
  int code = 0;
  if (!absl::SimpleAtoi(line.first, &code)) return std::nullopt;
  if (code == 0 && !line.second.empty()) Log(Level::kWarning, "ckpt: ", line.second);
  return absl::Status(static_cast<Code>(code), line.second);
}

}  // namespace

absl::Status StartServerFor(const std::string& folder, bool create,
                            const CancelCheck& cancel_check) {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) return ErrnoError(errno, "cannot make a pipe");
  const Fd reading(ends[0]);
  std::vector<std::string> words = {FindServerProgram(), "--folder=" + folder};
  if (create) words.emplace_back("--create-folder");
  RETURN_IF_ERROR(Spawn(words, Fd(ends[1]).get()));
  std::string said;
  while (true) {
    if (std::optional<absl::Status> verdict = VerdictIn(said)) return *verdict;
    RETURN_IF_ERROR(cancel_check());
    if (!Await(reading.get(), POLLIN, {kCheckInterval}).ok()) continue;
    std::array<char, kKiB> more{};
    const ssize_t count = read(reading.get(), more.data(), more.size());
    if (count == 0) return Error(Code::kInternal, words[0], " did not start: ", said);
    if (count > 0) said.append(more.data(), count);
  }
}

}  // namespace ckptd::client
