// GPU memory that can be given up, and put back at the same addresses. ckpt.h has the rules.
//
//   ckpt::Result<ckpt::Arena> arena = ckpt::Arena::Create(0);
//   void* weights = *arena->Allocate(bytes);
//   arena->Suspend("ckpt://store/server-7");  // The GPU is free for others.
//   arena->Resume();                          // Pointers and CUDA graphs work as before.
#ifndef CKPT_ARENA_HPP_
#define CKPT_ARENA_HPP_

#include <chrono>
#include <cstddef>
#include <memory>
#include <string>

#include "ckpt/ckpt.h"
#include "ckpt/result.hpp"
#include "ckpt/values.hpp"

namespace ckpt {

struct AllocateOptions {
  bool discard = false;  // It is not saved, and is zeroes after a resume.
};

struct ArenaOptions {
  std::string transport = "auto";
  std::chrono::milliseconds timeout = std::chrono::seconds(60);
  Progress progress{};
  bool keep = false;  // In a resume: leave the checkpoint pinned.
  // Paths. Each that is empty is taken from the environment.
  std::string token_file{};
  std::string tls_ca{};
  std::string tls_cert{};
  std::string tls_key{};
};

// The destructor frees all its memory.
class Arena {
 public:
  static Result<Arena> Create(int device) {
    ckpt_arena* arena = nullptr;
    if (ckpt_error* error = ckpt_arena_create(device, &arena)) return Status::From(error);
    return Arena(arena);
  }

  Result<void*> Allocate(size_t bytes, const AllocateOptions& options = {}) {
    void* data = nullptr;
    ckpt_error* error =
        ckpt_arena_allocate(handle_.get(), bytes, options.discard ? CKPT_ARENA_DISCARD : 0, &data);
    if (error != nullptr) return Status::From(error);
    return data;
  }
  Status Free(void* data) { return Status::From(ckpt_arena_free(handle_.get(), data)); }

  Result<Report> Suspend(const std::string& url, const ArenaOptions& options = {}) {
    const ckpt_arena_options c = ToC(options);
    ckpt_report* report = nullptr;
    ckpt_error* error = ckpt_arena_suspend(handle_.get(), url.c_str(), &c, &report);
    return internal::TakeReport(error, report);
  }
  Result<Report> Resume(const ArenaOptions& options = {}) {
    const ckpt_arena_options c = ToC(options);
    ckpt_report* report = nullptr;
    ckpt_error* error = ckpt_arena_resume(handle_.get(), &c, &report);
    return internal::TakeReport(error, report);
  }
  bool suspended() const { return ckpt_arena_suspended(handle_.get()) != 0; }

 private:
  explicit Arena(ckpt_arena* arena) : handle_(arena, ckpt_arena_destroy) {}

  static ckpt_arena_options ToC(const ArenaOptions& options) {
    auto c = internal::WithProgress<ckpt_arena_options>(options.progress);
    c.transport = options.transport.c_str();
    c.timeout_ms = options.timeout.count();
    c.keep = options.keep ? 1 : 0;
    internal::CopyCredentials(options, c);
    return c;
  }

  std::unique_ptr<ckpt_arena, decltype(&ckpt_arena_destroy)> handle_;
};

}  // namespace ckpt

#endif  // CKPT_ARENA_HPP_
