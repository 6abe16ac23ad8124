#include "common/rdma/rdma_cm.h"

#include <dlfcn.h>

#include <cstdlib>
#include <span>
#include <utility>

#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "common/status.h"

namespace ckptd {
namespace {

constexpr char kLibrary[] = "librdmacm.so.1";

struct Loaded {
  absl::Mutex mutex;
  std::shared_ptr<void> library ABSL_GUARDED_BY(mutex);  // Holds are copies of it.
  CmFunctions functions;
};

Loaded& TheLoaded() {
  static auto* loaded = new Loaded();
  return *loaded;
}

}  // namespace

absl::StatusOr<std::shared_ptr<const void>> HoldCm() {
  Loaded& loaded = TheLoaded();
  const absl::MutexLock lock(&loaded.mutex);
  if (loaded.library != nullptr) return loaded.library;
  void* library = dlopen(kLibrary, RTLD_NOW);
  if (library == nullptr)
    return Error(Code::kUnavailable, "there is no ", kLibrary, "; install it");
#define CKPTD_BIND(name)                                                              \
  loaded.functions.name = reinterpret_cast<decltype(&(name))>(dlsym(library, #name)); \
  if (loaded.functions.name == nullptr) return Error(Code::kUnavailable, kLibrary, " lacks " #name);
  CKPTD_CM_FUNCTIONS(CKPTD_BIND)
#undef CKPTD_BIND
  return loaded.library = std::shared_ptr<void>(library, dlclose);
}

const CmFunctions& Cm() { return TheLoaded().functions; }

void CloseRdmaDevices() {
  Loaded& loaded = TheLoaded();
  const absl::MutexLock lock(&loaded.mutex);
  if (loaded.library.use_count() != 1) return;
  int count = 0;
  const std::unique_ptr<ibv_context*, decltype(&free)> devices(Cm().rdma_get_devices(&count), free);
  loaded.library.reset();
  if (void* still = dlopen(kLibrary, RTLD_NOW | RTLD_NOLOAD)) {
    loaded.library.reset(still, dlclose);
    return;
  }
  for (ibv_context* device : std::span(devices.get(), count)) ibv_close_device(device);
}

}  // namespace ckptd
