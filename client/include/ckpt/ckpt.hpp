// The C++20 API of libckpt: a header over the C ABI, where each call's rules are written down.
//
//   ckpt::Result<ckpt::Run> run = ckpt::Run::Open("ckpt://store/llama", {.keep_last = 3});
//   ckpt::State state;
//   state.Add("w", {.data = weights, .dtype = ckpt::DType::kBF16, .shape = {4096, 4096}});
//
//   ckpt::Result<ckpt::Save> save = run->StartSave(step, state, {.stream = stream});
//   save->WaitCaptured();  // The weights may change again.
//   save->WaitDurable();   // The checkpoint would survive a power cut.
//
//   ckpt::Result<ckpt::Checkpoint> found = run->Find(ckpt::kLatest);
//   found->Restore(state, {.stream = stream});
#ifndef CKPT_CKPT_HPP_
#define CKPT_CKPT_HPP_

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "ckpt/arena.hpp"
#include "ckpt/ckpt.h"
#include "ckpt/result.hpp"
#include "ckpt/state.hpp"
#include "ckpt/values.hpp"

namespace ckpt {

// A random id for one start of a job. Make it on one rank and send it to the others.
inline Id NewAttempt() {
  ckpt_id id{};
  ckpt_new_attempt(&id);
  return internal::FromC(id);
}

// A save in flight. The destructor waits for it, and logs a failure that nobody has seen.
class Save {
 public:
  static constexpr std::chrono::milliseconds kUntilDone{-1};

  int64_t step() const { return ckpt_save_step(handle_.get()); }
  Id id() const { return internal::FromC(ckpt_save_id(handle_.get())); }

  // With a limit, both waits answer Code::kPending when that runs out first.
  Status WaitCaptured(std::chrono::milliseconds limit = kUntilDone) {
    return Status::From(ckpt_save_wait_captured(handle_.get(), limit.count()));
  }
  Result<Report> WaitDurable(std::chrono::milliseconds limit = kUntilDone) {
    ckpt_report* report = nullptr;
    ckpt_error* error = ckpt_save_wait_durable(handle_.get(), limit.count(), &report);
    return internal::TakeReport(error, report);
  }
  void Commit() { ckpt_save_commit(handle_.get()); }
  void Cancel() { ckpt_save_cancel(handle_.get()); }

 private:
  friend class Run;

  // Owns the progress function, so that it outlives the save.
  struct Free {
    std::unique_ptr<Progress> progress;
    void operator()(ckpt_save* save) const { ckpt_save_free(save); }
  };

  Save(ckpt_save* save, std::unique_ptr<Progress> progress)
      : handle_(save, Free{std::move(progress)}) {}

  std::unique_ptr<ckpt_save, Free> handle_;
};

// What a state lacks of a checkpoint. ckpt_update_apply says what each failure means.
class Update {
 public:
  Result<Report> Apply(void* stream = nullptr) {
    ckpt_report* report = nullptr;
    ckpt_error* error = ckpt_update_apply(handle_.get(), stream, &report);
    return internal::TakeReport(error, report);
  }

 private:
  friend class Checkpoint;

  explicit Update(ckpt_update* update) : handle_(update, ckpt_update_free) {}

  std::unique_ptr<ckpt_update, decltype(&ckpt_update_free)> handle_;
};

// A committed checkpoint. The server keeps its bytes while this object lives.
class Checkpoint {
 public:
  CheckpointInfo info() const { return internal::FromC(*ckpt_checkpoint_info(handle_.get())); }
  int64_t step() const { return info().step; }
  Id id() const { return info().id; }

  // Ordered by name and rank.
  Result<std::vector<Entry>> Tensors() const { return Entries(0); }
  Result<std::vector<Entry>> Blobs() const { return Entries(CKPT_VIEW_BLOB); }

