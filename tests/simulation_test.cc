// Many clients against one server, with kills, pauses, lost messages and crashes, in an order that
// a seed decides. After every event the store is compared with a model.
#include <cstdlib>
#include <deque>
#include <iostream>
#include <map>
#include <random>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/str_join.h"
#include "gtest/gtest.h"
#include "tests/support/checks.h"
#include "tests/support/rig.h"

namespace ckptd::test {
namespace {

// What the store must hold. It knows nothing of files, sessions or leases.
struct Model {
  struct Entry {
    std::string id;
    int64_t keep_last = 0;
    bool pinned = false;
    bool operator==(const Entry&) const = default;
  };
  using Key = std::pair<std::string, int64_t>;

  const std::pair<const Key, Entry>* Latest(const std::string& run) const {
    const auto after = entries.upper_bound({run, INT64_MAX});
    return after == entries.begin() || std::prev(after)->first.first != run ? nullptr
                                                                            : &*std::prev(after);
  }

  bool Accepts(const Key& key, const std::string& replaces) const {
    const auto* latest = Latest(key.first);
    return latest == nullptr || latest->first < key ||
           (latest->first == key && latest->second.id == replaces && !latest->second.pinned);
  }

  bool Expired(const Key& key) const {
    const int64_t keep = Latest(key.first)->second.keep_last;
    return keep > 0 && !entries.at(key).pinned &&
           std::distance(entries.find(key), entries.upper_bound({key.first, INT64_MAX})) > keep;
  }

  bool Has(const std::string& id) const {
    return std::ranges::any_of(entries, [&](const auto& at) { return at.second.id == id; });
  }

  std::map<Key, Entry> entries;
};

// One rank's save. It follows the rules that the library does, a call at a time.
struct Rank {
  enum class Next { kBegin, kDeclare, kPut, kSeal, kAwait, kOver };

  v1::BeginSaveRequest request;
  Blobs blobs;
  std::shared_ptr<const Blobs> whole;  // Of all the ranks.
  Next next = Next::kBegin;
  v1::BeginSaveReply begun;
  bool declared = false;
  std::deque<v1::DeclareReply::Need> owed;
  std::shared_future<absl::Status> answer;
  int paused_until = 0;
  int tries = 0;
};

class Simulation {
 public:
  Simulation(uint64_t seed, std::map<std::string, int>& counts) : random_(seed), counts_(counts) {
    Boot();
  }

  void Run(int events) {
    for (; event_ < events && !testing::Test::HasFailure(); ++event_) {
      const Model before = model_;
      if (OneIn(12)) crash_in_ = static_cast<int>(Below(12));
      Act();
      crash_in_ = -1;
      if (crashed_ != nullptr) Recover(before);
      Compare();
    }
    Settle();
  }

 private:
  uint64_t Below(uint64_t limit) { return random_() % limit; }
  bool OneIn(uint64_t odds) { return Below(odds) == 0; }
  std::string AnyRun() { return std::string(1, static_cast<char>('a' + Below(3))); }

  void Act() {
    const uint64_t roll = Below(1000);
    if (roll < 60) return StartJob();
    if (roll < 100) return Read();
    if (roll < 115) return Manage();
    if (roll < 160) return PassTime();
    if (roll < 163) return Crash();
    if (ranks_.empty()) return;
    const auto rank = ranks_.begin() + static_cast<int>(Below(ranks_.size()));
    if (roll < 168) {
      ++counts_["ranks killed"];
      rank->next = Rank::Next::kOver;
    } else if (roll < 175) {
      ++counts_["ranks paused"];
      rank->paused_until = event_ + static_cast<int>(Below(300));
    } else if (rank->paused_until <= event_) {
      Step(*rank);
    }
    if (rank->next == Rank::Next::kOver) ranks_.erase(rank);
  }

