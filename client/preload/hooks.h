// Which of the driver's functions are followed, and how each meets the gate.
#ifndef CKPTD_CLIENT_PRELOAD_HOOKS_H_
#define CKPTD_CLIENT_PRELOAD_HOOKS_H_

#include <string_view>

#include "client/preload/call.h"
#include "client/preload/gate.h"

namespace ckptd::preload {

using Hook = CUresult(Call&);

struct Treatment {
  Hook* hook;  // Or null.
  CallKind kind;
};

// Such as cuMemAlloc_v2.
Treatment TreatmentOfSymbol(std::string_view symbol);

}  // namespace ckptd::preload

#endif  // CKPTD_CLIENT_PRELOAD_HOOKS_H_
