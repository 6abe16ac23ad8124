// What a run's handle shares with its saves and checkpoints, any of which may outlive it.
#ifndef CKPTD_CLIENT_CONTROL_CONTEXT_H_
#define CKPTD_CLIENT_CONTROL_CONTEXT_H_

#include <cstdint>
#include <string>
#include <utility>

#include "absl/time/time.h"
#include "client/control/held_versions.h"
#include "client/control/lineage.h"
#include "client/control/pace.h"
#include "client/control/server_list.h"
#include "client/memory/memory_map.h"
#include "client/rdma/nic_domain.h"
#include "client/rdma/options.h"
#include "common/id.h"
#include "common/names.h"

namespace ckptd::client {

enum class Compression { kAuto, kOn, kOff };

struct RunOptions {
  int32_t rank = 0;
  int32_t world_size = 1;
  Id attempt;
  int64_t keep_last = 0;
  std::string transport;
  absl::Duration timeout;
  bool incremental = true;
  CredentialFiles credentials;
  bool must_resume = false;
  v1::KeepRules keep{};
  Compression compression = Compression::kAuto;
  bool deltas = false;
  RdmaOptions rdma{};  // Connect takes these from the environment.
};

struct Context {
  Context(Url where, RunOptions how, Credentials credentials)
      : url(std::move(where)),
        options(std::move(how)),
        servers(options.timeout, std::move(credentials)) {}

  const Url url;
  const RunOptions options;
  ServerList servers;
  MemoryMap memories;
  PeermemNeed peermem_need;
  Pace pace;
  HeldVersions held;
  Lineage lineage{options.must_resume};
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_CONTROL_CONTEXT_H_
