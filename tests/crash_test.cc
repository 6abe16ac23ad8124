// A power cut, a kill and a disk fault at every change that an operation makes to the disk.
#include <cerrno>
#include <functional>
#include <iostream>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/str_join.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/support/checks.h"
#include "tests/support/rig.h"

namespace ckptd::test {
namespace {

struct Kept {
  std::string digest;  // Of its blobs.
  bool pinned = false;
  auto operator<=>(const Kept&) const = default;
};
using State = std::map<int64_t, Kept>;  // Of the run "run", by step.

constexpr int64_t kKeepLast = 2;

// The first is never sent again, and the others die beside it in its pack, which leaves a hole.
const Blobs& BlobsOf(int version) {
  static auto* const made = new std::map<int, Blobs>();
  if (!made->contains(version)) {
    (*made)[version] = {{"a frozen", RandomBytes(300 * kKiB, 0)},
                        {"b small", RandomBytes(100, version)},
                        {"c large", RandomBytes(264 * kKiB, version)}};
  }
  return made->at(version);
}

std::string DigestOf(const Blobs& blobs) {
  std::string all;
  for (const auto& [name, bytes] : blobs) all += name + AsBytes(Hash(bytes));
  return all;
}

struct Operation {
  std::string name;
  std::function<absl::Status(Rig&)> run;
  std::function<void(State&)> apply;
};

Operation Saving(const std::string& name, int64_t step, int version) {
  v1::BeginSaveRequest request = Rig::SaveRequest("run", step);
  request.set_keep_last(kKeepLast);
  request.set_overwrite(true);
  return {name, [=](Rig& rig) { return rig.Save(request, BlobsOf(version)); },
          [=](State& state) { state[step] = {DigestOf(BlobsOf(version))}; }};
}

Operation Pinning(int64_t step, bool pinned) {
  return {pinned ? "pin" : "unpin",
          [=](Rig& rig) { return rig.catalog().Pin("run", step, pinned); },
          [=](State& state) { state.at(step).pinned = pinned; }};
}

Operation Removing(std::optional<int64_t> step) {
  return {step ? "remove" : "remove all", [=](Rig& rig) { return rig.Remove("run", step); },
          [=](State& state) {
            std::erase_if(state,
                          [&](const auto& at) { return step.value_or(at.first) == at.first; });
          }};
}

std::vector<Operation> Script() {
  return {Saving("save", 1, 1), Pinning(1, true),     Pinning(1, false),
          Saving("save", 2, 2), Saving("save", 3, 3), Saving("overwrite", 3, 4),
          Removing(3),          Saving("save", 4, 5), Removing(std::nullopt)};
}

// Retention may come late, so states are compared as they will be after it.
State Retained(State state) {
  if (state.size() > kKeepLast) {
    const int64_t oldest = std::prev(state.end(), kKeepLast)->first;
    std::erase_if(state, [&](const auto& at) { return at.first < oldest && !at.second.pinned; });
  }
  return state;
}

// A whole run is removed from its lowest step up, and any of those removals may be the one that
// lasts.
std::set<State> Around(const Operation& operation, const State& before, const State& after) {
  std::set<State> states = {before, after};
  if (operation.name != "remove all") return states;
  for (const auto& checkpoint : before) states.insert({checkpoint});
  return states;
}

// Runs the script, and stops the server at every change that it makes to the disk.
class Explorer {
 public:
  // The syncs of the kind `without` are taken out.
  explicit Explorer(std::vector<std::string> directories, std::string without = "",
                    std::vector<Operation> script = Script())
      : directories_(std::move(directories)),
        without_(std::move(without)),
        script_(std::move(script)) {}

  // Each returns the first violation.
  absl::Status CutEverywhere() {
    FakeDisk disk(directories_);
    std::set<State> allowed = {{}};
    Watch(disk, [&] {
      CheckCuts(disk, allowed);
      CheckKill(disk, allowed, true);
    });
    ASSIGN_OR_RETURN(const std::unique_ptr<Rig> rig, Rig::Start(disk, directories_));
    State state;
    for (const Operation& operation : script_) {
      const State before = state;
      operation.apply(state);
      state = Retained(state);
      allowed = Around(operation, before, state);
      operation_ = operation.name;
      RETURN_IF_ERROR(operation.run(*rig));
      CheckCuts(disk, allowed = {state});
      rig->Pass(absl::ZeroDuration());
      RETURN_IF_ERROR(violation_);
    }
    return rig->CheckNoLeak();
  }

