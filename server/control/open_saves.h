// The saves that are going on, and those that ended and still have ranks to tell.
#ifndef CKPTD_SERVER_CONTROL_OPEN_SAVES_H_
#define CKPTD_SERVER_CONTROL_OPEN_SAVES_H_

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <tuple>

#include "server/control/save_coordinator.h"

namespace ckptd::server {

// Not thread-safe.
class OpenSaves {
 public:
  using Make = std::function<absl::StatusOr<std::shared_ptr<SaveCoordinator>>()>;

  // Adds the rank to its save. If it is the first, `make` is called for one.
  absl::StatusOr<std::shared_ptr<SaveCoordinator>> Join(const v1::BeginSaveRequest& request,
                                                        const Make& make, absl::Time now);
  // Fails while a commit to the run is going on whose ranks were told that its outcome is unknown.
  absl::Status CheckSettled(const std::string& run) const;
  size_t going_on() const;
  size_t ranks() const;  // Of all the saves here.
  // Adds those that are.
  void Describe(const Visible& visible, v1::OverviewReply& reply) const;

  // Enforces their deadlines.
  void CheckDeadlines(absl::Time now);
  void AbortAll(const absl::Status& why);

 private:
  // Run, attempt, step and sequence.
  using Key = std::tuple<std::string, std::string, std::optional<int64_t>, uint64_t>;

  std::map<Key, std::shared_ptr<SaveCoordinator>> saves_;
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CONTROL_OPEN_SAVES_H_
