#include "tests/support/fake_gpu.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "client/memory/memory_map.h"
#include "common/digest.h"
#include "common/fd.h"
#include "common/limits.h"
#include "common/status.h"

namespace ckptd::test {
namespace {

using client::Region;
using client::Span;

constexpr uint64_t kCapacity = 128 * kGiB;  // Only what is written takes memory.
constexpr uint64_t kPage = 4 * kKiB;

enum class Origin { kPlain, kMapping, kPool };

struct Allocation {
  std::span<std::byte> bytes;
  Origin origin;
};

// One range of "device" addresses, and the same memory as the CPU sees it.
struct Vram {
  Fd fd{memfd_create("vram", MFD_CLOEXEC)};
  std::byte* device = Map(PROT_NONE);
  std::byte* host = Map(PROT_READ | PROT_WRITE);
  std::mutex mutex;
  std::map<const std::byte*, Allocation> allocations;  // By their end.
  uint64_t used = 0;
  std::map<const ibv_mr*, uint64_t> in_bar1;
  uint64_t bar1_used = 0;
  std::mutex driver;

  // Those that the bytes are in.
  std::vector<Allocation> Under(std::span<std::byte> bytes) {
    const std::lock_guard lock(mutex);
    std::vector<Allocation> found;
    for (auto at = allocations.upper_bound(bytes.data());
         at != allocations.end() && at->second.bytes.data() <= &bytes.back(); ++at) {
      found.push_back(at->second);
    }
    return found;
  }
  bool PeermemTakes(std::span<std::byte> bytes) {
    const std::vector<Allocation> under = Under(bytes);
    return under.size() == 1 && under[0].origin != Origin::kPool;
  }

  std::byte* Map(int protection) const {
    if (ftruncate(fd.get(), kCapacity) != 0) std::abort();
    return static_cast<std::byte*>(mmap(nullptr, kCapacity, protection, MAP_SHARED, fd.get(), 0));
  }
  bool Has(const void* address) const { return address >= device && address < device + kCapacity; }
  std::byte* OnHost(const void* address) const {
    return host + (static_cast<const std::byte*>(address) - device);
  }
};

Vram& TheVram() {
  static auto* vram = new Vram();
  return *vram;
}

// Spans of the same bytes, at the addresses that the CPU may use.
class Translated {
 public:
  explicit Translated(std::span<const Span> given) {
    for (const Span& span : given) {
      regions_.push_back({TheVram().OnHost(span.region->base), span.region->pattern});
      spans_.push_back({&regions_.back(), span.offset, span.length});
    }
  }
  const std::vector<Span>& spans() const { return spans_; }

 private:
  std::deque<Region> regions_;
  std::vector<Span> spans_;
};

std::vector<PlacedBlock> OnHost(std::span<const PlacedBlock> given) {
  std::vector<PlacedBlock> blocks(given.begin(), given.end());
  for (PlacedBlock& block : blocks) block.bytes = TheVram().OnHost(block.bytes);
  return blocks;
}

// A buffer that is on the host or on the GPU. It counts the bytes that cross between the two.
std::byte* Reach(const std::byte* buffer, uint64_t bytes) {
  if (TheVram().Has(buffer)) return TheVram().OnHost(buffer);
  TheFakeGpu().bytes_copied += bytes;
  return const_cast<std::byte*>(buffer);
}

uint64_t StoredBytes(std::span<const PlacedBlock> blocks) {
  uint64_t bytes = 0;
  for (const PlacedBlock& block : blocks) bytes += block.form.size;
  return bytes;
}

class FakeBuffer final : public Buffer {
 public:
  explicit FakeBuffer(size_t size, Origin origin = Origin::kPlain, size_t each = SIZE_MAX) {
    Vram& vram = TheVram();
    const std::lock_guard lock(vram.mutex);
    const uint64_t start = vram.used + (origin == Origin::kMapping ? 0 : 512);
    bytes_ = {vram.device + start, size};
    vram.used = RoundUp(start + size, kPage);
    if (vram.used > kCapacity / 2) throw std::runtime_error("the fake GPU is full");
    for (std::span<std::byte> left = bytes_; !left.empty();) {
      const std::span<std::byte> one = left.first(std::min(each, left.size()));
      vram.allocations[one.data() + one.size()] = {one, origin};
      left = left.subspan(one.size());
    }
  }
  ~FakeBuffer() override {
    const std::span<std::byte> pages = client::WholePages(OnHost());
    madvise(pages.data(), pages.size(), MADV_REMOVE);
    // The last one's address comes again, with other pages behind it.
    Vram& vram = TheVram();
    const std::lock_guard lock(vram.mutex);
    vram.allocations.erase(vram.allocations.upper_bound(bytes_.data()),
                           vram.allocations.upper_bound(bytes_.data() + bytes_.size()));
    if (pages.data() + pages.size() == vram.host + vram.used) vram.used = pages.data() - vram.host;
  }