  // Jobs may share a run, as a restarted one does with what is left of its last start.
  void StartJob() {
    if (ranks_.size() > 6) return;
    const std::string run = AnyRun();
    const auto* latest = model_.Latest(run);
    v1::BeginSaveRequest request = Rig::SaveRequest(
        run, (latest == nullptr ? 0 : latest->first.second) + static_cast<int>(Below(3)));
    request.set_world_size(1 + static_cast<int>(Below(3)));
    request.set_overwrite(!OneIn(4));
    request.set_keep_last(static_cast<int>(Below(4)));
    // Few different values, so that ranks and checkpoints share some.
    const auto bytes = [&] { return RandomBytes(OneIn(8) ? 260 * kKiB : 5000, Below(6)); };
    const Blobs shared = {{"shared 0", bytes()}, {"shared 1", bytes()}};
    const auto whole = std::make_shared<Blobs>(shared);
    for (int number = 0; number < request.world_size(); ++number) {
      Rank& rank = ranks_.emplace_back(Rank{.request = request, .blobs = shared, .whole = whole});
      rank.request.set_rank(number);
      rank.blobs[absl::StrCat("own ", number)] = RandomBytes(Below(200), random_());
      whole->insert(rank.blobs.begin(), rank.blobs.end());
    }
  }

  template <typename Reply>
  absl::StatusOr<Reply> OverTheNetwork(const std::function<absl::StatusOr<Reply>()>& call) {
    if (OneIn(60)) return absl::UnavailableError("the request was lost");
    absl::StatusOr<Reply> reply = call();
    if (!OneIn(30)) return reply;
    ++counts_["replies lost"];
    return absl::UnavailableError("the reply was lost");
  }

  void Step(Rank& rank) {
    absl::Status status;
    switch (rank.next) {
      case Rank::Next::kBegin:
        status = Begin(rank);
        break;
      case Rank::Next::kDeclare:
        status = Declare(rank);
        break;
      case Rank::Next::kPut:
        status = Put(rank);
        break;
      case Rank::Next::kSeal:
        Seal(rank);
        break;
      default:
        status = Await(rank);
    }
    if (status.ok()) return;
    EXPECT_TRUE(absl::IsUnavailable(status) || absl::IsAborted(status) ||
                absl::IsAlreadyExists(status))
        << status;
    const bool again = absl::IsUnavailable(status) && ++rank.tries < 10;
    if (!OneIn(10)) rig_->End(rank.begun.lease(), again);
    ++counts_[again ? "saves started over" : "saves failed"];
    rank.next = again ? Rank::Next::kBegin : Rank::Next::kOver;
  }

  absl::Status Begin(Rank& rank) {
    const absl::StatusOr<v1::BeginSaveReply> begun =
        OverTheNetwork<v1::BeginSaveReply>([&] { return rig_->Begin(rank.request); });
    rank.request.set_again(true);
    RETURN_IF_ERROR(begun.status());
    if (!rank.request.has_replaces()) rank.request.set_replaces(begun->replaces());
    rank.begun = *begun;
    rank.declared = false;
    rank.next = Rank::Next::kDeclare;
    return absl::OkStatus();
  }

  absl::Status Declare(Rank& rank) {
    ASSIGN_OR_RETURN(const v1::DeclareReply reply, OverTheNetwork<v1::DeclareReply>([&] {
                       return rig_->Declare(rank.begun.lease(), std::exchange(rank.declared, true)
                                                                    ? Blobs()
                                                                    : rank.blobs);
                     }));
    rank.owed.assign(reply.needed().begin(), reply.needed().end());
    if (!reply.wait()) rank.next = rank.owed.empty() ? Rank::Next::kSeal : Rank::Next::kPut;
    return absl::OkStatus();
  }

  absl::Status Put(Rank& rank) {
    absl::Status put = rig_->Put(rank.begun.lease(), rank.blobs, rank.owed.front());
    if (!put.ok()) {
      RETURN_IF_ERROR(rig_->Renew(rank.begun.lease()));  // The session says why.
      return put;
    }
    if (!OneIn(10)) rank.owed.pop_front();  // Else its link broke, and it is put again.
    if (rank.owed.empty()) rank.next = Rank::Next::kSeal;
    return absl::OkStatus();
  }

  void Seal(Rank& rank) {
    const v1::BeginSaveRequest& request = rank.request;
    const std::string& id = rank.begun.checkpoint();
    const bool open = rig_->Renew(rank.begun.lease()).ok() && !contents_.contains(id);
    rank.answer = rig_->Seal(request.run(), rank.begun);
    rank.next = Rank::Next::kAwait;
    if (!open) return;
    sealed_[id].insert(request.rank());
    if (std::cmp_less(sealed_[id].size(), request.world_size())) return;

    const Model::Key key(request.run(), request.step());
    const absl::Status outcome = rank.answer.get();
    EXPECT_EQ(outcome.code(), model_.Accepts(key, request.replaces())
                                  ? absl::StatusCode::kOk
                                  : absl::StatusCode::kAlreadyExists)
        << outcome;
    if (!outcome.ok()) return;
    EXPECT_FALSE(refused_.contains(id)) << "a rank had been told that it failed";
    model_.entries[key] = {id, request.keep_last()};
    contents_[id] = rank.whole;
    managed_.erase(request.run());
    ++counts_["commits"];
  }

