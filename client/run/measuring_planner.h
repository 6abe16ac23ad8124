// Planning a save's puts, with compression where the options and the store's speed call for it.
//
// Blocks are measured shortly before they are sent, where they are sent from. So shards that the
// server has already cost nothing, and the sizes are known in time to fill every slot.
#ifndef CKPTD_CLIENT_RUN_MEASURING_PLANNER_H_
#define CKPTD_CLIENT_RUN_MEASURING_PLANNER_H_

#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "client/control/context.h"
#include "client/control/session.h"
#include "client/plan/put_planner.h"

namespace ckptd::client {

// Whether a save is to be compressed, with Compression::kAuto.
bool CompressionPays(bool on_host, bool store_in_memory, const Pace& pace);

class MeasuringPlanner {
 public:
  MeasuringPlanner(Context& context, const Session& session, Emit emit);

  absl::Status Add(const PutSource& source);
  absl::Status Flush();

 private:
  bool Compresses(const Memory& memory) const;
  absl::Status Measure();

  Context& context_;
  const bool store_in_memory_;
  PutPlanner planner_;
  std::vector<PutSource> waiting_;  // All in one Memory.
  uint64_t waiting_blocks_ = 0;
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_RUN_MEASURING_PLANNER_H_