  std::byte* data() override { return bytes_.data(); }
  void Write(const std::string& bytes) override {
    std::memcpy(OnHost().data(), bytes.data(), bytes.size());
  }
  std::string Read() override { return {reinterpret_cast<char*>(OnHost().data()), bytes_.size()}; }

 private:
  std::span<std::byte> OnHost() const { return {TheVram().OnHost(bytes_.data()), bytes_.size()}; }

  std::span<std::byte> bytes_;
};

class FakeQueue final : public client::Queue {
 public:
  explicit FakeQueue(std::unique_ptr<Queue> host) : host_(std::move(host)) {}

  absl::StatusOr<std::span<std::byte>> Buffer() override { return host_->Buffer(); }

  absl::StatusOr<std::span<std::byte>> OwnBuffer() override {
    if (TheFakeGpu().full) return absl::ResourceExhaustedError("the fake GPU is full");
    if (own_ == nullptr) own_ = std::make_unique<FakeBuffer>(kSlotBytes);
    return std::span(own_->data(), kSlotBytes);
  }

  absl::StatusOr<std::vector<BlockForm>> Measure(std::span<const Span> spans) override {
    return host_->Measure(Translated(spans).spans());
  }

  // These four are put off until a wait, as a GPU may.
  absl::Status Encode(std::span<const PlacedBlock> blocks, std::byte* stored) override {
    queued_.emplace_back([this, kept = OnHost(blocks), to = Reach(stored, StoredBytes(blocks))] {
      return host_->Encode(kept, to);
    });
    return absl::OkStatus();
  }
  absl::Status Decode(const std::byte* stored, std::span<const PlacedBlock> blocks) override {
    queued_.emplace_back([this, kept = OnHost(blocks), from = Reach(stored, StoredBytes(blocks))] {
      return host_->Decode(from, kept);
    });
    return absl::OkStatus();
  }
  absl::Status CopyOut(const Span& from, std::byte* to) override {
    queued_.emplace_back([this, from, to = Reach(to, from.length)] {
      return host_->CopyOut(Translated({&from, 1}).spans()[0], to);
    });
    return absl::OkStatus();
  }
  absl::Status CopyIn(const std::byte* from, const Span& to) override {
    queued_.emplace_back([this, to, from = Reach(from, to.length)] {
      return host_->CopyIn(from, Translated({&to, 1}).spans()[0]);
    });
    return absl::OkStatus();
  }

  absl::Status Wait() override {
    for (const auto& copy : std::exchange(queued_, {})) RETURN_IF_ERROR(copy());
    return absl::OkStatus();
  }

  absl::Status StartHashing(std::span<const Span> spans) override {
    blocks_ = client::CountBlocks(spans);
    if (!TheFakeGpu().hashes) return absl::OkStatus();
    queued_.emplace_back([this, kept = std::vector(spans.begin(), spans.end())] {
      return host_->StartHashing(Translated(kept).spans());
    });
    return absl::OkStatus();
  }

  absl::StatusOr<std::vector<Digest>> AwaitDigests() override {
    RETURN_IF_ERROR(Wait());
    if (!TheFakeGpu().hashes) return std::vector<Digest>(blocks_);
    return host_->AwaitDigests();
  }

