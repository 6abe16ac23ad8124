#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <fstream>
#include <memory>
#include <optional>
#include <span>
#include <sstream>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "client/memory/memory.h"
#include "common/codec/codec.h"
#include "common/digest.h"
#include "common/limits.h"
#include "common/memory_limit.h"
#include "common/pages.h"
#include "common/status.h"

namespace ckptd::client {
namespace {

constexpr unsigned kMaxHashThreads = 8;
constexpr uint64_t kBlocksPerTask = 64;

void Gather(const Span& from, std::byte* to) {
  from.ForEachRun(
      [&](uint64_t at, std::span<std::byte> run) { std::memcpy(to + at, run.data(), run.size()); });
}

Digest HashBlock(const Span& span, uint64_t block, std::vector<std::byte>& scratch) {
  const uint64_t at = block * kBlockBytes;
  const Span part{span.region, span.offset + at, std::min(kBlockBytes, span.length - at)};
  if (part.contiguous()) return Hash(part.bytes().data(), part.length);
  scratch.resize(kBlockBytes);
  Gather(part, scratch.data());
  return Hash(scratch.data(), part.length);
}

// Threads take the blocks in order, so that the first shards can be sent while the rest are hashed.
class HostHashing final : public Hashing {
 public:
  explicit HostHashing(std::vector<Span> spans) : spans_(std::move(spans)) {
    for (const Span& span : spans_) starts_.push_back(starts_.back() + BlockCount(span.length));
    digests_.resize(starts_.back());
    done_.resize(RoundUp(digests_.size(), kBlocksPerTask) / kBlocksPerTask);
    const unsigned threads = std::clamp(std::thread::hardware_concurrency(), 1U, kMaxHashThreads);
    while (threads_.size() < std::min<size_t>(threads, done_.size())) {
      threads_.emplace_back([this](const std::stop_token& stop) { Work(stop); });
    }
  }

  absl::StatusOr<std::span<const Digest>> Await(uint64_t blocks, absl::Duration limit) override {
    const auto ready = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
      return tasks_ready_ * kBlocksPerTask >= blocks;
    };
    const absl::MutexLock lock(&mutex_);
    mutex_.AwaitWithTimeout(absl::Condition(&ready), limit);
    return std::span(digests_).first(std::min(tasks_ready_ * kBlocksPerTask, digests_.size()));
  }

 private:
  void Work(const std::stop_token& stop) {
    std::vector<std::byte> scratch;
    for (size_t task = next_task_++; task < done_.size() && !stop.stop_requested();
         task = next_task_++) {
      const uint64_t end = std::min((task + 1) * kBlocksPerTask, digests_.size());
      for (uint64_t block = task * kBlocksPerTask; block < end; ++block) {
        const size_t index = std::ranges::upper_bound(starts_, block) - starts_.begin() - 1;
        digests_[block] = HashBlock(spans_[index], block - starts_[index], scratch);
      }
      const absl::MutexLock lock(&mutex_);
      done_[task] = true;
      while (tasks_ready_ < done_.size() && done_[tasks_ready_]) ++tasks_ready_;
    }
  }

  const std::vector<Span> spans_;
  std::vector<uint64_t> starts_ = {0};  // Each span's first block.
  std::vector<Digest> digests_;
  std::atomic<size_t> next_task_ = 0;
  absl::Mutex mutex_;
  std::vector<bool> done_;
  size_t tasks_ready_ ABSL_GUARDED_BY(mutex_) = 0;
  std::vector<std::jthread> threads_;
};

class HostSnapshot final : public Snapshot {
 public:
  explicit HostSnapshot(Pages pages) : pages_(std::move(pages)) {}

  std::byte* data() const override { return pages_.bytes().data(); }
  absl::StatusOr<bool> Await(absl::Duration /*limit*/) override { return true; }

 private:
  const Pages pages_;
};

class HostQueue final : public Queue {
 public:
  absl::StatusOr<std::span<std::byte>> Buffer() override {
    if (!buffer_) {
      ASSIGN_OR_RETURN(buffer_, Pages::Allocate(kSlotBytes));
    }
    return buffer_->bytes();
  }

  absl::StatusOr<std::vector<BlockForm>> Measure(std::span<const Span> spans) override {
    std::vector<BlockForm> forms;
    for (const Span& span : spans) {
      for (uint64_t at = 0; at < span.length; at += kBlockBytes)
        forms.push_back(
            MeasureBlock(span.bytes().subspan(at, std::min(kBlockBytes, span.length - at))));
    }
    return forms;
  }

  absl::Status Encode(std::span<const PlacedBlock> blocks, std::byte* stored) override {
    for (const PlacedBlock& block : blocks)
      EncodeBlock({block.bytes, block.length}, block.form, stored + block.offset);
    return absl::OkStatus();
  }

  absl::Status Decode(const std::byte* stored, std::span<const PlacedBlock> blocks) override {
    for (const PlacedBlock& block : blocks)
      DecodeBlock({stored + block.offset, block.form.size}, {block.bytes, block.length});
    return absl::OkStatus();
  }

  absl::Status CopyOut(const Span& from, std::byte* to) override {
    Gather(from, to);
    return absl::OkStatus();
  }

