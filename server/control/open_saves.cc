#include "server/control/open_saves.h"

#include <algorithm>

#include "common/status.h"

namespace ckptd::server {

absl::StatusOr<std::shared_ptr<SaveCoordinator>> OpenSaves::Join(
    const v1::BeginSaveRequest& request, const Make& make, absl::Time now) {
  const auto step = request.has_step() ? std::optional(request.step()) : std::nullopt;
  const Key key(request.run(), request.attempt(), step, request.sequence());
  const auto found = saves_.find(key);
  std::shared_ptr<SaveCoordinator> save = found == saves_.end() ? nullptr : found->second;
  if (save != nullptr && !request.again() && !save->outcome() && save->RetriedBy(request.rank())) {
    return absl::UnavailableError("the call has been overtaken by its own retry");
  }
  if (save != nullptr && request.again() && save->Has(request.rank()))
    save->StartOver(request.rank());
  if (save == nullptr || (save->outcome() && !save->Expects(now))) {
    ASSIGN_OR_RETURN(save, make());
    saves_[key] = save;
  }
  for (auto at = saves_.lower_bound({request.run(), request.attempt(), std::nullopt, 0});
       at != saves_.end() && std::get<0>(at->first) == request.run() &&
       std::get<1>(at->first) == request.attempt();
       ++at) {
    if (at->second != save) at->second->Overtake(*save, request);
  }
  RETURN_IF_ERROR(save->Join(request, now));
  return save;
}

absl::Status OpenSaves::CheckSettled(const std::string& run) const {
  for (auto at = saves_.lower_bound({run, "", std::nullopt, 0});
       at != saves_.end() && std::get<0>(at->first) == run; ++at) {
    if (at->second->overdue()) {
      return Error(Code::kUnavailable, "the server's disks are still committing step ",
                   at->second->step());
    }
  }
  return absl::OkStatus();
}

size_t OpenSaves::going_on() const {
  return std::ranges::count_if(saves_, [](const auto& at) { return !at.second->outcome(); });
}

size_t OpenSaves::ranks() const {
  size_t ranks = 0;
  for (const auto& [key, save] : saves_) ranks += save->joined();
  return ranks;
}

void OpenSaves::Describe(const Visible& visible, v1::OverviewReply& reply) const {
  for (const auto& [key, save] : saves_) {
    if (!save->outcome() && visible(std::get<0>(key))) save->Describe(reply);
  }
}

void OpenSaves::CheckDeadlines(absl::Time now) {
  for (const auto& [key, save] : saves_) save->CheckDeadlines(now);
  std::erase_if(saves_,
                [&](const auto& at) { return at.second->outcome() && !at.second->Expects(now); });
}

void OpenSaves::AbortAll(const absl::Status& why) {
  for (const auto& [key, save] : saves_) save->Abort(why);
}

}  // namespace ckptd::server
