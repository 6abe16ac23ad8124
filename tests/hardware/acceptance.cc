#include "tests/hardware/acceptance.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <stdexcept>
#include <string_view>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "ckpt/ckpt.hpp"
#include "tests/support/checks.h"

namespace ckptd::test {
namespace {

bool IsRegistration(const std::string& path) { return path == "dma-buf" || path == "peermem"; }

// NVIDIA does not promise that a NIC can reach managed memory, or a pool's.
bool MustBeDirect(const std::string& path, std::string_view kind) {
  if (kind == "managed" || kind == "pool") return false;
  return IsRegistration(path) || path == "rdma";
}

// The first is saved in place, and the second from a copy if there is room for one.
std::vector<ckpt::Report> RoundTrips(ckpt::Run& run, const MemoryKind& kind, size_t bytes) {
  const auto memory = kind.allocate(bytes);
  ckpt::State state;
  size_t at = 0;
  for (const size_t size : {size_t{1}, size_t{4093}, size_t{65'537}, bytes / 7}) {
    state.AddBlob(std::to_string(at), memory->data() + at, size);
    at += size;
  }
  state.AddBlob("rest", memory->data() + at, bytes - at);

  const std::array<ckpt::SaveOptions, 2> ways = {
      {{.gpu_budget = 0, .host_budget = 0}, {.host_budget = 0, .gpu_headroom = 0}}};
  std::vector<ckpt::Report> reports;
  for (const ckpt::SaveOptions& way : ways) {
    const auto step = static_cast<int64_t>(reports.size()) + 1;
    const std::string wanted = RandomBytes(bytes, step);
    memory->Write(wanted);
    reports.push_back(Must(Must(run.StartSave(step, state, way)).WaitDurable()));
    memory->Write(std::string(bytes, '\0'));
    const ckpt::Checkpoint checkpoint = Must(run.Find(step));
    reports.push_back(Must(checkpoint.Restore(state)));
    if (memory->Read() != wanted) throw std::runtime_error("other bytes came back than were saved");
    Must(checkpoint.Verify());
  }
  return reports;
}

Outcome Judge(const std::vector<ckpt::Report>& reports, const std::string& path,
              const MemoryKind& kind) {
  const auto rate = [](const ckpt::Report& report) {
    return static_cast<double>(report.bytes) / report.seconds / 1e9;
  };
  const std::string rates = absl::StrCat(
      reports.size() > 1 ? absl::StrFormat("save %.2f GB/s, ", rate(reports.end()[-2])) : "",
      absl::StrFormat("restore %.2f GB/s", rate(reports.back())));
  for (const ckpt::Report& report : reports) {
    if (report.bytes_staged > 0) {
      return {MustBeDirect(path, kind.name) ? Outcome::kFailed : Outcome::kStaged,
              absl::StrFormat("%s; %d of %d bytes staged%s%s", rates, report.bytes_staged,
                              report.bytes, report.fallback.empty() ? "" : ": ", report.fallback)};
    }
    if (IsRegistration(path) && report.registration != path) {
      return {Outcome::kFailed, "it was registered by " + report.registration};
    }
  }
  return {Outcome::kDirect, rates};
}

// The restore checks every block where it has landed.
ckpt::Report RestoreMany(ckpt::Run& run, const MemoryKind& kind, const Allocations& allocations) {
  constexpr size_t kDifferent = 7;
  const auto& [count, bytes, adjacent] = allocations;
  const auto view_of = [size = static_cast<int64_t>(bytes)](void* data) {
    return ckpt::TensorView{.data = data, .dtype = ckpt::DType::kU8, .shape = {size}};
  };
  std::vector<std::string> contents(kDifferent);
  ckpt::State saved;
  for (size_t index = 0; index < count; ++index) {
    std::string& content = contents[index % kDifferent];
    if (content.empty()) content = RandomBytes(bytes, index);
    saved.Add(std::to_string(index), view_of(content.data()));
  }
  Must(Must(run.StartSave(0, saved, {.host_budget = 0})).WaitDurable());

  std::vector<std::unique_ptr<Buffer>> buffers;
  ckpt::State state;
  for (size_t index = 0; index < count; ++index) {
    if (!adjacent || buffers.empty())
      buffers.push_back(kind.allocate(bytes * (adjacent ? count : 1)));
    state.Add(std::to_string(index),
              view_of(buffers.back()->data() + (adjacent ? index * bytes : 0)));
  }
  return Must(Must(run.Find(0)).Restore(state));
}

Outcome InScratchRun(const std::string& url, const std::string& path,
                     const std::function<Outcome(ckpt::Run& run)>& work) {
  try {
    ckpt::Run run =
        Must(ckpt::Run::Open(absl::StrCat(url, "/acceptance-", ckpt::NewAttempt().ToString()),
                             {.keep_last = 1, .transport = IsRegistration(path) ? "rdma" : path}));
    const absl::Cleanup remove = [&] { std::ignore = run.RemoveAll(); };
    return work(run);
  } catch (const std::exception& error) {
    return {Outcome::kFailed, error.what()};
  }
}

}  // namespace

Outcome TryPath(const std::string& url, const std::string& path, const MemoryKind& kind,
                size_t bytes) {
  return InScratchRun(
      url, path, [&](ckpt::Run& run) { return Judge(RoundTrips(run, kind, bytes), path, kind); });
}

Outcome TryAllocations(const std::string& url, const std::string& path, const MemoryKind& kind,
                       const Allocations& allocations) {
  return InScratchRun(url, path, [&](ckpt::Run& run) {
    const ckpt::Report report = RestoreMany(run, kind, allocations);
    Outcome outcome = Judge({report}, path, kind);
    if (report.bytes_sent != report.bytes)
      outcome = {Outcome::kFailed, "not all of the bytes moved"};
    outcome.detail = absl::StrFormat("%d allocations: %s", allocations.count, outcome.detail);
    return outcome;
  });
}

}  // namespace ckptd::test
