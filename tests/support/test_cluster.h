// A real etcd, and nodes of a cluster inside the test's process.
#ifndef CKPTD_TESTS_SUPPORT_TEST_CLUSTER_H_
#define CKPTD_TESTS_SUPPORT_TEST_CLUSTER_H_

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/names.h"
#include "common/status.h"
#include "tests/support/process.h"
#include "tests/support/test_server.h"

namespace ckptd::test {

// One member, on loopback.
class TestEtcd {
 public:
  // With `tls`, it speaks only TLS and wants client certificates.
  explicit TestEtcd(TlsFiles tls = {});

  // For tests that leave it running.
  static TestEtcd& Shared();

  void Kill() { process_.reset(); }
  void Start(const std::vector<std::string>& flags = {});
  HostPort address() const { return address_; }
  // Its data.
  std::string folder() const { return directory_ / "data"; }
  // As another user of it would.
  absl::Status Put(const std::string& key, const std::string& value) const;
  // All under the prefix.
  std::map<std::string, std::string> Entries(const std::string& prefix) const;

 private:
  const TlsFiles tls_;
  TempDir directory_;
  ReservedPort port_;
  HostPort address_;
  std::optional<Process> process_;
};

class TestCluster {
 public:
  // Unless the options say otherwise, it has two copies, and a prefix of its own.
  explicit TestCluster(size_t nodes, server::ServerOptions options = {},
                       const std::string& transport = "tcp",
                       const TestEtcd& etcd = TestEtcd::Shared());

  TestServer& operator[](size_t index) { return nodes_[index]; }
  std::deque<TestServer>& nodes() { return nodes_; }
  const server::ServerOptions& options() const { return options_; }
  TestServer& Add() { return nodes_.emplace_back(transport_, options_); }

  // It names all nodes.
  std::string Url(const std::string& run = "run") const;
  ckpt::Run Open(const ckpt::RunOptions& options = {}, const std::string& run = "run") const;

  v1::SurveyReply Survey() const;
  absl::Status Administer(const v1::AdministerRequest& request) const;
  // What the packs take on all disks.
  uint64_t PackBytes() const;

 private:
  const std::string transport_;
  server::ServerOptions options_;
  std::deque<TestServer> nodes_;
};

}  // namespace ckptd::test

#endif  // CKPTD_TESTS_SUPPORT_TEST_CLUSTER_H_