  Result<Report> Restore(const State& state, const RestoreOptions& options = {}) const {
    // Strings are restored into stand-ins, so that a failure leaves them as they were.
    std::vector<std::pair<std::string*, std::shared_ptr<std::string>>> strings;
    const Result<std::vector<Entry>> blobs =
        state.strings_.empty() ? std::vector<Entry>() : Blobs();
    if (!blobs.ok()) return blobs.status();
    const Result<State::Handle> built = state.Build([&](const State::Item& item) {
      auto bytes = std::make_shared<std::string>();
      if (const Entry* stored = Lookup(*blobs, item)) {
        bytes->resize(stored->bytes);
        strings.emplace_back(item.string, bytes);
      }
      return bytes;
    });
    if (!built.ok()) return built.status();

    const ckpt_restore_options c = ToC(options);
    ckpt_report* report = nullptr;
    ckpt_error* error = ckpt_checkpoint_restore(handle_.get(), built->get(), &c, &report);
    if (error == nullptr) {
      for (auto& [target, bytes] : strings) target->swap(*bytes);
    }
    return internal::TakeReport(error, report);
  }

  // Brings what the state lacks, and only reads the state. That may have no strings.
  Result<Update> Fetch(const State& state, const RestoreOptions& options = {}) const {
    if (!state.strings_.empty())
      return Status(Code::kInvalidArgument, "a string cannot be updated in place; restore it");
    const Result<State::Handle> built =
        state.Build([](const State::Item&) { return std::shared_ptr<std::string>(); });
    if (!built.ok()) return built.status();
    const ckpt_restore_options c = ToC(options);
    ckpt_update* update = nullptr;
    Status status = Status::From(ckpt_checkpoint_fetch(handle_.get(), built->get(), &c, &update));
    if (!status.ok()) return status;
    return Update(update);
  }

  // Has the server read and check every byte. Code::kCorrupt names what is damaged.
  Result<Report> Verify(const Progress& progress = {}) const {
    const auto c = internal::TransferOptions<ckpt_restore_options>(nullptr, progress);
    ckpt_report* report = nullptr;
    ckpt_error* error = ckpt_checkpoint_verify(handle_.get(), &c, &report);
    return internal::TakeReport(error, report);
  }

 private:
  friend class Run;

  Checkpoint(ckpt_checkpoint* checkpoint, int rank)
      : handle_(checkpoint, ckpt_checkpoint_free), rank_(rank) {}

  static ckpt_restore_options ToC(const RestoreOptions& options) {
    auto c = internal::TransferOptions<ckpt_restore_options>(options.stream, options.progress);
    c.relaxed = options.strict ? 0 : 1;
    c.peek = options.peek ? 1 : 0;
    c.gpu_headroom = options.gpu_headroom;
    return c;
  }

  Result<std::vector<Entry>> Entries(uint32_t kind) const {
    struct Found {
      uint32_t kind;
      std::vector<Entry> entries;
    } found{kind, {}};
    const auto visit = [](void* context, const ckpt_entry* entry) {
      auto* into = static_cast<Found*>(context);
      if ((entry->flags & CKPT_VIEW_BLOB) == into->kind) {
        into->entries.push_back(internal::FromC(*entry));
      }
    };
    Status listed = Status::From(ckpt_checkpoint_entries(handle_.get(), visit, &found));
    if (!listed.ok()) return listed;
    return std::move(found.entries);
  }

  const Entry* Lookup(const std::vector<Entry>& sorted, const State::Item& item) const {
    const bool per_rank = item.view.per_rank || item.view.of_rank;
    const int rank = per_rank ? item.view.of_rank.value_or(rank_) : -1;
    auto entry = std::partition_point(sorted.begin(), sorted.end(),
                                      [&](const Entry& other) { return other.name < item.name; });
    for (; entry != sorted.end() && entry->name == item.name; ++entry) {
      if (entry->rank.value_or(-1) == rank) return &*entry;
    }
    return nullptr;
  }

  std::unique_ptr<ckpt_checkpoint, decltype(&ckpt_checkpoint_free)> handle_;
  int rank_;
};

// One rank's handle on a named series of checkpoints. The destructor waits for the last save.
class Run {
 public:
  static Result<Run> Open(const std::string& url, const RunOptions& options = {}) {
    const ckpt_run_options c = internal::ToC(options);
    ckpt_run* run = nullptr;
    if (ckpt_error* error = ckpt_run_open(url.c_str(), &c, &run)) return Status::From(error);
    return Run(run, options.rank);
  }

