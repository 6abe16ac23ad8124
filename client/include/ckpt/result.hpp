// How the C++ API reports failure: by value, never by exception.
#ifndef CKPT_RESULT_HPP_
#define CKPT_RESULT_HPP_

#include <cstdio>
#include <cstdlib>
#include <optional>
#include <string>
#include <utility>

#include "ckpt/ckpt.h"

namespace ckpt {

// See ckpt_code for what each means.
enum class Code {
  kOk = CKPT_OK,
  kFailed = CKPT_FAILED,
  kInvalidArgument = CKPT_INVALID_ARGUMENT,
  kNotFound = CKPT_NOT_FOUND,
  kUnavailable = CKPT_UNAVAILABLE,
  kMismatch = CKPT_MISMATCH,
  kCorrupt = CKPT_CORRUPT,
  kConflict = CKPT_CONFLICT,
  kNoSpace = CKPT_NO_SPACE,
  kAborted = CKPT_ABORTED,
  kCancelled = CKPT_CANCELLED,
  kOutcomeUnknown = CKPT_OUTCOME_UNKNOWN,
  kPending = CKPT_PENDING,
  kDenied = CKPT_DENIED,
};

inline const char* CodeName(Code code) { return ckpt_code_name(static_cast<ckpt_code>(code)); }

class Status {
 public:
  Status() = default;
  Status(Code code, std::string message) : code_(code), message_(std::move(message)) {}

  // Takes over what a C function returned.
  static Status From(ckpt_error* error) {
    if (error == nullptr) return {};
    Status status(static_cast<Code>(ckpt_error_code(error)), ckpt_error_message(error));
    ckpt_error_free(error);
    return status;
  }

  bool ok() const { return code_ == Code::kOk; }
  Code code() const { return code_; }
  const std::string& message() const { return message_; }

 private:
  Code code_ = Code::kOk;
  std::string message_;
};

// A value, or the Status that says why there is none. Using the value of a failed result ends the
// process with that message.
template <typename T>
class Result {
 public:
  Result(T value) : value_(std::move(value)) {}          // NOLINT(google-explicit-constructor)
  Result(Status status) : status_(std::move(status)) {}  // NOLINT(google-explicit-constructor)

  bool ok() const { return value_.has_value(); }
  const Status& status() const { return status_; }

  T& operator*() & { return Value(*this); }
  const T& operator*() const& { return Value(*this); }
  T operator*() && { return std::move(Value(*this)); }
  T* operator->() { return &Value(*this); }
  const T* operator->() const { return &Value(*this); }

 private:
  template <typename Self>
  static auto& Value(Self& self) {
    if (!self.value_.has_value()) {
      std::fprintf(stderr, "ckpt: unchecked failure: %s\n", self.status_.message().c_str());
      std::abort();
    }
    return *self.value_;
  }

  Status status_;
  std::optional<T> value_;
};

}  // namespace ckpt

#endif  // CKPT_RESULT_HPP_