 private:
  const std::unique_ptr<Queue> host_;
  std::unique_ptr<FakeBuffer> own_;
  std::vector<std::function<absl::Status()>> queued_;
  uint64_t blocks_ = 0;
};

class FakeDifferenceCoder final : public client::DifferenceCoder {
 public:
  absl::StatusOr<std::shared_ptr<std::byte>> BorrowRoom(uint64_t bytes) override {
    return host_->differences().BorrowRoom(bytes);
  }
  absl::StatusOr<std::vector<Digest>> Hash(std::span<const Span> spans) override {
    return host_->differences().Hash(Translated(spans).spans());
  }
  absl::StatusOr<std::vector<RecordEntry>> Count(std::span<const SegmentPair> pairs) override {
    return host_->differences().Count(PairsOnHost(pairs));
  }
  absl::Status Encode(std::span<const SegmentPair> pairs) override {
    if (TheFakeGpu().before_differences) TheFakeGpu().before_differences();
    return host_->differences().Encode(PairsOnHost(pairs));
  }
  absl::Status Apply(std::span<const client::Patch> given) override {
    if (TheFakeGpu().before_differences && !given.empty()) TheFakeGpu().before_differences();
    std::deque<Region> regions;
    std::vector<client::Patch> patches(given.begin(), given.end());
    for (client::Patch& patch : patches)
      patch.to = &regions.emplace_back(Region{TheVram().OnHost(patch.to->base), patch.to->pattern});
    return host_->differences().Apply(patches);
  }

 private:
  static std::vector<SegmentPair> PairsOnHost(std::span<const SegmentPair> given) {
    std::vector<SegmentPair> pairs(given.begin(), given.end());
    for (SegmentPair& pair : pairs) {
      pair.now = TheVram().OnHost(pair.now);
      pair.before = TheVram().OnHost(pair.before);
    }
    return pairs;
  }

  const std::unique_ptr<client::Memory> host_ = client::NewHostMemory();
};

class FakeFile final : public client::DeviceFile {
 public:
  // Opened anew, without O_DIRECT.
  explicit FakeFile(const Fd& fd)
      : fd_(open(absl::StrCat("/proc/self/fd/", fd.get()).c_str(),
                 fcntl(fd.get(), F_GETFL) & O_ACCMODE)) {}

  absl::Status Move(bool write, uint64_t offset, std::span<std::byte> bytes) override {
    std::byte* memory =
        TheVram().OnHost(bytes.data()) + (TheFakeGpu().misroutes ? kCapacity / 2 : 0);
    if (TheFakeGpu().failures_overlap) AwaitTheNextCall();
    if (TheFakeGpu().files_fail) return ErrnoError(EIO, "the fake file");
    const auto at = static_cast<off_t>(offset);
    const ssize_t moved = write ? pwrite(fd_.get(), memory, bytes.size(), at)
                                : pread(fd_.get(), memory, bytes.size(), at);
    return std::cmp_equal(moved, bytes.size()) ? absl::OkStatus()
                                               : ErrnoError(errno, "the fake file");
  }
  std::string why_staged() const override {
    return TheFakeGpu().native_gds ? "" : "compatibility mode";
  }

 private:
  static void AwaitTheNextCall() {
    static std::atomic<int> calls = 0;
    const int mine = ++calls;
    for (int ms = 0; ms < 1000 && calls == mine; ++ms) usleep(1000);
  }

  const Fd fd_;
};

class FakeMemory final : public client::Memory, public client::DeviceFinder {
 public:
  absl::StatusOr<client::Mapping> Find(const std::byte* address) override {
    return TheVram().Has(address) ? client::Mapping{this, {TheVram().device, kCapacity}}
                                  : client::Mapping();
  }

  bool on_host() const override { return false; }

  absl::StatusOr<std::unique_ptr<client::Hashing>> StartHashing(std::vector<Span> spans,
                                                                void* /*stream*/) override {
    struct Done final : client::Hashing {
      absl::StatusOr<std::span<const Digest>> Await(uint64_t /*blocks*/,
                                                    absl::Duration /*limit*/) override {
        return std::span(digests);
      }
      std::vector<Digest> digests;
    };
    auto done = std::make_unique<Done>();
    ASSIGN_OR_RETURN(const std::unique_ptr<client::Queue> queue, NewQueue());
    RETURN_IF_ERROR(queue->StartHashing(spans));
    ASSIGN_OR_RETURN(done->digests, queue->AwaitDigests());
    return done;
  }

