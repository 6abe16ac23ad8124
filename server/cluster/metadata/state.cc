#include "server/cluster/metadata/state.h"

#include <algorithm>
#include <set>
#include <utility>

#include "absl/strings/escaping.h"
#include "common/digest.h"
#include "server/store/packs/budget.h"

namespace ckptd::server {
namespace {

constexpr size_t kStripeIdBytes = 12;

}  // namespace

std::string StripeOf(absl::string_view id) {
  return absl::BytesToHexString(id.substr(0, kStripeIdBytes));
}

Id NewPackId(const std::string& stripe) {
  return Id::FromHex(stripe + Id::Random().Hex().substr(2 * kStripeIdBytes)).value_or(Id());
}

uint64_t Affinity(const std::string& node, const std::string& subject) {
  return Hash(node + subject).low;
}

const Member* Members::Find(const std::string& node) const {
  const auto found = nodes.find(node);
  return found == nodes.end() ? nullptr : &found->second;
}

bool Members::IsUp(const std::string& node) const {
  return Find(node) != nullptr && Find(node)->presence;
}

bool Members::Keeps(const std::string& node) const {
  return IsUp(node) && !Find(node)->record.draining();
}

bool Members::IsPresent(const cluster::Owner& owner) const {
  return IsUp(owner.node()) && Find(owner.node())->presence->incarnation() == owner.incarnation();
}

bool Members::IsReplaced(const std::string& node) const {
  return !IsUp(node) && std::ranges::any_of(nodes, [&](const auto& at) {
    return at.second.presence && at.second.record.address() == AddressOf(node);
  });
}

std::string Members::InChargeOf(const std::string& subject) const {
  std::pair<uint64_t, std::string> best;
  for (const auto& [id, member] : nodes) {
    if (member.presence && !member.presence->stopping()) {
      best = std::max(best, {Affinity(id, subject), id});
    }
  }
  return best.second;
}

std::string Members::ZoneOf(const std::string& node) const {
  const Member* member = Find(node);
  return member == nullptr || member->record.zone().empty() ? "node " + node
                                                            : "zone " + member->record.zone();
}

std::string Members::AddressOf(const std::string& node) const {
  return Find(node) == nullptr ? node : Find(node)->record.address();
}

uint32_t Members::Awaited() const {
  if (cluster.awaited() > 0) return cluster.awaited();
  return std::ranges::count_if(nodes, [](const auto& at) { return at.second.record.auditing(); });
}

absl::Status Members::CheckReady() const {
  if (Awaited() == 0) return absl::OkStatus();
  return Error(Code::kUnavailable, "the cluster waits for ", Awaited(),
               " more of its nodes to report what they hold");
}

absl::Status Members::CheckEnough() const {
  RETURN_IF_ERROR(CheckReady());
  const auto up = std::ranges::count_if(nodes, [&](const auto& at) { return IsUp(at.first); });
  if (up >= cluster.replicas()) return absl::OkStatus();
  return Error(Code::kUnavailable, "too few nodes for ", cluster.replicas(), " copies: ", up,
               " of ", nodes.size(), " up");
}

bool RunState::empty() const {
  return intents.empty() && holds.empty() && checkpoints.empty() && stripes.empty();
}

bool RunState::LacksAStripe(const cluster::CheckpointRecord& record) const {
  return std::ranges::any_of(record.uses(),
                             [&](const auto& use) { return GoodCopies(use.stripe()) == 0; });
}

bool RunState::IsWithheld(const cluster::CheckpointRecord& record) const {
  const auto absent = [&](const cluster::CheckpointRecord::Use& use) {
    return GoodCopies(use.stripe()) == 0 &&
           std::ranges::none_of(CopiesOf(use.stripe()), &Copy::present);
  };
  return record.set_aside() || (record.unproven() && std::ranges::any_of(record.uses(), absent));
}

Steps RunState::ToSteps() const {
  std::set<std::string> rewound;
  for (const auto& [id, record] : checkpoints)
    rewound.insert(record.rewound().begin(), record.rewound().end());
  Steps steps;
  for (const auto& [id, record] : checkpoints) {
    const auto rival = steps.find(record.summary().step());
    if (record.removed() || IsWithheld(record) || rewound.contains(record.summary().id()) ||
        (rival != steps.end() &&
         rival->second.summary.created_unix_ms() > record.summary().created_unix_ms())) {
      continue;
    }
    steps[record.summary().step()] = {
        .summary = record.summary(),
        .keep_last = record.keep_last(),
        .pinned = record.pinned(),
        .suspect = !record.only_archived() && LacksAStripe(record),
        .damaged = record.manifest_damaged() || (record.damaged() && LacksAStripe(record)),
        .archived = record.archived(),
        .only_archived = record.only_archived(),
        .adopted = record.adopted()};
  }
  return steps;
}

cluster::CheckpointRecord& RunState::RecordOf(const v1::Summary& summary) {
  return checkpoints[HexId(summary)];
}

const Copy* RunState::CopyOn(const std::string& stripe, const std::string& node) const {
  const auto record = stripes.find(stripe);
  if (record == stripes.end()) return nullptr;
  const auto found = std::ranges::find(record->second.copies(), node, &Copy::node);
  return found == record->second.copies().end() ? nullptr : &*found;
}

Copy& RunState::ClaimCopy(const std::string& stripe, const std::string& node) {
  auto& copies = *stripes[stripe].mutable_copies();
  if (const auto found = std::ranges::find(copies, node, &Copy::node); found != copies.end()) {
    return *found;
  }
  Copy& copy = *copies.Add();
  copy.set_node(node);
  copy.set_state(kLacking);
  return copy;
}

std::vector<Copy> RunState::CopiesOf(const std::string& stripe) const {
  const auto record = stripes.find(stripe);
  if (record == stripes.end()) return {};
  std::vector<Copy> copies(record->second.copies().begin(), record->second.copies().end());
  std::ranges::stable_sort(copies, {}, &Copy::state);
  return copies;
}

uint32_t RunState::GoodCopies(const std::string& stripe, const Members* members) const {
  const auto record = stripes.find(stripe);
  if (record == stripes.end()) return 0;
  return std::ranges::count_if(record->second.copies(), [&](const Copy& copy) {
    return copy.state() == kGood &&
           (members == nullptr || (members->IsUp(copy.node()) && !copy.away()));
  });
}

RunState::Users RunState::UsersOfStripes() const {
  Users users;
  for (const auto& [id, record] : checkpoints) {
    for (const auto& use : record.uses()) users[use.stripe()].push_back(&record);
  }
  return users;
}

bool RunState::IsInUse(const std::string& checkpoint) const {
  return std::ranges::any_of(
             holds, [&](const auto& at) { return at.second.checkpoint() == checkpoint; }) ||
         std::ranges::any_of(intents,
                             [&](const auto& at) { return at.second.base() == checkpoint; });
}

bool RunState::IsIntended(const std::string& stripe) const {
  return std::ranges::any_of(
      intents, [&](const auto& at) { return std::ranges::count(at.second.stripes(), stripe) > 0; });
}

// A checkpoint uses no byte of an older stripe that its previous checkpoint does not, so the
// largest use is about all that is used.
std::map<std::string, uint64_t> RunState::StripeBytes() const {
  std::map<std::string, uint64_t> bytes;
  for (const auto& [id, record] : checkpoints) {
    for (const auto& use : record.uses()) {
      bytes[use.stripe()] = std::max(bytes[use.stripe()], use.bytes());
    }
  }
  return bytes;
}

uint64_t RunState::QuotaBytes() const {
  uint64_t total = 0;
  for (const auto& [stripe, bytes] : StripeBytes()) total += bytes;
  for (const auto& [id, intent] : intents) total += intent.charged();
  return total;
}

std::string HexId(const v1::Summary& summary) { return absl::BytesToHexString(summary.id()); }

cluster::CheckpointRecord RecordFor(const v1::Root& root, uint64_t manifest_bytes) {
  std::map<std::string, uint64_t> bytes = {{StripeOf(root.summary().id()), manifest_bytes}};
  for (const v1::PackRef& pack : root.packs()) {
    uint64_t& used = bytes[StripeOf(pack.id())] += pack.length();
    for (const v1::PackRef::Gap& gap : pack.unused()) used -= gap.end() - gap.begin();
  }
  cluster::CheckpointRecord record;
  *record.mutable_summary() = root.summary();
  record.set_keep_last(root.keep_last());
  for (const auto& [stripe, used] : bytes) {
    cluster::CheckpointRecord::Use& use = *record.add_uses();
    use.set_stripe(stripe);
    use.set_bytes(used);
  }
  return record;
}

absl::Status CheckQuotas(const std::map<std::string, uint64_t>& quotas, const ClusterView& all,
                         const RunState& own, uint64_t more) {
  Quotas budgets(quotas);
  std::vector<Charge> charges;
  for (const auto& [key, run] : all.runs) {
    if (run->run != own.run) charges.emplace_back(budgets.For(run->run)).Set(run->QuotaBytes());
  }
  Charge charge = budgets.For(own.run);
  charge.Set(own.QuotaBytes());
  return charge.Add(more);
}

}  // namespace ckptd::server
