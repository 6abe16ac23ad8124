// The plain values that the C++ API takes and returns. ckpt.h describes each field.
#ifndef CKPT_VALUES_HPP_
#define CKPT_VALUES_HPP_

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "ckpt/ckpt.h"
#include "ckpt/state.hpp"

namespace ckpt {

inline constexpr int64_t kLatest = CKPT_STEP_LATEST;
inline constexpr int64_t kNext = CKPT_STEP_NEXT;

// Trivially copyable, so it can be sent to other ranks as 16 bytes.
struct Id {
  std::array<uint8_t, 16> bytes{};

  bool operator==(const Id&) const = default;

  std::string ToString() const {
    std::string hex;
    for (const uint8_t byte : bytes) {
      hex += "0123456789abcdef"[byte >> 4];
      hex += "0123456789abcdef"[byte & 15];
    }
    return hex;
  }
};

using Metrics = std::map<std::string, double>;

struct KeepBest {
  int64_t count = 0;
  std::string metric{};
  bool highest = false;
};

struct RunOptions {
  int rank = 0;
  int world_size = 1;
  Id attempt{};
  int64_t keep_last = 0;
  std::string transport = "auto";
  std::chrono::milliseconds timeout = std::chrono::seconds(60);
  bool incremental = true;
  // Paths. Each that is empty is taken from the environment.
  std::string token_file{};
  std::string tls_ca{};
  std::string tls_cert{};
  std::string tls_key{};
  bool must_resume = false;
  int64_t keep_every = 0;
  KeepBest keep_best{};
  std::string compression = "auto";  // Or "on", or "off".
  bool deltas = false;
};

// Return false to cancel. Must not throw.
using Progress = std::function<bool(uint64_t bytes_done, uint64_t bytes_total)>;

struct SaveOptions {
  void* stream = nullptr;  // A cudaStream_t.
  bool overwrite = false;
  Progress progress{};
  // In bytes, and unless set the library's choice. With both budgets 0, all is read in place.
  std::optional<int64_t> gpu_budget{};
  std::optional<int64_t> host_budget{};
  std::optional<int64_t> gpu_headroom{};
  bool hold = false;        // Commit only after Save::Commit.
  bool standalone = false;  // It may follow any checkpoint.
  Metrics metrics{};
};

struct RestoreOptions {
  void* stream = nullptr;  // A cudaStream_t.
  bool strict = true;      // False: missing and unread names go into the report.
  Progress progress{};
  bool peek = false;         // The job does not go on from this checkpoint.
  int64_t gpu_headroom = 0;  // For a fetch.
};

struct Report {
  int64_t step = 0;
  Id id;
  uint64_t bytes = 0;
  uint64_t bytes_sent = 0;
  uint64_t bytes_staged = 0;
  double seconds = 0;
  double seconds_to_capture = 0;
  std::string transport;
  std::string registration;
  std::string fallback;
  std::vector<std::string> missing;
  std::vector<std::string> unread;
  uint64_t bytes_copied_on_gpu = 0;
  uint64_t bytes_copied_to_host = 0;
  std::vector<std::string> differing;
  uint64_t bytes_discarded = 0;
  uint64_t bytes_outside = 0;
  std::string nics{};
  uint64_t bytes_on_link = 0;
};

struct CheckpointInfo {
  std::string run;
  int64_t step = 0;
  Id id;
  int64_t created_unix_ms = 0;
  uint64_t bytes = 0;
  uint64_t stored_bytes = 0;
  uint64_t tensors = 0;
  uint64_t blobs = 0;
  int world_size = 0;
  bool pinned = false;
  std::string damage;
  bool suspect = false;
  bool damaged = false;
  std::string writer;
  std::string origin;
  Metrics metrics{};
  bool best = false;
  bool archived = false;
  bool only_archived = false;
};

// How far a follower has come.
struct Cursor {
  int64_t step = -1;
  int64_t created_unix_ms = 0;
  std::optional<int64_t> missed_step{};
};

// A stored tensor or blob.
struct Entry {
  std::string name;
  DType dtype = DType::kUnknown;
  std::vector<int64_t> shape;
  uint64_t bytes = 0;
  std::optional<int> rank;  // Set for a per-rank value.
};

// Conversions to and from the C structs. Not part of the API.
namespace internal {

inline Id FromC(const ckpt_id& c) {
  Id id;
  std::copy_n(c.bytes, id.bytes.size(), id.bytes.begin());
  return id;
}

inline ckpt_id ToC(const Id& id) {
  ckpt_id c{};
  std::copy_n(id.bytes.begin(), id.bytes.size(), c.bytes);
  return c;
}

template <typename Options, typename COptions>
void CopyCredentials(const Options& options, COptions& c) {
  c.token_file = options.token_file.c_str();
  c.tls_ca = options.tls_ca.c_str();
  c.tls_cert = options.tls_cert.c_str();
  c.tls_key = options.tls_key.c_str();
}

inline ckpt_run_options ToC(const RunOptions& options) {
  ckpt_run_options c{};
  c.struct_size = sizeof(c);
  c.rank = options.rank;
  c.world_size = options.world_size;
  c.attempt = ToC(options.attempt);
  c.keep_last = options.keep_last;
  c.transport = options.transport.c_str();
  c.timeout_ms = options.timeout.count();
  c.full_saves = options.incremental ? 0 : 1;
  c.must_resume = options.must_resume ? 1 : 0;
  c.keep_every = options.keep_every;
  c.keep_best = options.keep_best.count;
  c.best_metric = options.keep_best.metric.c_str();
  c.best_is_highest = options.keep_best.highest ? 1 : 0;
  c.compression = options.compression.c_str();
  c.deltas = options.deltas ? 1 : 0;
  CopyCredentials(options, c);
  return c;
}

// `progress` must outlive the operation.
template <typename COptions>
COptions WithProgress(const Progress& progress) {
  COptions c{};
  c.struct_size = sizeof(c);
  if (progress) {
    c.progress = [](void* function, uint64_t done, uint64_t total) {
      return (*static_cast<const Progress*>(function))(done, total) ? 0 : 1;
    };
    c.progress_context = const_cast<Progress*>(&progress);
  }
  return c;
}

// The options that saves and restores share.
template <typename COptions>
COptions TransferOptions(void* stream, const Progress& progress) {
  auto c = WithProgress<COptions>(progress);
  c.stream = stream;
  return c;
}

inline ckpt_save_options ToC(const SaveOptions& options, const Progress& progress) {
  auto c = TransferOptions<ckpt_save_options>(options.stream, progress);
  const auto budget = [](std::optional<int64_t> bytes) {
    return bytes == 0 ? CKPT_NO_BUDGET : bytes.value_or(0);
  };
  c.overwrite = options.overwrite ? 1 : 0;
  c.gpu_budget = budget(options.gpu_budget);
  c.host_budget = budget(options.host_budget);
  c.gpu_headroom = options.gpu_headroom == 0 ? 1 : options.gpu_headroom.value_or(0);
  c.hold = options.hold ? 1 : 0;
  c.standalone = options.standalone ? 1 : 0;
  return c;
}

inline Result<Report> TakeReport(ckpt_error* error, ckpt_report* c) {
  if (error != nullptr) return Status::From(error);
  const auto names = [](const ckpt_name* list, size_t count) {
    std::vector<std::string> strings;
    strings.reserve(count);
    for (size_t i = 0; i < count; ++i) strings.emplace_back(list[i].data, list[i].length);
    return strings;
  };
  Report report{.step = c->step,
                .id = FromC(c->id),
                .bytes = c->bytes,
                .bytes_sent = c->bytes_sent,
                .bytes_staged = c->bytes_staged,
                .seconds = c->seconds,
                .seconds_to_capture = c->seconds_to_capture,
                .transport = c->transport,
                .registration = c->registration,
                .fallback = c->fallback,
                .missing = names(c->missing, c->missing_count),
                .unread = names(c->unread, c->unread_count),
                .bytes_copied_on_gpu = c->bytes_copied_on_gpu,
                .bytes_copied_to_host = c->bytes_copied_to_host,
                .differing = names(c->differing, c->differing_count),
                .bytes_discarded = c->bytes_discarded,
                .bytes_outside = c->bytes_outside,
                .nics = c->struct_size > offsetof(ckpt_report, nics) ? c->nics : "",
                .bytes_on_link = c->struct_size > offsetof(ckpt_report, bytes_on_link)
                                     ? c->bytes_on_link
                                     : c->bytes_sent};
  ckpt_report_free(c);
  return report;
}

inline CheckpointInfo FromC(const ckpt_info& c) {
  CheckpointInfo info{.run = c.run,
                      .step = c.step,
                      .id = FromC(c.id),
                      .created_unix_ms = c.created_unix_ms,
                      .bytes = c.bytes,
                      .stored_bytes = c.stored_bytes,
                      .tensors = c.tensors,
                      .blobs = c.blobs,
                      .world_size = c.world_size,
                      .pinned = c.pinned != 0,
                      .damage = c.damage,
                      .suspect = c.suspect != 0,
                      .damaged = c.damaged != 0,
                      .writer = c.writer,
                      .origin = c.origin};
  if (c.struct_size <= offsetof(ckpt_info, only_archived)) return info;
  for (size_t i = 0; i < c.metric_count; ++i) info.metrics[c.metrics[i].name] = c.metrics[i].value;
  info.best = c.best != 0;
  info.archived = c.archived != 0;
  info.only_archived = c.only_archived != 0;
  return info;
}

inline void AppendInfo(void* list, const ckpt_info* info) {
  static_cast<std::vector<CheckpointInfo>*>(list)->push_back(FromC(*info));
}

inline Entry FromC(const ckpt_entry& c) {
  return {.name = std::string(c.name, c.name_length),
          .dtype = static_cast<DType>(c.dtype),
          .shape = std::vector<int64_t>(c.shape, c.shape + c.ndim),
          .bytes = c.bytes,
          .rank = c.rank < 0 ? std::nullopt : std::optional<int>(static_cast<int>(c.rank))};
}

}  // namespace internal
}  // namespace ckpt

#endif  // CKPT_VALUES_HPP_
