// The suites that every implementation of a seam must pass. A test binary instantiates them.
#ifndef CKPTD_TESTS_CONFORMANCE_SUITES_H_
#define CKPTD_TESTS_CONFORMANCE_SUITES_H_

#include <cstdio>
#include <memory>
#include <string>
#include <tuple>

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
