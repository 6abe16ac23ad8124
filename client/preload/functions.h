// The driver's functions as the program gets them: by linking, from dlsym, or from
// cuGetProcAddress.
//
// Each is an entry of entries.s, which leads through the gate to a hook or to the real function.
// The library's own calls take the same way, and within the gate they meet no hook.
#ifndef CKPTD_CLIENT_PRELOAD_FUNCTIONS_H_
#define CKPTD_CLIENT_PRELOAD_FUNCTIONS_H_

#include "client/preload/hooks.h"

namespace ckptd::preload {

// Returns what to hand out in place of a real function.
void* EntryFor(void* real, Treatment treatment);

// Finding a function takes the loader's lock, which a hook must not wait for.
void FindExportedFunctions();

}  // namespace ckptd::preload

#endif  // CKPTD_CLIENT_PRELOAD_FUNCTIONS_H_
