// The C functions of arenas.

#include "client/process/arena.h"

#include <cstddef>
#include <map>
#include <memory>
#include <utility>

#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "ckpt/ckpt.h"
#include "client/abi/boundary.h"
#include "common/log.h"

struct ckpt_arena : ckptd::client::Handle<std::shared_ptr<ckptd::client::Arena>> {};

namespace ckptd::client {
namespace {

absl::StatusOr<bool> Discards(uint32_t flags) {
  if ((flags & ~CKPT_ARENA_DISCARD) != 0) return absl::InvalidArgumentError("unknown flags");
  return flags != 0;
}

absl::StatusOr<SuspendOptions> ReadSuspendOptions(const ckpt_arena_options* sized) {
  ASSIGN_OR_RETURN(const ckpt_arena_options given, ReadSized(sized));
  const ckpt_run_options as_run{.struct_size = sizeof(as_run),
                                .transport = given.transport,
                                .timeout_ms = given.timeout_ms,
                                .token_file = given.token_file,
                                .tls_ca = given.tls_ca,
                                .tls_cert = given.tls_cert,
                                .tls_key = given.tls_key};
  ASSIGN_OR_RETURN(const RunOptions run, ReadOptions(&as_run));
  return SuspendOptions{run, ToProgress(given.progress, given.progress_context), given.keep != 0};
}

struct Choice {
  std::weak_ptr<Arena> arena;
  bool discard = false;
};
thread_local Choice chosen;

// The arena of each of ckpt_arena_pool_allocate's pointers.
struct Lent {
  absl::Mutex mutex;
  std::map<void*, Handle<std::shared_ptr<Arena>>> arenas ABSL_GUARDED_BY(mutex);
};

Lent& TheLent() {
  static auto* lent = new Lent();
  return *lent;
}

// These functions have no way to return it.
void LogUnlessFull(ckpt_error* error) {
  if (error != nullptr && ckpt_error_code(error) != CKPT_NO_SPACE) {
    Log(Level::kError, "ckpt: ", ckpt_error_message(error));
  }
  ckpt_error_free(error);
}

}  // namespace
}  // namespace ckptd::client

using namespace ckptd;          // NOLINT(google-build-using-namespace): C functions are global.
using namespace ckptd::client;  // NOLINT(google-build-using-namespace)

ckpt_error* ckpt_arena_create(int device, ckpt_arena** arena) {
  return Guarded([&] {
    RETURN_IF_ERROR(NotNull(arena));
    ASSIGN_OR_RETURN(std::shared_ptr<Arena> made, Arena::Create(device));
    *arena = new ckpt_arena{{std::move(made)}};
    return absl::OkStatus();
  });
}

void ckpt_arena_destroy(ckpt_arena* arena) {
  if (IsOurs(arena)) delete arena;
}

ckpt_error* ckpt_arena_allocate(ckpt_arena* arena, size_t bytes, uint32_t flags, void** data) {
  return Guarded([&] {
    RETURN_IF_ERROR(Usable(arena));
    RETURN_IF_ERROR(NotNull(data));
    ASSIGN_OR_RETURN(const bool discard, Discards(flags));
    ASSIGN_OR_RETURN(*data, arena->value->Allocate(bytes, discard));
    return absl::OkStatus();
  });
}

ckpt_error* ckpt_arena_free(ckpt_arena* arena, void* data) {
  return Guarded([&] {
    RETURN_IF_ERROR(Usable(arena));
    return data == nullptr ? absl::OkStatus() : arena->value->Free(static_cast<std::byte*>(data));
  });
}

ckpt_error* ckpt_arena_suspend(ckpt_arena* arena, const char* url,
                               const ckpt_arena_options* options, ckpt_report** report) {
  return Guarded([&] {
    RETURN_IF_ERROR(Usable(arena));
    RETURN_IF_ERROR(NotNull(url));
    ASSIGN_OR_RETURN(const SuspendOptions read, ReadSuspendOptions(options));
    return GiveReport(arena->value->Suspend(url, read), report);
  });
}

ckpt_error* ckpt_arena_resume(ckpt_arena* arena, const ckpt_arena_options* options,
                              ckpt_report** report) {
  return Guarded([&] {
    RETURN_IF_ERROR(Usable(arena));
    ASSIGN_OR_RETURN(const SuspendOptions read, ReadSuspendOptions(options));
    return GiveReport(arena->value->Resume(read), report);
  });
}

int ckpt_arena_suspended(ckpt_arena* arena) {
  return IsOurs(arena) && arena->value->suspended() ? 1 : 0;
}

ckpt_error* ckpt_arena_pool_choose(ckpt_arena* arena, uint32_t flags) {
  return Guarded([&] {
    if (arena != nullptr) RETURN_IF_ERROR(Usable(arena));
    ASSIGN_OR_RETURN(const bool discard, Discards(flags));
    chosen = {arena == nullptr ? nullptr : arena->value, discard};
    return absl::OkStatus();
  });
}

void* ckpt_arena_pool_allocate(size_t bytes, int device, void* /*stream*/) {
  void* data = nullptr;
  LogUnlessFull(Guarded([&] {
    const std::shared_ptr<Arena> arena = chosen.arena.lock();
    if (arena == nullptr || arena->ordinal() != device) {
      return Error(Code::kInvalidArgument, "this thread has chosen no arena on GPU ", device);
    }
    ASSIGN_OR_RETURN(data, arena->Allocate(bytes, chosen.discard));
    const absl::MutexLock lock(&TheLent().mutex);
    TheLent().arenas[data] = {arena};
    return absl::OkStatus();
  }));
  return data;
}

void ckpt_arena_pool_free(void* data, size_t /*bytes*/, int /*device*/, void* /*stream*/) {
  LogUnlessFull(Guarded([&] {
    std::shared_ptr<Arena> arena;
    {
      const absl::MutexLock lock(&TheLent().mutex);
      const auto found = TheLent().arenas.find(data);
      if (found == TheLent().arenas.end() || !IsOurs(&found->second)) return absl::OkStatus();
      arena = std::move(TheLent().arenas.extract(found).mapped().value);
    }
    return arena->Free(static_cast<std::byte*>(data));
  }));
}
