// `ckpt run`. It comes before all else that ckpt does, since the program inherits the process.
#ifndef CKPTD_CLIENT_CLI_LAUNCH_H_
#define CKPTD_CLIENT_CLI_LAUNCH_H_

#include <span>

namespace ckptd::cli {

// Both take the words after `ckpt`, which a null follows.
bool WantsToRun(std::span<char*> words);
// It returns only if that fails, with the exit status that a shell would give.
int BecomeProgram(std::span<char*> words);

}  // namespace ckptd::cli

#endif  // CKPTD_CLIENT_CLI_LAUNCH_H_
