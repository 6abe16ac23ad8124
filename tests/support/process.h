// A program that a test starts, with its output in files.
#ifndef CKPTD_TESTS_SUPPORT_PROCESS_H_
#define CKPTD_TESTS_SUPPORT_PROCESS_H_

#include <sys/types.h>

#include <string>
#include <vector>

#include "tests/support/checks.h"

namespace ckptd::test {

// The destructor kills it, if it still runs.
class Process {
 public:
  // Standard error goes to `error_path`, if that is given.
  explicit Process(std::vector<std::string> command, const std::string& error_path = "");
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  pid_t pid() const { return pid_; }
  void Signal(int signal) const;
  // Returns its exit status, or 128 plus the signal that ended it.
  int Wait();
  std::string out() const { return ReadFile(directory_ / "out"); }
  std::string error() const { return ReadFile(directory_ / "error"); }

 private:
  TempDir directory_;
  pid_t pid_ = 0;
};

}  // namespace ckptd::test

#endif  // CKPTD_TESTS_SUPPORT_PROCESS_H_
