// A normal exit, by exit or quick_exit, waits for the saves in flight, and has status 1 if one
// failed unseen.
#ifndef CKPTD_CLIENT_RUN_EXIT_GUARD_H_
#define CKPTD_CLIENT_RUN_EXIT_GUARD_H_

#include <memory>

#include "client/run/save.h"

namespace ckptd::client {

// Call it before anything uses OpenSSL, whose own exit handler would free what a save still needs.
void KeepLibrariesThroughExit();

void AwaitAtExit(std::shared_ptr<Save> save);
void ForgetAtExit(const std::shared_ptr<Save>& save);

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_RUN_EXIT_GUARD_H_
