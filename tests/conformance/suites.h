// The suites that every implementation of a seam must pass. A test binary instantiates them.
#ifndef CKPTD_TESTS_CONFORMANCE_SUITES_H_
#define CKPTD_TESTS_CONFORMANCE_SUITES_H_

#include <cstdint>
#include <cstdio>
#include <deque>
#include <memory>
#include <string>
#include <tuple>

#include "common/limits.h"
#include "tests/support/buffer.h"
#include "tests/support/test_server.h"

namespace ckptd::test {

// Says so where `./dev test` finds it.
#define SKIP_IF_MISSING(kind)                                                                 \
  if (const std::string why = (kind).why_missing ? (kind).why_missing() : ""; !why.empty()) { \
    std::printf("skipped: %s\n", why.c_str());                                                \
    GTEST_SKIP() << why;                                                                      \
  }

class MemorySuite : public testing::TestWithParam<MemoryKind> {
 protected:
  void SetUp() override { SKIP_IF_MISSING(GetParam()) }
};

struct StoreKind {
  const char* name;
  uint64_t copies;
  std::shared_ptr<std::deque<TestServer>> (*start)(server::ServerOptions options);
};

inline void PrintTo(const StoreKind& kind, std::ostream* out) { *out << kind.name; }

class CatalogSuite : public testing::TestWithParam<StoreKind> {
 protected:
  static uint64_t copies() { return GetParam().copies; }
  // Any number names one.
  TestServer& server(size_t index) const { return (*servers_)[index % servers_->size()]; }
  ckpt::Run Open(const ckpt::RunOptions& options = {}, const std::string& run = "run",
                 size_t index = 0) const {
    return server(index).Open(options, run);
  }
  void RestartAll() const {
    for (TestServer& one : *servers_) one.Stop();
    for (TestServer& one : *servers_) one.Restart();
  }
  uint64_t PackBytes() const {
    uint64_t bytes = 0;
    for (const TestServer& one : *servers_) bytes += one.PackBytes();
    return bytes;
  }
  // In every copy of the packs that start with these bytes.
  void Rot(const std::string& start) const {
    for (const TestServer& one : *servers_) {
      for (const std::filesystem::path& pack : one.Packs()) {
        if (ReadFile(pack).starts_with(start)) FlipByte(pack, 0);
      }
    }
  }
  size_t Files() const {
    size_t files = 0;
    for (const TestServer& one : *servers_)
      files += one.Packs().size() + one.Files(".manifest").size();
    return files;
  }

 private:
  const std::shared_ptr<std::deque<TestServer>> servers_ =
      GetParam().start({.quotas = {{"small", 10 * kMiB}}});
};

// Its parameter is the transport's name.
class LinkSuite : public testing::TestWithParam<std::string> {};

// Saves and restores through the public API: of one kind of memory, over one transport.
class PathSuite : public testing::TestWithParam<std::tuple<std::string, MemoryKind>> {
 protected:
  void SetUp() override {
    SKIP_IF_MISSING(kind())
    server_ = std::make_unique<TestServer>(transport());
  }

  static const std::string& transport() { return std::get<0>(GetParam()); }
  static const MemoryKind& kind() { return std::get<1>(GetParam()); }
  TestServer& server() const { return *server_; }
  ckpt::Run Open() const { return server_->Open({.transport = transport()}); }

 private:
  std::unique_ptr<TestServer> server_;
};

}  // namespace ckptd::test

#endif  // CKPTD_TESTS_CONFORMANCE_SUITES_H_
