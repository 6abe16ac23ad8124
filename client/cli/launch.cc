#include "client/cli/launch.h"

#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <string>
#include <string_view>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "client/cli/command.h"
#include "client/cli/failures.h"
#include "client/memory/memory.h"
#include "client/preload/interface.h"
#include "common/status.h"

namespace ckptd::cli {
namespace {

std::span<char*> ProgramWords(std::span<char*> words) {
  return words.subspan(words.size() > 1 && words[1] == std::string_view("--") ? 2 : 1);
}

// As in the wheel and in dist/, or as in the Debian packages.
std::filesystem::path FindPreloadFolder(const std::filesystem::path& root) {
  for (const char* folder : {"lib", "lib/ckptd/lib"}) {
    if (exists(root / folder / preload::kLibraryName)) return root / folder;
  }
  throw Failure(ckpt::Code::kFailed,
                client::HasCudaSupport()
                    ? absl::StrCat("there is no ", preload::kLibraryName, " in ",
                                   (root / "lib").string(), "; it is in the package libckpt")
                    : "ckpt was built without GPU support; build it with nvcc on PATH");
}

absl::string_view Variable(const char* name) { return absl::NullSafeStringView(std::getenv(name)); }

void PutFirst(const char* variable, const std::string& path) {
  const absl::string_view rest = Variable(variable);
  setenv(variable, absl::StrCat(path, rest.empty() ? "" : ":", rest).c_str(), 1);
}

// The wheel's launcher adds this on a machine without rdma-core, for ckpt's own sake.
void DropSpareLibraries(const std::filesystem::path& root) {
  absl::string_view folders = Variable("LD_LIBRARY_PATH");
  if (!absl::ConsumeSuffix(&folders, (root / "spare").string())) return;
  if (absl::ConsumeSuffix(&folders, ":")) {
    setenv("LD_LIBRARY_PATH", std::string(folders).c_str(), 1);
  } else {
    unsetenv("LD_LIBRARY_PATH");
  }
}

}  // namespace

bool WantsToRun(std::span<char*> words) {
  return words.size() > 1 && words[0] == std::string_view("run") && !ProgramWords(words).empty() &&
         (words[1][0] != '-' || words[1] == std::string_view("--"));
}

int BecomeProgram(std::span<char*> words) {
  const std::filesystem::path root =
      std::filesystem::read_symlink("/proc/self/exe").parent_path().parent_path();
  const std::string folder = FindPreloadFolder(root);
  if (folder.find_first_of(":;") != std::string::npos) {
    throw Failure(ckpt::Code::kFailed,
                  "no library can be preloaded from " + Quote(folder) + ", for its : or ;");
  }
  DropSpareLibraries(root);
  if (absl::StrContains(folder, ' ')) {  // That ends a path in LD_PRELOAD.
    PutFirst("LD_LIBRARY_PATH", folder);
    PutFirst("LD_PRELOAD", preload::kLibraryName);
  } else {
    PutFirst("LD_PRELOAD", folder + "/" + preload::kLibraryName);
  }
  char** const program = ProgramWords(words).data();
  execvp(program[0], program);
  const int error = errno;
  ReportFailure(false, ckpt::Code::kFailed,
                std::string(ErrnoError(error, "cannot run " + Quote(program[0])).message()));
  return error == ENOENT ? 127 : 126;
}

}  // namespace ckptd::cli
