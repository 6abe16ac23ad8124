#include "client/cli/failures.h"

#include <sys/eventfd.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <exception>
#include <new>
#include <system_error>
#include <thread>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "client/formats/new_folder.h"
#include "common/fd.h"
#include "common/limits.h"
#include "common/text.h"

namespace ckptd::cli {
namespace {

constexpr char kShortOfMemory[] =
    "this process ran out of memory or threads; try again, or raise its limits (ulimit -a)";
constexpr char kShortOfFiles[] =
    "this process ran out of file descriptors; try again, or raise its limit (ulimit -n)";
constexpr char kMappedFileFailed[] = "a file shrank, or its disk failed, while it was in use";

int ExitStatus(ckpt::Code code) {
  switch (code) {
    case ckpt::Code::kInvalidArgument:
      return 2;
    case ckpt::Code::kNotFound:
      return 3;
    case ckpt::Code::kUnavailable:
    case ckpt::Code::kAborted:
    case ckpt::Code::kOutcomeUnknown:
      return 4;
    default:
      return 1;
  }
}

// Made in advance, it can be printed with no memory, and from a signal handler.
class FailureReport {
 public:
  FailureReport(bool json, ckpt::Code code, const std::string& message)
      : line_(absl::StrCat("ckpt: ", Printable(message), "\n")), status_(ExitStatus(code)) {
    if (!json) return;
    const Fields error = {{"code", ckpt::CodeName(code)}, {"message", HideTokens(message)}};
    object_ = JsonLine({{"error", error}});
  }

  int Print() const {
    std::ignore = write(STDERR_FILENO, line_.data(), line_.size());
    std::ignore = write(STDOUT_FILENO, object_.data(), object_.size());
    return status_;
  }

  [[noreturn]] void EndProcess() const {
    static std::atomic_flag once;
    while (once.test_and_set()) pause();
    client::NewFolder::DiscardUnfinished();
    _exit(Print());
  }

 private:
  std::string line_;
  std::string object_;
  int status_;
};

struct FatalReports {
  FailureReport memory;
  FailureReport files;
  FailureReport mapped_file;
  std::terminate_handler otherwise;
};

const FatalReports* fatal_reports = nullptr;

bool HasSpareDescriptors() {
  std::array<Fd, 6> spare;
  for (Fd& fd : spare) {
    fd = Fd(eventfd(0, EFD_CLOEXEC));
    if (!fd.valid()) return errno != EMFILE && errno != ENFILE;
  }
  return true;
}

bool HasSpareMemory() {
  constexpr size_t kSpare = 16 * kMiB;
  void* start = mmap(nullptr, kSpare, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return start != MAP_FAILED && munmap(start, kSpare) == 0;
}

// Whether the exception that is being handled, if there is one, means too little memory or threads.
bool IsShortageException() {
  if (std::current_exception() == nullptr) return false;
  try {
    throw;
  } catch (const std::bad_alloc&) {
    return true;
  } catch (const std::system_error& error) {
    return error.code() == std::errc::resource_unavailable_try_again ||
           error.code() == std::errc::not_enough_memory;
  } catch (...) {
    return false;
  }
}

void OnTerminate() {
  if (IsShortageException()) fatal_reports->memory.EndProcess();
  fatal_reports->otherwise();
}

// C libraries abort when they get no memory or descriptor. Any other abort goes on as usual.
void OnAbort(int /*signal*/) {
  if (!HasSpareMemory()) fatal_reports->memory.EndProcess();
  if (!HasSpareDescriptors()) fatal_reports->files.EndProcess();
  std::signal(SIGABRT, SIG_DFL);
  std::raise(SIGABRT);
}

}  // namespace

std::string JsonLine(const Fields& fields) {
  return fields.dump(-1, ' ', true, Fields::error_handler_t::replace) + "\n";
}

int ReportFailure(bool json, ckpt::Code code, const std::string& message) {
  return FailureReport(json, code, message).Print();
}

int ReportException(bool json) {
  if (IsShortageException()) {
    return fatal_reports != nullptr ? fatal_reports->memory.Print()
                                    : ReportFailure(json, ckpt::Code::kUnavailable, kShortOfMemory);
  }
  try {
    throw;
  } catch (const Failure& failure) {
    return ReportFailure(json, failure.code(), failure.what());
  } catch (const std::exception& error) {
    return ReportFailure(json, ckpt::Code::kFailed, error.what());
  }
}

void ReportFatalErrors(bool json) {
  fatal_reports = new FatalReports{{json, ckpt::Code::kUnavailable, kShortOfMemory},
                                   {json, ckpt::Code::kUnavailable, kShortOfFiles},
                                   {json, ckpt::Code::kFailed, kMappedFileFailed},
                                   std::get_terminate()};
  std::set_terminate(OnTerminate);
  std::signal(SIGABRT, OnAbort);
  // Files are mapped, so one that shrinks, or a disk that fails, raises this.
  std::signal(SIGBUS, [](int /*signal*/) { fatal_reports->mapped_file.EndProcess(); });
}

void CheckRoomToConnect() {
  if (!HasSpareDescriptors()) throw Failure(ckpt::Code::kUnavailable, kShortOfFiles);
  // A thread keeps its stack until it is joined. One that cannot start throws.
  std::array<std::jthread, 8> threads;
  for (std::jthread& thread : threads) thread = std::jthread([] {});
}

}  // namespace ckptd::cli
