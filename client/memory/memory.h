// The seam between the pipelines and where the caller's bytes live: the host, or a GPU.
#ifndef CKPTD_CLIENT_MEMORY_MEMORY_H_
#define CKPTD_CLIENT_MEMORY_MEMORY_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/memory/difference_coder.h"
#include "client/memory/region.h"
#include "common/codec/block_format.h"
#include "common/digest.h"
#include "common/fd.h"

namespace ckptd::client {

// The digests of some spans, while they are being made. It must not outlive its Memory.
class Hashing {
 public:
  virtual ~Hashing() = default;

  // Waits until the first `blocks` digests are ready, for at most `limit`. Returns all that are.
  virtual absl::StatusOr<std::span<const Digest>> Await(uint64_t blocks, absl::Duration limit) = 0;
};

// Copies of some spans, while they are being made. Each is dense, and starts at the next multiple
// of kPieceAlignment. It must not outlive its Memory.
class Snapshot {
 public:
  virtual ~Snapshot() = default;

  virtual std::byte* data() const = 0;
  // Whether the copies were made within `limit`.
  virtual absl::StatusOr<bool> Await(absl::Duration limit) = 0;
};

inline constexpr uint64_t kMaxMeasuredBlocks = 4096;

// Work on the spans of one slot, carried out in order. For one thread at a time.
class Queue {
 public:
  virtual ~Queue() = default;

  // kSlotBytes of host memory, made at the first call. Copies go from and to it, or one range
  // that the Memory has pinned, or the Memory itself.
  virtual absl::StatusOr<std::span<std::byte>> Buffer() = 0;
  // As much of the Memory itself, for a NIC or a drive to reach. It fails on a GPU that is full.
  virtual absl::StatusOr<std::span<std::byte>> OwnBuffer() { return Buffer(); }
  // The form of each block of some contiguous spans, which have up to kMaxMeasuredBlocks.
  virtual absl::StatusOr<std::vector<BlockForm>> Measure(std::span<const Span> spans) = 0;

  // These four may return before they are done, and even before they have begun. The blocks'
  // offsets count from `stored`, and end within a slot. Blocks that are malformed, or that have
  // changed since they were measured, give bytes that do not match their digests.
  virtual absl::Status Encode(std::span<const PlacedBlock> blocks, std::byte* stored) = 0;
  virtual absl::Status Decode(const std::byte* stored, std::span<const PlacedBlock> blocks) = 0;
  virtual absl::Status CopyOut(const Span& from, std::byte* to) = 0;
  virtual absl::Status CopyIn(const std::byte* from, const Span& to) = 0;
  // Has them begin.
  virtual absl::Status Start() { return absl::OkStatus(); }
  virtual absl::Status Wait() = 0;
  // Sees the copies before it, and what a NIC has finished writing.
  virtual absl::Status StartHashing(std::span<const Span> spans) = 0;
  virtual absl::StatusOr<std::vector<Digest>> AwaitDigests() = 0;
};

// A file that a GPU reads and writes by GPUDirect Storage. Thread-safe.
class DeviceFile {
 public:
  virtual ~DeviceFile() = default;

  // Returns once all the bytes have moved.
  virtual absl::Status Move(bool write, uint64_t offset, std::span<std::byte> bytes) = 0;
  // Empty if they do not go through host memory.
  virtual std::string why_staged() const = 0;
};

struct DmaBuf {
  Fd fd;
  uint64_t offset;  // Of the first byte that was asked for.
};

enum class CopyPlace {
  kHost,
  kGpu,
  kGpuForPeermem,  // In memory that nvidia-peermem can register, which is slower to get.
};

// The ways in which a GPU's driver can give its memory to a NIC.
struct NicAccess {
  bool dma_buf = false;
  bool peermem = false;
};

// Spans given to it are not empty. Thread-safe.
class Memory {
 public:
  virtual ~Memory() = default;

  // Whether the CPU can touch the bytes.
  virtual bool on_host() const = 0;

  // A GPU hashes its bytes as they are at this point in `stream`. The host has no such order, so
  // its bytes must be left alone until their digests are ready.
  virtual absl::StatusOr<std::unique_ptr<Hashing>> StartHashing(std::vector<Span> spans,
                                                                void* stream) = 0;
  // Like hashing, in the order of `stream`; on the host, at once. ResourceExhausted if there is no
  // room for the copies.
  virtual absl::StatusOr<std::unique_ptr<Snapshot>> StartCopying(std::span<const Span> spans,
                                                                 CopyPlace place, void* stream) = 0;
  // How much of a GPU's memory copies may take without getting in the caller's way. `headroom` is
  // how much more than now the caller will need, if it knows.
  virtual uint64_t Spare(std::optional<uint64_t> headroom) = 0;
  // Room for a queue's copies, in that memory. ResourceExhausted if there is none.
  virtual absl::StatusOr<std::shared_ptr<std::byte>> BorrowSpare(uint64_t bytes,
                                                                 CopyPlace place) = 0;
  // Waits for the work now queued on `stream`.
  virtual absl::Status AwaitStream(void* stream, absl::Duration limit) = 0;
  virtual absl::StatusOr<std::unique_ptr<Queue>> NewQueue() = 0;
  virtual DifferenceCoder& differences() = 0;

  // Lets queues copy from and to host memory, while the result lives. It may be null.
  virtual absl::StatusOr<std::shared_ptr<void>> Pin(std::span<std::byte> host) = 0;

  // Whether OpenFile can work, or with `natively` work without host memory, or why not.
  virtual absl::Status CheckFileAccess(bool natively) = 0;
  virtual absl::StatusOr<std::unique_ptr<DeviceFile>> OpenFile(Fd fd) = 0;

  // The rest is for a NIC. Such as "0000:1B:00.0", or empty.
  virtual std::string BusAddress() = 0;
  virtual NicAccess nic_access() = 0;
  // How many of its bytes one operation may have registered at once, with all NICs together.
  virtual uint64_t RegistrationBudget() = 0;
  // This gives the allocations or pages that hold the bytes.
  virtual std::span<std::byte> Enclose(std::span<std::byte> bytes) = 0;
  // Whether one registration may also cover the like allocations that touch this one.
  virtual bool JoinsNeighbours(std::span<std::byte> bytes) = 0;
  virtual absl::StatusOr<DmaBuf> Export(std::span<std::byte> bytes) = 0;
  // Whether the bytes may be registered by their address, or why not.
  virtual absl::Status CheckPinnable(std::span<std::byte> bytes, bool writable) = 0;
};

struct Mapping {
  Memory* memory = nullptr;
  std::span<const std::byte> bytes;  // Known to be in it. It may be empty.
};

// Knows the addresses of one kind of device, and owns their Memories. Not thread-safe.
class DeviceFinder {
 public:
  virtual ~DeviceFinder() = default;

  // Has no memory if the address is not on such a device.
  virtual absl::StatusOr<Mapping> Find(const std::byte* address) = 0;
};

// Widened to the host's page boundaries.
std::span<std::byte> WholePages(std::span<std::byte> bytes);

std::unique_ptr<Memory> NewHostMemory();
// In a build without CUDA, a GPU address is an error that says so.
std::unique_ptr<DeviceFinder> NewCudaFinder();
bool HasCudaSupport();
// On the first GPU, for a program that has no CUDA of its own. Unavailable if there is none.
absl::StatusOr<std::shared_ptr<std::byte>> AllocateOnGpu(uint64_t bytes);
// The handle of libcuda, or null while the process has not loaded it. Cheap enough for every view.
void* LoadedCudaDriver();

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_MEMORY_MEMORY_H_
