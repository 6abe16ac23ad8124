#include "tests/support/buffer.h"

#include <cstddef>
#include <memory>
#include <string>

namespace ckptd::test {
namespace {

class HostBuffer final : public Buffer {
 public:
  explicit HostBuffer(size_t size) : bytes_(size, '\0') {}

  std::byte* data() override { return reinterpret_cast<std::byte*>(bytes_.data()); }
  void Write(const std::string& bytes) override { bytes.copy(bytes_.data(), bytes.size()); }
  std::string Read() override { return bytes_; }

 private:
  std::string bytes_;
};

}  // namespace

MemoryKind HostKind() {
  return {"host", true, [](size_t size) { return std::make_unique<HostBuffer>(size); }};
}

}  // namespace ckptd::test