  absl::Status Await(Rank& rank) {
    if (rank.answer.wait_for(std::chrono::seconds(0)) != std::future_status::ready)
      return absl::OkStatus();
    if (OneIn(10)) {
      ++counts_["replies lost"];
      rank.next = Rank::Next::kSeal;
      return absl::OkStatus();
    }
    const std::string& id = rank.begun.checkpoint();
    if (!rank.answer.get().ok()) {
      EXPECT_FALSE(model_.Has(id))
          << "it was committed, and the rank is told " << rank.answer.get();
      if (!contents_.contains(id)) refused_.insert(id);
      return rank.answer.get();
    }
    EXPECT_TRUE(contents_.contains(id)) << "it was never committed";
    rig_->End(rank.begun.lease());
    rank.next = Rank::Next::kOver;
    return absl::OkStatus();
  }

  // Whatever has happened to the checkpoint meanwhile, a reader that has its session gets its
  // bytes.
  void Read() {
    if (readers_.size() < 3 && OneIn(2)) {
      const std::string run = AnyRun();
      const absl::StatusOr<v1::FindReply> found = rig_->Find(run, std::nullopt);
      const auto* latest = model_.Latest(run);
      if (latest == nullptr) {
        EXPECT_FAILS(found, absl::StatusCode::kNotFound, "");
        return;
      }
      ASSERT_OK(found);
      EXPECT_EQ(found->checkpoint().summary().id(), latest->second.id);
      return readers_.push_back(*found);
    }
    if (readers_.empty()) return;
    const absl::StatusOr<Blobs> blobs = rig_->Read(readers_.front().lease());
    ASSERT_OK(blobs);
    EXPECT_TRUE(*blobs == *contents_.at(readers_.front().checkpoint().summary().id()));
    rig_->End(readers_.front().lease());
    readers_.pop_front();
    ++counts_["restores"];
  }

  void Manage() {
    if (model_.entries.empty()) return;
    const auto at =
        std::next(model_.entries.begin(), static_cast<int>(Below(model_.entries.size())));
    const auto [run, step] = at->first;
    managed_.insert(run);
    if (OneIn(2)) {
      at->second.pinned = !at->second.pinned;
      EXPECT_OK(rig_->catalog().Pin(run, step, at->second.pinned));
    } else if (at->second.pinned) {
      EXPECT_FAILS(rig_->Remove(run, step), absl::StatusCode::kAlreadyExists, "pinned");
    } else {
      EXPECT_OK(rig_->Remove(run, step));
      model_.entries.erase(at);
    }
  }

  void PassTime() {
    for (const Rank& rank : ranks_) {
      if (rank.paused_until <= event_) rig_->Renew(rank.begun.lease()).IgnoreError();
    }
    for (const v1::FindReply& reader : readers_) EXPECT_OK(rig_->Renew(reader.lease()));
    rig_->Pass(absl::Seconds(Below(10)));
  }

  void Crash() {
    if (crashed_ != nullptr) return;
    const bool power = OneIn(2);
    ++counts_[power ? "power cuts" : "servers killed"];
    crashed_ = power ? disk_->AfterPowerCut(random_()) : disk_->AfterKill();
  }

  void Boot() {
    rig_ = Must(Rig::Start(*disk_));
    disk_->SetHook([this](const std::string& /*change*/, const std::string& /*path*/) {
      if (crash_in_-- == 0 && OneIn(2)) Crash();
      return absl::OkStatus();
    });
  }