  // `step` counts completed updates, or for a single rank is kNext.
  Result<Save> StartSave(int64_t step, const State& state, const SaveOptions& options = {}) {
    const Result<State::Handle> built = state.Build(
        [](const State::Item& item) { return std::make_shared<std::string>(*item.string); });
    if (!built.ok()) {
      ckpt_save_decline(handle_.get(), step, built.status().message().c_str());
      return built.status();
    }
    auto progress = std::make_unique<Progress>(options.progress);
    std::vector<ckpt_metric> metrics;
    metrics.reserve(options.metrics.size());
    for (const auto& [name, value] : options.metrics) metrics.push_back({name.c_str(), value});
    ckpt_save_options c = internal::ToC(options, *progress);
    c.metrics = metrics.empty() ? nullptr : metrics.data();
    c.metric_count = metrics.size();
    ckpt_save* save = nullptr;
    ckpt_error* error = ckpt_save_start(handle_.get(), step, built->get(), &c, &save);
    if (error != nullptr) return Status::From(error);
    return Save(save, std::move(progress));
  }

  // Waits for the last save, and returns its failure if nobody has seen that yet.
  Status Wait() { return Status::From(ckpt_run_wait(handle_.get())); }

  Result<Checkpoint> Find(int64_t step = kLatest) {
    ckpt_checkpoint* found = nullptr;
    if (ckpt_error* error = ckpt_find(handle_.get(), step, &found)) return Status::From(error);
    return Checkpoint(found, rank_);
  }
  Result<Checkpoint> Find(const Id& id) {
    const ckpt_id c = internal::ToC(id);
    ckpt_checkpoint* found = nullptr;
    if (ckpt_error* error = ckpt_find_id(handle_.get(), &c, &found)) return Status::From(error);
    return Checkpoint(found, rank_);
  }

  // Waits for the next checkpoint, and moves the cursor to it. Code::kPending if the limit comes
  // first.
  Result<Checkpoint> Follow(Cursor& cursor,
                            std::optional<std::chrono::milliseconds> limit = std::nullopt) {
    ckpt_cursor c{sizeof(c), cursor.step, cursor.created_unix_ms, 0};
    ckpt_checkpoint* found = nullptr;
    const int64_t wait_ms = limit ? std::max<int64_t>(limit->count(), 0) : -1;
    if (ckpt_error* error = ckpt_follow(handle_.get(), &c, wait_ms, &found))
      return Status::From(error);
    cursor = {c.step, c.created_unix_ms};
    if (c.missed_step >= 0) cursor.missed_step = c.missed_step;
    return Checkpoint(found, rank_);
  }

  // By ascending step.
  Result<std::vector<CheckpointInfo>> List() {
    std::vector<CheckpointInfo> list;
    ckpt_error* error = ckpt_run_list(handle_.get(), internal::AppendInfo, &list);
    if (error != nullptr) return Status::From(error);
    return list;
  }

  Status Remove(int64_t step) { return Status::From(ckpt_run_remove(handle_.get(), step)); }
  // Returns how many checkpoints there were.
  Result<uint64_t> RemoveAll() {
    uint64_t count = 0;
    if (ckpt_error* error = ckpt_run_remove_all(handle_.get(), &count)) return Status::From(error);
    return count;
  }
  // Removes the steps above this one, all or none. Returns how many.
  Result<uint64_t> Rewind(int64_t step) {
    uint64_t count = 0;
    if (ckpt_error* error = ckpt_run_rewind(handle_.get(), step, &count))
      return Status::From(error);
    return count;
  }
  Status Pin(int64_t step) { return Status::From(ckpt_run_set_pinned(handle_.get(), step, 1)); }
  Status Unpin(int64_t step) { return Status::From(ckpt_run_set_pinned(handle_.get(), step, 0)); }

 private:
  Run(ckpt_run* run, int rank) : handle_(run, ckpt_run_free), rank_(rank) {}

  std::unique_ptr<ckpt_run, decltype(&ckpt_run_free)> handle_;
  int rank_;
};

// The checkpoints of all runs on a server, or of the runs at and under the URL's name.
inline Result<std::vector<CheckpointInfo>> List(const std::string& url,
                                                const RunOptions& options = {}) {
  const ckpt_run_options c = internal::ToC(options);
  std::vector<CheckpointInfo> list;
  ckpt_error* error = ckpt_list(url.c_str(), &c, internal::AppendInfo, &list);
  if (error != nullptr) return Status::From(error);
  return list;
}

}  // namespace ckpt

#endif  // CKPT_CKPT_HPP_