  absl::StatusOr<std::unique_ptr<client::Snapshot>> StartCopying(std::span<const Span> spans,
                                                                 client::CopyPlace place,
                                                                 void* stream) override {
    using enum client::CopyPlace;
    struct OnGpu final : client::Snapshot {
      OnGpu(size_t size, Origin origin) : buffer(std::make_unique<FakeBuffer>(size, origin)) {}
      std::byte* data() const override { return buffer->data(); }
      absl::StatusOr<bool> Await(absl::Duration /*limit*/) override { return true; }
      std::unique_ptr<Buffer> buffer;
    };
    auto copy = client::NewHostMemory()->StartCopying(Translated(spans).spans(), kHost, stream);
    const uint64_t size = client::SnapshotOffsets(spans).back();
    if (place == kHost) {
      TheFakeGpu().bytes_copied += size;
      return copy;
    }
    if (TheFakeGpu().full) return absl::ResourceExhaustedError("the fake GPU is full");
    auto snapshot = std::make_unique<OnGpu>(size, place == kGpu ? Origin::kPool : Origin::kPlain);
    std::memcpy(TheVram().OnHost(snapshot->data()), (*copy)->data(), size);
    return snapshot;
  }

  uint64_t Spare(std::optional<uint64_t> /*headroom*/) override { return TheFakeGpu().spare_bytes; }

  absl::StatusOr<std::shared_ptr<std::byte>> BorrowSpare(uint64_t bytes,
                                                         client::CopyPlace place) override {
    if (TheFakeGpu().full) return absl::ResourceExhaustedError("the fake GPU is full");
    const auto room = std::make_shared<FakeBuffer>(
        bytes, place == client::CopyPlace::kGpu ? Origin::kPool : Origin::kPlain);
    return std::shared_ptr<std::byte>(room, room->data());
  }

  absl::Status AwaitStream(void* /*stream*/, absl::Duration /*limit*/) override {
    return absl::OkStatus();
  }

  absl::StatusOr<std::unique_ptr<client::Queue>> NewQueue() override {
    ASSIGN_OR_RETURN(std::unique_ptr<client::Queue> host, client::NewHostMemory()->NewQueue());
    return std::make_unique<FakeQueue>(std::move(host));
  }
  client::DifferenceCoder& differences() override { return differences_; }

  absl::StatusOr<std::shared_ptr<void>> Pin(std::span<std::byte> /*host*/) override {
    return nullptr;
  }

  absl::Status CheckFileAccess(bool natively) override {
    return !natively || TheFakeGpu().native_gds ? absl::OkStatus()
                                                : absl::UnavailableError("no gds");
  }
  absl::StatusOr<std::unique_ptr<client::DeviceFile>> OpenFile(Fd fd) override {
    return std::make_unique<FakeFile>(fd);
  }

  std::string BusAddress() override { return ""; }

  client::NicAccess nic_access() override { return {TheFakeGpu().dma_buf, TheFakeGpu().peermem}; }
  uint64_t RegistrationBudget() override { return TheFakeGpu().budget; }

  std::span<std::byte> Enclose(std::span<std::byte> bytes) override {
    const std::vector<Allocation> under = TheVram().Under(bytes);
    return {under.front().bytes.data(), std::to_address(under.back().bytes.end())};
  }

  bool JoinsNeighbours(std::span<std::byte> bytes) override {
    return TheVram().Under(bytes.first(1))[0].origin == Origin::kMapping;
  }

  // The descriptor's position says where in the memfd the dma-buf starts.
  absl::StatusOr<client::DmaBuf> Export(std::span<std::byte> bytes) override {
    if (!TheFakeGpu().dma_buf) return absl::UnavailableError("the fake GPU has no dma-buf");
    const std::vector<Allocation> under = TheVram().Under(bytes);
    const auto joins = [](const Allocation& one) {
      return one.origin == Origin::kMapping && TheFakeGpu().exports_neighbours;
    };
    if (under.size() > 1 && !std::ranges::all_of(under, joins))
      return absl::UnavailableError("the fake GPU cannot export those together");
    const std::byte* page = client::WholePages(bytes).data();
    Fd fd(open(absl::StrCat("/proc/self/fd/", TheVram().fd.get()).c_str(), O_RDWR));
    lseek(fd.get(), page - TheVram().device, SEEK_SET);
    return client::DmaBuf{std::move(fd), static_cast<uint64_t>(bytes.data() - page)};
  }

  absl::Status CheckPinnable(std::span<std::byte> bytes, bool /*writable*/) override {
    if (!TheFakeGpu().peermem) return absl::UnavailableError("it has no peermem");
    return TheVram().PeermemTakes(bytes) ? absl::OkStatus()
                                         : absl::UnavailableError("peermem cannot take that");
  }

