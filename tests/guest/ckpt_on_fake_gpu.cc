// Gives the ckpt command the fake GPU. The linker sends its calls of AllocateOnGpu here.

#include <cstddef>
#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "tests/support/fake_gpu.h"

namespace ckptd::test {
namespace {

const MemoryKind kKind = FakeGpuKind();

}  // namespace

absl::StatusOr<std::shared_ptr<std::byte>> AllocateOnFakeGpu(uint64_t bytes) asm(
    "__wrap__ZN5ckptd6client13AllocateOnGpuEm");

absl::StatusOr<std::shared_ptr<std::byte>> AllocateOnFakeGpu(uint64_t bytes) {
  const std::shared_ptr<Buffer> buffer = kKind.allocate(bytes);
  return std::shared_ptr<std::byte>(buffer, buffer->data());
}

}  // namespace ckptd::test
