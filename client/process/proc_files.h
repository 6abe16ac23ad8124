// What /proc tells of a process. Each is empty if it has gone, or is another user's.
#ifndef CKPTD_CLIENT_PROCESS_PROC_FILES_H_
#define CKPTD_CLIENT_PROCESS_PROC_FILES_H_

#include <sys/types.h>

#include <map>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"

namespace ckptd::client {

std::string ReadProc(pid_t pid, const char* file);
// The last word of a line of its `status`, such as the one that starts with "State:".
std::string StatusOf(pid_t pid, absl::string_view key);
// What each refers to.
std::map<int, std::string> DescriptorsOf(pid_t pid);
// The name of its socket in the abstract namespace that starts so.
std::string LocalSocketOf(pid_t pid, absl::string_view prefix);
// The process and all its descendants, each after its parent.
std::vector<pid_t> TreeOf(pid_t root);

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_PROCESS_PROC_FILES_H_
