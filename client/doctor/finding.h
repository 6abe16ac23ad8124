// One thing that doctor has found.
#ifndef CKPTD_CLIENT_DOCTOR_FINDING_H_
#define CKPTD_CLIENT_DOCTOR_FINDING_H_

#include <string>
#include <vector>

namespace ckptd::doctor {

enum class Verdict {
  kOk,
  kNote,     // Something is absent, or was not checked.
  kWarning,  // It works, but is slower or less safe than it could be.
  kProblem,  // Something that is there does not work.
};

struct Finding {
  Verdict verdict;
  std::string check;  // Such as "memlock". Several findings may share one.
  std::string text;
  std::string fix;  // Empty if there is nothing to do.
};

using Findings = std::vector<Finding>;

inline constexpr char kMemlockFix[] =
    "run \"ulimit -l unlimited\" first, set LimitMEMLOCK=infinity under systemd, or give a "
    "container "
    "--ulimit memlock=-1";
inline constexpr char kUringFix[] =
    "allow the io_uring calls in the container's seccomp profile, and set the sysctl "
    "kernel.io_uring_disabled to 0";

}  // namespace ckptd::doctor

#endif  // CKPTD_CLIENT_DOCTOR_FINDING_H_
