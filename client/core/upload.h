// Getting a rank's state to the server: hashing it, declaring it, and putting what is needed.
#ifndef CKPTD_CLIENT_CORE_UPLOAD_H_
#define CKPTD_CLIENT_CORE_UPLOAD_H_

#include <cstdint>
#include <map>
#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/core/context.h"
#include "client/core/report.h"
#include "client/core/session.h"
#include "client/core/transfer.h"
#include "client/core/view.h"

namespace ckptd::client {

// Keeps the caller's memory alive until it is destroyed.
class Upload {
 public:
  // Checks the state, and finds where its memory is.
  static absl::StatusOr<std::unique_ptr<Upload>> Prepare(Context& context, const State& state);

  absl::Status StartHashing(void* stream);
  // May run beside Send.
  void AwaitHostDigests();
  // Returns once the server has acknowledged every byte, and nothing is in flight.
  absl::Status Send(Session& session, const Progress& progress, Report& report);

 private:
  struct Item {
    View view;
    Region region;
    uint64_t first_block = 0;  // Among its group's digests.
    uint64_t end_block = 0;
  };
  // The views in one Memory.
  struct Group {
    std::vector<Item> items;
    std::unique_ptr<Hashing> hashing;
  };

  explicit Upload(Context& context) : context_(context) {}

  absl::Status SendGroup(Memory* memory, const Group& group, Session& session, Transfer& transfer,
                         PutPlanner& planner);

  Context& context_;
  std::map<Memory*, Group> groups_;
  Footprint footprint_;
  uint64_t bytes_ = 0;
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_CORE_UPLOAD_H_