  // The event in which it crashed has happened or has not, and nobody has heard which.
  void Recover(const Model& before) {
    rig_.reset();
    disk_ = std::move(crashed_);
    Boot();
    readers_.clear();
    for (Rank& rank : ranks_) {
      if (rank.next == Rank::Next::kAwait) rank.next = Rank::Next::kSeal;
    }
    const std::map<Model::Key, Model::Entry> listed = Listed();
    const auto as_before = [&](const Model::Key& key) {
      const auto differs = [&](const Model& model) {
        return model.entries.contains(key) != listed.contains(key) ||
               (listed.contains(key) && (model.entries.at(key).id != listed.at(key).id ||
                                         model.entries.at(key).pinned != listed.at(key).pinned));
      };
      return differs(model_) && !differs(before);
    };
    std::map<Model::Key, Model::Entry> either = model_.entries;
    either.insert(before.entries.begin(), before.entries.end());
    if (std::ranges::none_of(either, [&](const auto& at) { return as_before(at.first); })) return;
    for (const auto& [key, entry] : model_.entries) {
      if (!before.Has(entry.id)) contents_.erase(entry.id);
    }
    model_ = before;
  }

  std::map<Model::Key, Model::Entry> Listed() {
    std::map<Model::Key, Model::Entry> listed;
    for (const v1::Checkpoint& one : Must(rig_->List())) {
      listed[{one.summary().run(), one.summary().step()}] = {.id = one.summary().id(),
                                                             .pinned = one.pinned()};
    }
    return listed;
  }

  // Only retention may make the store differ from the model, and only for what nobody reads.
  void Compare() {
    const std::map<Model::Key, Model::Entry> listed = Listed();
    const Model was = model_;
    for (const auto& [key, entry] : was.entries) {
      if (listed.contains(key)) {
        EXPECT_TRUE(listed.at(key).id == entry.id && listed.at(key).pinned == entry.pinned);
        continue;
      }
      EXPECT_TRUE(was.Expired(key)) << key.first << "@" << key.second << " is lost";
      for (const v1::FindReply& reader : readers_)
        EXPECT_NE(reader.checkpoint().summary().id(), entry.id);
      model_.entries.erase(key);
    }
    EXPECT_EQ(listed.size(), model_.entries.size()) << "it has what nobody committed";
  }

  // Once every client is gone, all that is left is whole, and nothing else is left.
  void Settle() {
    readers_.clear();
    for (int round = 0; round < 3; ++round) rig_->Pass(absl::Hours(1));
    Compare();
    for (const auto& [key, entry] : model_.entries) {
      EXPECT_TRUE(!model_.Expired(key) || managed_.contains(key.first));
      EXPECT_TRUE(Must(rig_->Load(key.first, key.second)) == *contents_.at(entry.id));
    }
    EXPECT_OK(rig_->CheckNoLeak());
    EXPECT_TRUE(Eventually([&] {
      rig_->Pass(absl::ZeroDuration());
      return rig_->memory().used() == 0;
    }));
  }

  std::mt19937_64 random_;
  std::map<std::string, int>& counts_;
  int event_ = 0;
  int crash_in_ = -1;  // Changes to the disk.
  std::unique_ptr<FakeDisk> disk_ = std::make_unique<FakeDisk>(kFakeDirectories);
  std::unique_ptr<FakeDisk> crashed_;
  std::unique_ptr<Rig> rig_;
  std::vector<Rank> ranks_;
  std::deque<v1::FindReply> readers_;

  Model model_;
  std::set<std::string> managed_;  // Runs with a pin or a removal since their last commit.
  // These are by a checkpoint's id.
  std::map<std::string, std::set<int>> sealed_;
  std::map<std::string, std::shared_ptr<const Blobs>>
      contents_;  // Of all that were ever committed.
  std::set<std::string> refused_;
};

uint64_t Setting(const char* name, uint64_t otherwise) {
  const char* text = std::getenv(name);
  return text == nullptr ? otherwise : std::stoull(text);
}

TEST(Simulation, AgreesWithTheModel) {
  const uint64_t first = Setting("CKPT_SIMULATION_FIRST_SEED", 0);
  const uint64_t seeds = Setting("CKPT_SIMULATION_SEEDS", 4);
  std::map<std::string, int> counts;
  for (uint64_t seed = first; seed < first + seeds && !HasFailure(); ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    Simulation(seed, counts).Run(3000);
  }
  std::cout << "counted: " << absl::StrJoin(counts, ", ", absl::PairFormatter(" ")) << "\n";
  for (const char* kind : {"commits", "restores", "replies lost", "saves started over",
                           "ranks killed", "ranks paused"}) {
    EXPECT_GE(counts[kind], seeds) << kind;
  }
}

}  // namespace
}  // namespace ckptd::test
