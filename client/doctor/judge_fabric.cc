#include <algorithm>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/doctor/judge.h"
#include "client/rdma/rails.h"
#include "common/net/link_messages.h"

namespace ckptd::doctor {

Finding JudgeArp(const std::vector<std::string>& interfaces, const std::string& whose) {
  return {Verdict::kWarning, "arp",
          absl::StrCat(
              whose, absl::StrJoin(interfaces, " and "),
              " may answer ARP for an RDMA port on the same subnet, so links may fail at random"),
          absl::StrCat(whose.empty() ? "" : "on the server, ", kArpIgnoreFix)};
}

Findings JudgeRails(const std::vector<RdmaPort>& ports, const v1::InspectReply& server) {
  std::vector<v1::Endpoint> endpoints(server.endpoints().begin(), server.endpoints().end());
  std::erase_if(endpoints, [](const v1::Endpoint& one) { return one.transport() != kRdma; });
  std::vector<client::Rail> rails = client::RankRails(ports, endpoints, {}, 0);
  std::erase_if(rails, [](const client::Rail& rail) { return !rail.nic.CheckUsable().ok(); });
  const auto same_fabric = [](const client::Rail& rail) {
    return rail.endpoint.fabric().empty() || rail.endpoint.fabric() == rail.nic.fabric;
  };
  if (!rails.empty() && std::ranges::none_of(rails, same_fabric)) {
    return {{Verdict::kWarning, "fabric", std::string(client::CheckRail(rails[0]).message()),
             "give both hosts a port on the same kind of fabric"}};
  }

  const bool any_works = !rails.empty() && client::CheckRail(rails[0]).ok();
  Findings findings;
  std::set<std::string> judged;
  for (const client::Rail& rail : rails) {
    const absl::Status possible = client::CheckRail(rail);
    if (possible.ok()) judged.insert(rail.nic.name());  // Those that work come first.
    if (!same_fabric(rail) || !judged.insert(rail.nic.name()).second) continue;
    findings.push_back({any_works ? Verdict::kWarning : Verdict::kProblem, "mtu",
                        absl::StrCat(possible.message(), ", so rdma cannot go that way"),
                        absl::StrCat("raise the MTU of the server's interface, or lower that of ",
                                     rail.nic.interface.name, " to match")});
  }
  return findings;
}

}  // namespace ckptd::doctor