  absl::Status CopyIn(const std::byte* from, const Span& to) override {
    to.ForEachRun([&](uint64_t at, std::span<std::byte> run) {
      std::memcpy(run.data(), from + at, run.size());
    });
    return absl::OkStatus();
  }

  absl::Status Wait() override { return absl::OkStatus(); }

  absl::Status StartHashing(std::span<const Span> spans) override {
    digests_.clear();
    for (const Span& span : spans) {
      for (uint64_t block = 0; block < BlockCount(span.length); ++block) {
        digests_.push_back(HashBlock(span, block, scratch_));
      }
    }
    return absl::OkStatus();
  }

  absl::StatusOr<std::vector<Digest>> AwaitDigests() override { return digests_; }

 private:
  std::optional<Pages> buffer_;
  std::vector<std::byte> scratch_;
  std::vector<Digest> digests_;
};

// Shared memory has a name too, but no disk behind it.
constexpr std::array kInMemory = {"/dev/shm/", "/dev/hugepages/", "/dev/zero",     "/dev/nvidia",
                                  "/memfd:",   "/SYSV",           "/anon_hugepage"};

bool IsMappedFromDisk(std::span<std::byte> bytes) {
  const auto begin = reinterpret_cast<uintptr_t>(bytes.data());
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    std::istringstream fields(line);
    uintptr_t low = 0;
    uintptr_t high = 0;
    char dash = 0;
    std::string mode;
    fields >> std::hex >> low >> dash >> high >> mode;
    if (low >= begin + bytes.size() || high <= begin || !mode.ends_with('s')) continue;
    const std::string path = line.substr(std::min(line.find('/'), line.size()));
    const auto starts = [&](const char* prefix) { return path.starts_with(prefix); };
    if (!path.empty() && std::ranges::none_of(kInMemory, starts)) return true;
  }
  return false;
}

class HostMemory final : public Memory {
 public:
  bool on_host() const override { return true; }

  absl::StatusOr<std::unique_ptr<Hashing>> StartHashing(std::vector<Span> spans,
                                                        void* /*stream*/) override {
    return std::make_unique<HostHashing>(std::move(spans));
  }

  absl::StatusOr<std::unique_ptr<Snapshot>> StartCopying(std::span<const Span> spans,
                                                         CopyPlace /*place*/,
                                                         void* /*stream*/) override {
    const std::vector<uint64_t> offsets = SnapshotOffsets(spans);
    absl::StatusOr<Pages> pages = Pages::Allocate(offsets.back());
    if (!pages.ok()) return absl::ResourceExhaustedError(pages.status().message());
    for (size_t i = 0; i < spans.size(); ++i) Gather(spans[i], &pages->bytes()[offsets[i]]);
    return std::make_unique<HostSnapshot>(*std::move(pages));
  }

  uint64_t Spare(std::optional<uint64_t> /*headroom*/) override { return 0; }
  absl::StatusOr<std::shared_ptr<std::byte>> BorrowSpare(uint64_t /*bytes*/,
                                                         CopyPlace /*place*/) override {
    return absl::ResourceExhaustedError("only a GPU has spare memory");
  }

  absl::Status AwaitStream(void* /*stream*/, absl::Duration /*limit*/) override {
    return absl::OkStatus();
  }

  absl::StatusOr<std::unique_ptr<Queue>> NewQueue() override {
    return std::make_unique<HostQueue>();
  }
  DifferenceCoder& differences() override { return *differences_; }

  absl::StatusOr<std::shared_ptr<void>> Pin(std::span<std::byte> /*host*/) override {
    return nullptr;
  }

  absl::Status CheckFileAccess(bool /*natively*/) override {
    return absl::UnimplementedError("GPUDirect Storage is for GPU memory");
  }
  absl::StatusOr<std::unique_ptr<DeviceFile>> OpenFile(Fd /*fd*/) override {
    return CheckFileAccess(false);
  }

  std::string BusAddress() override { return ""; }

  NicAccess nic_access() override { return {}; }
  uint64_t RegistrationBudget() override { return std::min(4 * kGiB, MemoryLimit() / 8); }

  std::span<std::byte> Enclose(std::span<std::byte> bytes) override { return WholePages(bytes); }
  bool JoinsNeighbours(std::span<std::byte> /*bytes*/) override { return true; }

  absl::StatusOr<DmaBuf> Export(std::span<std::byte> /*bytes*/) override {
    return absl::UnimplementedError("host memory is no dma-buf");
  }

  // The kernel does not see a NIC's writes, so it could take such a page for clean and drop them.
  // Linux refuses the registration itself only from 6.5 on.
  absl::Status CheckPinnable(std::span<std::byte> bytes, bool writable) override {
    if (!writable || !IsMappedFromDisk(bytes)) return absl::OkStatus();
    return absl::UnavailableError("a NIC cannot safely write into a mapped file");
  }

 private:
  const std::unique_ptr<DifferenceCoder> differences_ = NewHostDifferenceCoder(*this);
};

}  // namespace

std::span<std::byte> WholePages(std::span<std::byte> bytes) {
  const auto page = static_cast<uint64_t>(getpagesize());
  const uint64_t lead = reinterpret_cast<uintptr_t>(bytes.data()) % page;
  return {bytes.data() - lead, RoundUp(lead + bytes.size(), page)};
}

std::unique_ptr<Memory> NewHostMemory() { return std::make_unique<HostMemory>(); }

}  // namespace ckptd::client
