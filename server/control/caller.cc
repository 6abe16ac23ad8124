#include "server/control/caller.h"

#include <algorithm>

#include "common/names.h"
#include "common/status.h"
#include "common/text.h"

namespace ckptd::server {
namespace {

bool AnyCovers(const std::vector<std::string>& prefixes, const std::string& run) {
  return std::ranges::any_of(prefixes, [&](const std::string& one) { return Covers(one, run); });
}

absl::Status MayNot(const Caller& caller, const char* verb, const std::string& run) {
  return Error(Code::kPermissionDenied, "the token of ", Quote(caller.name), " may not ", verb, " ",
               run.empty() ? "the whole store" : Quote(run));
}

}  // namespace

bool Caller::MayRead(const std::string& run) const {
  return AnyCovers(reads, run) || AnyCovers(writes, run);
}

absl::Status Caller::CheckRead(const std::string& run) const {
  return MayRead(run) ? absl::OkStatus() : MayNot(*this, "read", run);
}

absl::Status Caller::CheckWrite(const std::string& run) const {
  return AnyCovers(writes, run) ? absl::OkStatus() : MayNot(*this, "write", run);
}

absl::Status Caller::CheckList(const std::string& prefix) const {
  const auto under = [&](const std::string& right) { return Covers(prefix, right); };
  if (std::ranges::any_of(reads, under) || std::ranges::any_of(writes, under))
    return absl::OkStatus();
  return CheckRead(prefix);
}

}  // namespace ckptd::server