  absl::Status FailEverywhere(const absl::Status& fault) {
    FakeDisk disk(directories_);
    ASSIGN_OR_RETURN(const std::unique_ptr<Rig> rig, Rig::Start(disk, directories_));
    State state;
    for (const Operation& operation : script_) {
      operation_ = operation.name;
      for (int at = 0; violation_.ok() && FailAt(*disk.AfterKill(), operation, state, at, fault);
           ++at)
        ++faults_;
      RETURN_IF_ERROR(violation_);
      RETURN_IF_ERROR(operation.run(*rig));
      rig->Pass(absl::ZeroDuration());
      operation.apply(state);
      state = Retained(state);
    }
    return absl::OkStatus();
  }

  const std::set<std::string>& syncs() const { return syncs_; }
  int changes() const { return changes_; }
  int faults() const { return faults_; }
  size_t recoveries() const { return recovered_.size(); }

 private:
  // Tells each sync in the code from the others: by what it is of, and what it follows there.
  std::string KindOf(const std::string& change, const std::string& path,
                     std::map<std::string, std::string>& last) const {
    const std::string name = path.substr(path.rfind('/') + 1);
    const std::string what =
        name.find('.') == std::string::npos ? name : name.substr(name.rfind('.'));
    if (change == "sync")
      return absl::StrCat("sync of ", what, what == ".tmp" && operation_ == "pin" ? " in pin" : "");
    if (change != "syncdir") {
      last[path.substr(0, path.rfind('/'))] =
          change == "remove" && what == ".manifest" ? "remove in " + operation_ : change;
      return "";
    }
    const std::string after = std::exchange(last[path], "");
    return absl::StrCat("sync of ", name.size() == 1 ? "a data directory" : name,
                        after.empty() || name == "packs" ? "" : " after " + after);
  }

  void Watch(FakeDisk& disk, const std::function<void()>& check) {
    disk.SetHook([this, check, last = std::make_shared<std::map<std::string, std::string>>()](
                     const std::string& change, const std::string& path) {
      ++changes_;
      where_ = absl::StrCat(operation_, ", before ", change, " ", path);
      check();
      const std::string kind = KindOf(change, path, *last);
      if (!kind.empty()) syncs_.insert(kind);
      return !kind.empty() && kind == without_ ? FakeDisk::Skipped() : absl::OkStatus();
    });
  }

  static absl::StatusOr<State> LoadAll(Rig& rig) {
    ASSIGN_OR_RETURN(const std::vector<v1::Checkpoint> listed, rig.List());
    State state;
    for (const v1::Checkpoint& one : listed) {
      ASSIGN_OR_RETURN(const Blobs blobs, rig.Load(one.summary().run(), one.summary().step()));
      state[one.summary().step()] = {DigestOf(blobs), one.pinned()};
    }
    return state;
  }

  // What retention is about to take must be whole too.
  static absl::StatusOr<State> Observe(Rig& rig) {
    ASSIGN_OR_RETURN(const State state, LoadAll(rig));
    rig.Pass(2 * Rig::kLease);
    RETURN_IF_ERROR(rig.CheckNoLeak());
    return Must(rig.List()).size() == state.size() ? state : LoadAll(rig);
  }

  bool Expect(const absl::StatusOr<State>& found, const std::set<State>& allowed) {
    if (found.ok() && allowed.contains(*found)) return true;
    const auto step = [](std::string* out, const auto& at) {
      absl::StrAppend(out, at.first, at.second.pinned ? " pinned" : "");
    };
    violation_.Update(Error(absl::StatusCode::kDataLoss, "in ", where_, ": ",
                            found.ok() ? "it has the steps " + absl::StrJoin(*found, ", ", step)
                                       : std::string(found.status().message())));
    return false;
  }

