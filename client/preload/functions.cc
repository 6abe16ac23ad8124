#include "client/preload/functions.h"

#include <dlfcn.h>

#include <array>
#include <atomic>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <string_view>

#include "client/preload/process.h"

// NOLINTBEGIN(modernize-avoid-c-arrays): of entries.s.
extern "C" {
[[gnu::visibility("hidden")]] extern const size_t kCkptExportCount;
[[gnu::visibility("hidden")]] extern const char* const kCkptExportNames[];
[[gnu::visibility("hidden")]] extern std::byte kCkptEntries[];
}
// NOLINTEND(modernize-avoid-c-arrays)

namespace ckptd::preload {
namespace {

// As in entries.s.
constexpr size_t kEntryCount = 4096;
constexpr size_t kEntryBytes = 32;

struct Target {
  std::atomic<void*> real;  // Set last.
  std::atomic<Hook*> hook;
  std::atomic<CallKind> kind;
};

// dlsym may be called before any constructor has run, also by a sanitizer that is starting.
constinit std::array<Target, kEntryCount> targets{};

using Dlsym = void*(void*, const char*);

Dlsym* RealDlsym() {
  constinit static std::atomic<Dlsym*> real = nullptr;
  if (real == nullptr) real = reinterpret_cast<Dlsym*>(dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5"));
  return real;
}

bool IsEntry(const void* address) {
  return std::bit_cast<uintptr_t>(address) - std::bit_cast<uintptr_t>(&kCkptEntries[0]) <
         kEntryCount * kEntryBytes;
}

bool IsInDriver(const void* address) {
  Dl_info info{};
  if (dladdr(address, &info) == 0 || info.dli_fname == nullptr) return false;
  const std::string_view path = info.dli_fname;
  return path.substr(path.rfind('/') + 1).starts_with("libcuda.so");
}

void Aim(Target& target, void* real, Treatment treatment) {
  target.hook = treatment.hook;
  target.kind = treatment.kind;
  target.real = real;
}

CUresult MissingFunction() { return CUDA_ERROR_NOT_FOUND; }

// The caller may have linked the driver where others cannot see it, or code that would load it.
void FindExported(size_t number) {
  const char* name = kCkptExportNames[number];
  void* real = RealDlsym()(RTLD_NEXT, name);
  if (void* driver = real == nullptr ? dlopen("libcuda.so.1", RTLD_LAZY) : nullptr)
    real = RealDlsym()(driver, name);
  dlerror();
  Aim(targets[number], real != nullptr ? real : reinterpret_cast<void*>(MissingFunction),
      TreatmentOfSymbol(name));
}

}  // namespace

void* EntryFor(void* real, Treatment treatment) {
  if (IsEntry(real)) return real;
  const std::lock_guard lock(ThisProcess().entries_mutex);
  for (size_t number = kCkptExportCount; number < kEntryCount; ++number) {
    Target& target = targets[number];
    if (target.real == nullptr) Aim(target, real, treatment);
    if (target.real == real && target.hook == treatment.hook)
      return &kCkptEntries[number * kEntryBytes];
  }
  ThisProcess().sharing.RefuseForGood("it has more CUDA functions than `ckpt run` can follow");
  return real;
}

void FindExportedFunctions() {
  for (size_t number = 0; number < kCkptExportCount; ++number) {
    if (targets[number].real == nullptr) FindExported(number);
  }
}

extern "C" [[gnu::visibility("hidden")]] CUresult CkptForward(
    uint64_t first, uint64_t second, uint64_t third, uint64_t fourth, uint64_t fifth,
    uint64_t sixth, double first_float, double second_float, double third_float, double entry,
    const StackWords stack) {
  const auto number = std::bit_cast<uint64_t>(entry);
  const Target& target = targets[number];
  if (target.real == nullptr) FindExported(number);
  Call call{reinterpret_cast<Call::Function*>(target.real.load()),
            {first, second, third, fourth, fifth, sixth},
            {first_float, second_float, third_float},
            stack};
  Hook* const hook = target.hook;
  if (target.kind == CallKind::kUngated) return hook != nullptr ? hook(call) : call.Proceed();
  const Gate::Pass pass(ThisProcess().gate, target.kind);
  return hook != nullptr && pass.is_the_programs() ? hook(call) : call.Proceed();
}

// Returns the function that is to answer, or null if `found` has the answer.
extern "C" [[gnu::visibility("hidden")]] Dlsym* CkptFindSymbol(void* handle, const char* name,
                                                               void** found) {
  Dlsym* const real = RealDlsym();
  if (handle == RTLD_NEXT || name[0] != 'c' || name[1] != 'u' || name[2] < 'A' || name[2] > 'Z')
    return real;
  *found = real(handle, name);
  if (IsEntry(*found)) {
    // Our exports must not make it seem that there is a driver.
    const bool may_see_driver =
        handle == RTLD_DEFAULT && dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD) != nullptr;
    if (!may_see_driver && real(RTLD_NEXT, name) == nullptr) *found = nullptr;
    return nullptr;
  }
  if (*found == nullptr || !IsInDriver(*found)) return real;
  *found = EntryFor(*found, TreatmentOfSymbol(name));
  return nullptr;
}

}  // namespace ckptd::preload
