
#include "client/abi/boundary.h"

#include "absl/strings/str_join.h"
#include "client/transport/routes.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "common/limits.h"
#include "common/status.h"
#include "common/text.h"

struct ckpt_error {
  ckpt_code code;
  std::string message;
};

namespace ckptd::client {
namespace {

constexpr absl::Duration kDefaultTimeout = absl::Seconds(60);
// Far beyond any real wait, and short enough for sums of times not to overflow.
constexpr absl::Duration kLongestTimeout = absl::Hours(24 * 365);

struct CodeRow {
  ckpt_code code;
  Code inside;
};

constexpr auto kCodes = std::to_array<CodeRow>({
    {CKPT_OK, Code::kOk},
    {CKPT_FAILED, Code::kInternal},
    {CKPT_INVALID_ARGUMENT, Code::kInvalidArgument},
    {CKPT_NOT_FOUND, Code::kNotFound},
    {CKPT_UNAVAILABLE, Code::kUnavailable},
    {CKPT_MISMATCH, Code::kFailedPrecondition},
    {CKPT_CORRUPT, Code::kDataLoss},
    {CKPT_CONFLICT, Code::kAlreadyExists},
    {CKPT_NO_SPACE, Code::kResourceExhausted},
    {CKPT_ABORTED, Code::kAborted},
    {CKPT_CANCELLED, Code::kCancelled},
    {CKPT_OUTCOME_UNKNOWN, Code::kUnknown},
    {CKPT_PENDING, Code::kDeadlineExceeded},
    {CKPT_DENIED, Code::kPermissionDenied},
});

absl::StatusOr<Compression> ReadCompression(const char* given) {
  const absl::string_view name = given == nullptr ? kAuto : given;
  if (name == kAuto) return Compression::kAuto;
  if (name == "on") return Compression::kOn;
  if (name == "off") return Compression::kOff;
  return Error(Code::kInvalidArgument, "unknown compression ", Quote(name),
               "; use auto, on or off");
}

struct OwnedReport : ckpt_report {
  Report source;
  std::string registration;
  std::string nics;
  std::string fallback;
  std::vector<ckpt_name> names;  // The missing, the unread, then the differing.
};

}  // namespace

ckpt_error* ToError(const absl::Status& status) {
  if (status.ok()) return nullptr;
  const auto* row = std::ranges::find(kCodes, status.code(), &CodeRow::inside);
  return new ckpt_error{row == kCodes.end() ? CKPT_FAILED : row->code, Printable(status.message())};
}

absl::Status ReadSized(const void* given, void* ours, size_t our_size) {
  size_t size = 0;
  std::memcpy(&size, given, sizeof(size));
  if (size < sizeof(size) || size > kDiskAlignment) {
    return absl::InvalidArgumentError("a struct's struct_size is not set");
  }
  const std::span bytes(static_cast<const char*>(given), size);
  if (size > our_size && !std::ranges::all_of(bytes.subspan(our_size), std::logical_not())) {
    return Error(Code::kInvalidArgument, "an option is set that libckpt ", kVersion,
                 " does not have; use a newer library");
  }
  std::memcpy(ours, given, std::min(size, our_size));
  return absl::OkStatus();
}

absl::StatusOr<RunOptions> ReadOptions(const ckpt_run_options* sized) {
  // gRPC's threads and connections do not survive a fork.
  static const pid_t first_user = getpid();
  if (first_user != getpid()) {
    return absl::InvalidArgumentError(
        "libckpt cannot be used in a forked child of a process that has used it; exec first");
  }
  ASSIGN_OR_RETURN(const ckpt_run_options given, ReadSized(sized));
  const auto path = [](const char* text) { return std::string(absl::NullSafeStringView(text)); };
  RunOptions options{
      .rank = given.rank,
      .world_size = given.world_size == 0 ? 1 : given.world_size,
      .keep_last = given.keep_last,
      .transport = given.transport == nullptr ? kAuto : given.transport,
      .timeout = given.timeout_ms == 0
                     ? kDefaultTimeout
                     : std::min(absl::Milliseconds(given.timeout_ms), kLongestTimeout),
      .incremental = given.full_saves == 0,
      .credentials = {path(given.token_file),
                      {path(given.tls_ca), path(given.tls_cert), path(given.tls_key)}},
      .must_resume = given.must_resume != 0};
  std::ranges::copy(given.attempt.bytes, options.attempt.bytes.begin());
  ASSIGN_OR_RETURN(options.compression, ReadCompression(given.compression));
  options.deltas = given.deltas != 0;
  if (options.deltas && !options.incremental)
    return absl::InvalidArgumentError("deltas need incremental saves");
  options.keep.set_every(given.keep_every);
  options.keep.set_best(given.keep_best);
  if (given.keep_best != 0) {
    options.keep.set_metric(std::string(absl::NullSafeStringView(given.best_metric)));
    options.keep.set_highest(given.best_is_highest != 0);
  }
  return options;
}

ckpt_id ToId(const std::string& bytes) {
  ckpt_id id{};
  bytes.copy(reinterpret_cast<char*>(id.bytes), sizeof(id.bytes));
  return id;
}

Progress ToProgress(ckpt_progress_fn function, void* context) {
  if (function == nullptr) return {};
  return [=](uint64_t done, uint64_t total) { return function(context, done, total) == 0; };
}

Info::Info(const v1::Checkpoint& checkpoint) {
  const v1::Summary& summary = checkpoint.summary();
  metrics_.reserve(summary.metrics_size());
  for (const v1::Metric& metric : summary.metrics())
    metrics_.push_back({metric.name().c_str(), metric.value()});
  info_ = {.struct_size = sizeof(ckpt_info),
           .run = summary.run().c_str(),
           .step = summary.step(),
           .id = ToId(summary.id()),
           .created_unix_ms = summary.created_unix_ms(),
           .bytes = summary.bytes(),
           .stored_bytes = summary.stored_bytes(),
           .tensors = summary.tensors(),
           .blobs = summary.blobs(),
           .world_size = summary.world_size(),
           .pinned = checkpoint.pinned() ? 1 : 0,
           .damage = checkpoint.damage().c_str(),
           .suspect = checkpoint.suspect() ? 1 : 0,
           .damaged = checkpoint.damaged() ? 1 : 0,
           .writer = summary.writer().c_str(),
           .origin = summary.origin().c_str(),
           .metrics = metrics_.data(),
           .metric_count = metrics_.size(),
           .best = checkpoint.best() ? 1 : 0,
           .archived = checkpoint.archived() ? 1 : 0,
           .only_archived = checkpoint.only_archived() ? 1 : 0};
}

absl::Status GiveReport(absl::StatusOr<Report> report, ckpt_report** out) {
  if (!report.ok() || out == nullptr) return report.status();
  auto owned = std::make_unique<OwnedReport>();
  const Report& source = owned->source = *std::move(report);
  for (const auto* list : {&source.missing, &source.unread, &source.differing}) {
    for (const std::string& name : *list) owned->names.push_back({name.c_str(), name.size()});
  }
  owned->registration = absl::StrJoin(source.registrations, "+");
  owned->nics = absl::StrJoin(source.nics, ", ");
  owned->fallback = absl::StrJoin(source.fallbacks, "; ");
  static_cast<ckpt_report&>(*owned) = {
      .struct_size = sizeof(ckpt_report),
      .step = source.step,
      .id = ToId(source.id),
      .bytes = source.bytes,
      .bytes_sent = source.bytes_sent,
      .bytes_staged = source.bytes_staged,
      .seconds = absl::ToDoubleSeconds(source.duration),
      .seconds_to_capture = absl::ToDoubleSeconds(source.duration_to_capture),
      .transport = source.transport.c_str(),
      .registration = owned->registration.c_str(),
      .fallback = owned->fallback.c_str(),
      .missing_count = source.missing.size(),
      .missing = owned->names.data(),
      .unread_count = source.unread.size(),
      .unread = owned->names.data() + source.missing.size(),
      .bytes_copied_on_gpu = source.bytes_copied_on_gpu,
      .bytes_copied_to_host = source.bytes_copied_to_host,
      .differing_count = source.differing.size(),
      .differing = owned->names.data() + source.missing.size() + source.unread.size(),
      .bytes_discarded = source.bytes_discarded,
      .bytes_outside = source.bytes_outside,
      .nics = owned->nics.c_str(),
      .bytes_on_link = source.bytes_on_link};
  *out = owned.release();
  return absl::OkStatus();
}

}  // namespace ckptd::client

using ckptd::client::CodeRow;
using ckptd::client::kCodes;

ckpt_code ckpt_error_code(const ckpt_error* error) {
  return error == nullptr ? CKPT_OK : error->code;
}

const char* ckpt_error_message(const ckpt_error* error) {
  return error == nullptr ? "" : error->message.c_str();
}

void ckpt_error_free(ckpt_error* error) { delete error; }

const char* ckpt_code_name(ckpt_code code) {
  const auto* row = std::ranges::find(kCodes, code, &CodeRow::code);
  return ckptd::CauseName(row == kCodes.end() ? ckptd::Code::kInternal : row->inside);
}

void ckpt_report_free(ckpt_report* report) {
  delete static_cast<ckptd::client::OwnedReport*>(report);
}