  void CheckCuts(const FakeDisk& disk, const std::set<State>& allowed) {
    for (uint64_t luck = 0; luck < disk.power_cuts() && violation_.ok(); ++luck) {
      const std::unique_ptr<FakeDisk> left = disk.AfterPowerCut(luck);
      const auto [at, fresh] = recovered_.try_emplace(left->Fingerprint());
      if (fresh) {
        const absl::StatusOr<std::unique_ptr<Rig>> rig = Rig::Start(*left, directories_);
        at->second = rig.ok() ? Observe(**rig) : rig.status();
      }
      Expect(at->second, allowed);
    }
  }

  // What a restarted server has shown must last, and so must what it is given next.
  void CheckKill(const FakeDisk& disk, const std::set<State>& allowed, bool cut_the_recovery) {
    if (!violation_.ok() || !killed_.insert(disk.Fingerprint()).second) return;
    const std::unique_ptr<FakeDisk> left = disk.AfterKill();
    bool recovering = cut_the_recovery;
    Watch(*left, [&] {
      if (recovering) CheckCuts(*left, allowed);
    });
    const absl::StatusOr<std::unique_ptr<Rig>> rig = Rig::Start(*left, directories_);
    absl::StatusOr<State> shown = rig.ok() ? Observe(**rig) : rig.status();
    recovering = false;
    if (!Expect(shown, allowed)) return;
    CheckCuts(*left, {*shown});
    CheckNext(**rig, *left, Saving("save", 9, 9), {*shown}, false);
  }

  void CheckNext(Rig& rig, const FakeDisk& disk, const Operation& next,
                 const std::set<State>& allowed, bool may_be_frozen) {
    const absl::Status status = next.run(rig);
    if (may_be_frozen && absl::IsUnavailable(status)) return;
    violation_.Update(Annotate(status, "after " + where_));
    std::set<State> then;
    for (State state : allowed) {
      next.apply(state);
      then.insert(Retained(state));
    }
    CheckCuts(disk, then);
  }

  // Returns whether the operation makes that many changes.
  bool FailAt(FakeDisk& disk, const Operation& operation, const State& before, int at,
              const absl::Status& fault) {
    const std::unique_ptr<Rig> rig = Must(Rig::Start(disk, directories_));
    rig->Pass(2 * Rig::kLease);
    bool may_freeze = false;
    disk.SetHook([&](const std::string& change, const std::string& path) {
      if (at-- != 0) return absl::OkStatus();
      may_freeze = change == "rename" || (change == "syncdir" && path.ends_with("manifests"));
      where_ = absl::StrCat(operation.name, ", with a fault at ", change, " ", path);
      // A file system that refuses a rename for want of space has not made it.
      return change == "rename" && absl::IsResourceExhausted(fault) ? ErrnoError(ENOSPC, path)
                                                                    : fault;
    });
    const absl::Status status = operation.run(*rig);
    rig->Pass(absl::ZeroDuration());
    disk.SetHook({});
    if (at >= 0) return false;

    State after = before;
    operation.apply(after);
    std::set<State> allowed = Around(operation, before, Retained(after));
    const bool is_save = after.size() > before.size() || operation.name == "overwrite";
    if (status.ok()) allowed = {Retained(after)};
    if (is_save && !status.ok() && !absl::IsUnknown(status)) {
      allowed = {before};
      violation_.Update(Annotate(rig->CheckNoLeak(), where_));
    }
    CheckCuts(disk, allowed);
    CheckKill(disk, allowed, false);
    if (operation.name.ends_with("pin")) {
      CheckNext(*rig, disk, Pinning(1, before.at(1).pinned), allowed, may_freeze);
    } else {
      CheckNext(*rig, disk, Saving("save", 9, 9), allowed, may_freeze);
    }
    return true;
  }

