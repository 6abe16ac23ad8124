#include "client/transport/routes.h"

#include <algorithm>
#include <array>
#include <iterator>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/string_view.h"
#include "absl/synchronization/mutex.h"
#include "common/link_messages.h"
#include "common/status.h"
#include "common/text.h"
#include "common/wait.h"

namespace ckptd::client {
namespace {

constexpr std::array<const char*, 2> kFastestFirst = {kRdma, kTcp};

}  // namespace

absl::Status CheckTransportName(absl::string_view name) {
  if (name == kAuto || std::ranges::count(kFastestFirst, name) > 0) return absl::OkStatus();
  return Error(Code::kInvalidArgument, "unknown transport ", Quote(name), "; use auto, ",
               absl::StrJoin(kFastestFirst, " or "));
}

bool MayUseRdma(const std::vector<v1::Endpoint>& offered, const std::string& wanted) {
  return (wanted == kAuto || wanted == kRdma) &&
         std::ranges::count(offered, kRdma, &v1::Endpoint::transport) > 0;
}

Routes::Routes(const std::vector<v1::Endpoint>& offered, const std::string& wanted,
               Footprint footprint)
    : footprint_(std::move(footprint)) {
  for (const char* name : kFastestFirst) {
    if (wanted != kAuto && wanted != name) continue;
    const size_t before = left_.size();
    std::ranges::copy_if(offered, std::back_inserter(left_),
                         [&](const v1::Endpoint& one) { return one.transport() == name; });
    if (left_.size() == before) reasons_.push_back(absl::StrCat("the server offers no ", name));
  }
  offered_ = !left_.empty();
}

absl::StatusOr<Transport*> Routes::Current(const Patience& patience) {
  const absl::MutexLock lock(&mutex_);
  while (current_ == nullptr) {
    if (left_.empty()) {
      return Error(offered_ ? Code::kUnavailable : Code::kInternal, absl::StrJoin(reasons_, "; "));
    }
    absl::StatusOr<std::unique_ptr<Transport>> made =
        left_[0].transport() == kTcp ? NewTcpTransport(left_[0])
                                     : NewRdmaTransport(left_[0], footprint_, patience);
    if (absl::IsCancelled(made.status())) return made.status();
    if (made.ok()) {
      current_ = made_.emplace_back(*std::move(made)).get();
    } else {
      Skip(made.status());
    }
  }
  return current_;
}

void Routes::Abandon(const Transport* transport, const absl::Status& why) {
  const absl::MutexLock lock(&mutex_);
  if (transport == current_) Skip(why);
}

void Routes::Skip(const absl::Status& why) {
  reasons_.push_back(absl::StrCat(left_[0].transport(), " to ", AddressOf(left_[0]).ToString(),
                                  ": ", why.message()));
  left_.pop_front();
  current_ = nullptr;
}

std::string Routes::name() const {
  const absl::MutexLock lock(&mutex_);
  return left_.empty() ? "" : left_[0].transport();
}

std::set<std::string> Routes::registrations() const {
  const absl::MutexLock lock(&mutex_);
  return current_ == nullptr ? std::set<std::string>() : current_->registrations();
}

std::vector<std::string> Routes::reasons() const {
  const absl::MutexLock lock(&mutex_);
  return reasons_;
}

}  // namespace ckptd::client
