// Memory of any kind, which a test can fill and read back.
#ifndef CKPTD_TESTS_SUPPORT_BUFFER_H_
#define CKPTD_TESTS_SUPPORT_BUFFER_H_

#include <cstddef>
#include <functional>
#include <memory>
#include <string>

namespace ckptd::test {

class Buffer {
 public:
  virtual ~Buffer() = default;

  virtual std::byte* data() = 0;
  // From the start.
  virtual void Write(const std::string& bytes) = 0;
  virtual std::string Read() = 0;
};

struct MemoryKind {
  const char* name;
  bool on_host;
  // Starts zeroed.
  std::function<std::unique_ptr<Buffer>(size_t size)> allocate;
  // Null, or says why this machine has none.
  std::function<std::string()> why_missing;
};

inline void PrintTo(const MemoryKind& kind, std::ostream* out) { *out << kind.name; }

MemoryKind HostKind();

}  // namespace ckptd::test

#endif  // CKPTD_TESTS_SUPPORT_BUFFER_H_