  const std::vector<std::string> directories_;
  const std::string without_;
  const std::vector<Operation> script_;
  std::string operation_ = "start-up";
  std::string where_;
  absl::Status violation_;
  std::set<std::string> syncs_;
  std::map<std::string, absl::StatusOr<State>> recovered_;  // By a disk's fingerprint.
  std::set<std::string> killed_;
  int changes_ = 0;
  int faults_ = 0;
};

const std::vector<std::vector<std::string>> kLayouts = {{"/a"}, {"/a", "/b"}};

TEST(PowerCut, AtAnyChangeLosesNothingAndEverySyncIsNeededForThat) {
  std::set<std::string> syncs;
  for (const std::vector<std::string>& layout : kLayouts) {
    Explorer explorer(layout);
    ASSERT_OK(explorer.CutEverywhere());
    syncs.insert(explorer.syncs().begin(), explorer.syncs().end());
    std::cout << "counted: " << explorer.changes() << " changes, " << explorer.recoveries()
              << " recoveries\n";
  }
  EXPECT_THAT(syncs, testing::IsSupersetOf({"sync of .pack", "sync of packs", "sync of .tmp",
                                            "sync of manifests after rename"}));
  for (const std::string& sync : syncs) {
    absl::Status found;
    for (size_t at = 0; at < kLayouts.size() && found.ok(); ++at)
      found = Explorer(kLayouts[at], sync).CutEverywhere();
    EXPECT_FAILS(found, absl::StatusCode::kDataLoss, "") << "nothing needs the " << sync;
    std::cout << "counted: without the " << sync << ": " << found.message() << "\n";
  }
}

TEST(PowerCut, KeepsTheMarkOfASuspectPackAndBothSyncsAreNeededForThat) {
  for (const std::string without : {"", "sync", "syncdir"}) {
    FakeDisk disk(kFakeDirectories);
    const std::unique_ptr<Rig> rig = Must(Rig::Start(disk));
    ASSERT_OK(rig->Save(Rig::SaveRequest("run", 1), {{"w", "bytes"}}));
    disk.FlipBit(disk.Paths(".pack")[0], 0);
    disk.SetHook([&](const std::string& change, const std::string& /*path*/) {
      return change == without ? FakeDisk::Skipped() : absl::OkStatus();
    });
    EXPECT_FAILS(rig->Load("run", 1), absl::StatusCode::kDataLoss, "");
    const std::unique_ptr<FakeDisk> left = disk.AfterPowerCut();
    EXPECT_EQ(Must(Must(Rig::Start(*left))->List())[0].suspect(), without.empty());
  }
}

std::vector<Operation> ScriptWithARewind() {
  v1::RemoveRequest request;
  request.set_run("run");
  request.set_after(1);
  const Operation rewinding{
      "rewind", [=](Rig& rig) { return rig.catalog().Remove(request, "the rig").status(); },
      [](State& state) { state.erase(state.upper_bound(1), state.end()); }};
  return {Saving("save", 1, 1), Pinning(1, true), Saving("save", 2, 2),
          Saving("save", 3, 3), rewinding,        Saving("save", 2, 4)};
}

TEST(PowerCut, ARewindRemovesAllOrNone) {
  EXPECT_OK(Explorer({"/a"}, "", ScriptWithARewind()).CutEverywhere());
}

void FailEverywhere(const absl::Status& fault, const std::vector<Operation>& script = Script()) {
  Explorer explorer(kFakeDirectories, "", script);
  EXPECT_OK(explorer.FailEverywhere(fault)) << fault;
  EXPECT_GT(explorer.faults(), 50);
  std::cout << "counted: " << explorer.faults() << " faults, " << explorer.recoveries()
            << " recoveries\n";
}

TEST(DiskFault, AtAnyChangeLosesNothing) { FailEverywhere(ErrnoError(EIO, "injected")); }

TEST(LongDiskFault, OfEveryKindLosesNothing) {
  FailEverywhere(ErrnoError(ENOSPC, "injected"));
  for (const int error : {EIO, ENOSPC}) {
    FailEverywhere(FakeDisk::Partly(ErrnoError(error, "injected")));
    FailEverywhere(ErrnoError(error, "injected"), ScriptWithARewind());
  }
}

}  // namespace
}  // namespace ckptd::test