 private:
  FakeDifferenceCoder differences_;
};

template <typename Function>
Function* Real(Function& /*ours*/, const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

ibv_mr* Refuse(int error) {
  errno = error;
  return nullptr;
}

ibv_mr* RegisterBelow(ibv_pd* pd, void* addr, size_t length, uint64_t iova, unsigned access) {
  const uint64_t limit = TheFakeGpu().max_region_bytes;
  if (limit != 0 && length > limit) return Refuse(EINVAL);
  ibv_mr* region = TheVerbsBelow().reg_mr(pd, addr, length, iova, access);
  if (region != nullptr) ++TheFakeGpu().live_regions;
  return region;
}

ibv_mr* RegisterVram(ibv_pd* pd, void* addr, size_t length, uint64_t iova, unsigned access) {
  FakeGpu& gpu = TheFakeGpu();
  Vram& vram = TheVram();
  const std::lock_guard one_at_a_time(vram.driver);
  absl::SleepFor(gpu.registration_time);
  const std::lock_guard lock(vram.mutex);
  if (length > gpu.bar1_bytes - vram.bar1_used) return Refuse(ENOMEM);
  ibv_mr* region = RegisterBelow(pd, addr, length, iova, access);
  if (region == nullptr) return nullptr;
  ++gpu.registrations;
  vram.bar1_used += vram.in_bar1[region] = length;
  gpu.most_bar1_used = std::max(gpu.most_bar1_used.load(), vram.bar1_used);
  return region;
}

}  // namespace

VerbsBelow& TheVerbsBelow() {
  static VerbsBelow below{Real(ibv_reg_mr_iova2, "ibv_reg_mr_iova2"),
                          Real(ibv_dereg_mr, "ibv_dereg_mr"),
                          Real(ibv_query_device, "ibv_query_device")};
  return below;
}

FakeGpu& TheFakeGpu() {
  static FakeGpu gpu;
  return gpu;
}

void FakeGpu::Reset() {
  static_cast<FakeGpuSettings&>(*this) = {};
  bytes_copied = most_bar1_used = 0;
  registrations = 0;
}

MemoryKind FakeGpuKind() {
  static std::once_flag once;
  std::call_once(once, [] {
    client::MemoryMap::AddDeviceKind([] { return std::make_unique<FakeMemory>(); });
  });
  return {"fake_gpu", false, [](size_t size) { return std::make_unique<FakeBuffer>(size); }};
}

MemoryKind FakeMappedKind(size_t mapping_bytes) {
  MemoryKind kind = FakeGpuKind();
  kind.allocate = [mapping_bytes](size_t size) {
    return std::make_unique<FakeBuffer>(size, Origin::kMapping, mapping_bytes);
  };
  return kind;
}

extern "C" ibv_mr* ibv_reg_mr_iova2(ibv_pd* pd, void* addr, size_t length, uint64_t iova,
                                    unsigned access) {
  if (!TheVram().Has(addr)) return RegisterBelow(pd, addr, length, iova, access);
  if (!TheFakeGpu().peermem || !TheVram().PeermemTakes({static_cast<std::byte*>(addr), length}))
    return Refuse(EFAULT);
  return RegisterVram(pd, TheVram().OnHost(addr), length, iova, access);
}

extern "C" ibv_mr* ibv_reg_dmabuf_mr(ibv_pd* pd, uint64_t offset, size_t length, uint64_t iova,
                                     int fd, int access) {
  if (!TheFakeGpu().nic_takes_dma_buf) return Refuse(EOPNOTSUPP);
  if (fd < 0) return Refuse(EBADF);
  if (offset % kPage != iova % kPage) return Refuse(EINVAL);
  const uint64_t start =
      lseek(fd, 0, SEEK_CUR) + offset + (TheFakeGpu().misroutes ? kCapacity / 2 : 0);
  return RegisterVram(pd, TheVram().host + start, length, iova, access);
}

extern "C" int ibv_dereg_mr(ibv_mr* mr) {
  {
    const std::lock_guard lock(TheVram().mutex);
    if (const auto found = TheVram().in_bar1.extract(mr)) TheVram().bar1_used -= found.mapped();
  }
  --TheFakeGpu().live_regions;
  return TheVerbsBelow().dereg_mr(mr);
}

extern "C" int ibv_query_device(ibv_context* context, ibv_device_attr* device_attr) {
  const int error = TheVerbsBelow().query_device(context, device_attr);
  if (TheFakeGpu().max_region_bytes != 0) device_attr->max_mr_size = TheFakeGpu().max_region_bytes;
  return error;
}

}  // namespace ckptd::test
