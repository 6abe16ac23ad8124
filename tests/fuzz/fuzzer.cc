// libFuzzer's way in. CKPT_FUZZ_TARGET names the target.
#include <cstdint>
#include <cstdlib>

#include "common/locks.h"
#include "google/protobuf/stubs/logging.h"
#include "tests/fuzz/targets.h"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const auto target = [] {
    ckptd::StopCheckingLockOrder();
    google::protobuf::SetLogHandler(nullptr);
    return ckptd::test::kFuzzTargets.at(std::getenv("CKPT_FUZZ_TARGET"));
  }();
  target({reinterpret_cast<const char*>(data), size});
  return 0;
}
