// What every function of the C ABI does at the boundary: errors, sized structs and handles.
#ifndef CKPTD_CLIENT_ABI_BOUNDARY_H_
#define CKPTD_CLIENT_ABI_BOUNDARY_H_

#include <unistd.h>

#include <exception>
#include <memory>
#include <string>
#include <system_error>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "ckpt/ckpt.h"
#include "client/run/checkpoint.h"
#include "client/run/run.h"
#include "client/run/update.h"
#include "common/status.h"

namespace ckptd::client {

// Remembers the process that made it.
template <typename T>
struct Handle {
  T value;
  pid_t process = getpid();
};

// It points into the checkpoint, and into itself.
class Info {
 public:
  explicit Info(const v1::Checkpoint& checkpoint);
  Info(const Info&) = delete;
  Info& operator=(const Info&) = delete;

  const ckpt_info* get() const { return &info_; }

 private:
  std::vector<ckpt_metric> metrics_;
  ckpt_info info_{};
};

}  // namespace ckptd::client

struct ckpt_state {
  // Holds the shards that were added to this state. A copy starts one of its own.
  std::shared_ptr<google::protobuf::Arena> arena;
  ckptd::client::State views;
};
struct ckpt_run : ckptd::client::Handle<std::unique_ptr<ckptd::client::Run>> {};
struct ckpt_save : ckptd::client::Handle<std::shared_ptr<ckptd::client::Save>> {};
struct ckpt_update : ckptd::client::Handle<std::unique_ptr<ckptd::client::Update>> {};
struct ckpt_checkpoint : ckptd::client::Handle<std::unique_ptr<ckptd::client::Checkpoint>> {
  ckptd::client::Info info{value->info()};
};

namespace ckptd::client {

// Null for OK.
ckpt_error* ToError(const absl::Status& status);

// Runs the body of a C function, which no exception may leave.
template <typename Body>
ckpt_error* Guarded(const Body& body) {
  try {
    return ToError(body());
  } catch (const std::bad_alloc&) {
    return ToError(absl::UnavailableError("this process is out of memory"));
  } catch (const std::system_error& error) {
    const bool no_thread = error.code() == std::errc::resource_unavailable_try_again;
    return ToError(no_thread ? absl::UnavailableError("this process cannot start another thread")
                             : absl::InternalError(error.what()));
  } catch (const std::exception& error) {
    return ToError(absl::InternalError(error.what()));
  }
}

template <typename... Pointers>
absl::Status NotNull(const Pointers&... pointers) {
  if ((... && (pointers != nullptr))) return absl::OkStatus();
  return absl::InvalidArgumentError("a required argument is null");
}

// A forked child has none of the handle's threads, and shares its sockets with the parent.
template <typename T>
bool IsOurs(const Handle<T>* handle) {
  return handle != nullptr && handle->process == getpid();
}

template <typename T>
absl::Status Usable(const Handle<T>* handle) {
  RETURN_IF_ERROR(NotNull(handle));
  if (IsOurs(handle)) return absl::OkStatus();
  return absl::InvalidArgumentError(
      "the handle belongs to the process that this one was forked from");
}

absl::Status ReadSized(const void* given, void* ours, size_t our_size);

// A caller's struct, from any version of the header. Null gives all zeroes.
template <typename Struct>
absl::StatusOr<Struct> ReadSized(const Struct* given) {
  Struct ours{};
  if (given != nullptr) RETURN_IF_ERROR(ReadSized(given, &ours, sizeof(ours)));
  return ours;
}

inline absl::Status CheckStep(int64_t step) {
  if (step >= 0) return absl::OkStatus();
  return Error(Code::kInvalidArgument, "the step is ", step, "; steps count from 0");
}

inline absl::Duration WaitLimit(int64_t milliseconds) {
  return milliseconds < 0 ? absl::InfiniteDuration() : absl::Milliseconds(milliseconds);
}

absl::StatusOr<RunOptions> ReadOptions(const ckpt_run_options* sized);
ckpt_id ToId(const std::string& bytes);
Progress ToProgress(ckpt_progress_fn function, void* context);
// `out` may be null.
absl::Status GiveReport(absl::StatusOr<Report> report, ckpt_report** out);

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_ABI_BOUNDARY_H_
