#include <cstdint>
#include <map>
#include <string>

#include "common/limits.h"
#include "server/cluster/metadata/rules.h"
#include "tests/support/checks.h"

namespace ckptd::server {
namespace {

using testing::ElementsAre;

class Rules : public testing::Test {
 protected:
  Rules() {
    members_.cluster.set_replicas(2);
    for (const char* node : {"a", "b", "c", "d"}) {
      members_.nodes[node].presence.emplace();
      members_.nodes[node].record.set_address(node);
    }
    checkpoint().mutable_summary()->set_id("\x01");
    checkpoint().add_uses()->set_stripe("s");
  }

  cluster::CheckpointRecord& checkpoint() { return run_.checkpoints["01"]; }

  // A letter for each node in turn: good, lacking, x for leaving, or a dash.
  void Place(const std::string& states) {
    run_.stripes.clear();
    for (size_t at = 0; at < states.size(); ++at) {
      if (states[at] == '-') continue;
      run_.ClaimCopy("s", std::string(1, 'a' + at))
          .set_state(
              static_cast<cluster::StripeRecord::State>(std::string("glx").find(states[at])));
    }
  }

  std::string Settled(const std::string& states) {
    Place(states);
    ApplyRules(run_, members_, [](const std::string& hold) { return hold == "lapsed"; });
    std::string after = "----";
    for (const Copy& copy : run_.CopiesOf("s")) after[copy.node()[0] - 'a'] = "glx"[copy.state()];
    return after;
  }

  Shortage Short(const std::string& states, bool awaited) {
    Place(states);
    return ShortageOf(run_, "s", members_, [&](const std::string&) { return awaited; });
  }

  Members members_;
  RunState run_;
};

TEST_F(Rules, CopiesInOneZoneAreSpreadOnceAnotherIsUp) {
  for (auto& [id, member] : members_.nodes) member.record.set_zone(id < "c" ? "left" : "right");
  EXPECT_THAT(Short("gg--", false).candidates, testing::UnorderedElementsAre("c", "d"));
  EXPECT_EQ(Short("gg--", false).missing, 1);
  EXPECT_FALSE(IsWellPlaced(run_, "s", members_));
  EXPECT_EQ(Short("g---", false).candidates.back(), "b");
  EXPECT_EQ(Short("ggl-", false).missing, 0);
  EXPECT_EQ(Settled("ggll"), "gglx");
  EXPECT_EQ(Settled("ggg-"), "gxg-");
  for (const char* node : {"c", "d"}) members_.nodes[node].presence.reset();
  EXPECT_THAT(Short("g-g-", false).candidates, ElementsAre("b"));
  EXPECT_EQ(Short("gg--", false).missing, 0);
  EXPECT_TRUE(IsWellPlaced(run_, "s", members_));
}

TEST_F(Rules, ACopyLeavesOnlyWhileEnoughGoodOnesAreUp) {
  EXPECT_EQ(Settled("ggg-"), "ggx-");
  EXPECT_EQ(Settled("ggx-"), "ggx-");
  EXPECT_EQ(Settled("gll-"), "gll-");
  EXPECT_EQ(Settled("lgg-"), "xgg-");
  members_.nodes["a"].record.set_draining(true);
  members_.nodes["b"].presence.reset();
  EXPECT_EQ(Settled("gggl"), "gggl");
  EXPECT_EQ(Settled("gggg"), "xxgg");
}

TEST_F(Rules, ARemovedCheckpointStaysForAReaderASaveOrWantOfNodes) {
  checkpoint().set_removed(true);
  run_.holds["fresh"].set_checkpoint("01");
  EXPECT_EQ(Settled("gg--"), "gg--");
  run_.holds = {{"lapsed", run_.holds["fresh"]}};
  run_.intents["02"].mutable_owner()->set_node("a");
  run_.intents["02"].set_base("01");
  EXPECT_EQ(Settled("gg--"), "gg--");
  run_.intents["02"].mutable_owner()->set_incarnation("before its restart");
  members_.cluster.set_replicas(5);
  EXPECT_EQ(Settled("gg--"), "gg--");
  members_.cluster.set_replicas(2);
  EXPECT_EQ(Settled("gg--"), "xx--");
  EXPECT_TRUE(run_.checkpoints.empty() && run_.intents.empty() && run_.holds.empty());
}

TEST_F(Rules, OfTwoCheckpointsOfAStepTheOlderGoesOnlyOnceTheNewerIsWhole) {
  cluster::CheckpointRecord& newer = run_.checkpoints["02"];
  newer.mutable_summary()->set_id("\x02");
  newer.mutable_summary()->set_created_unix_ms(1);
  newer.add_uses()->set_stripe("t");
  EXPECT_EQ(Settled("gg--"), "gg--");
  EXPECT_EQ(run_.ToSteps().at(0).summary.id(), "\x02");
  run_.ClaimCopy("t", "c").set_state(kGood);
  ApplyRules(run_, members_, {});
  EXPECT_THAT(run_.checkpoints, ElementsAre(testing::Key("02")));
}

TEST_F(Rules, ARewindTakesOneWriteAndOutlastsItsOwnCheckpoint) {
  for (const char* id : {"\x02", "\x03"}) {
    v1::Summary summary;
    summary.set_id(id);
    summary.set_step(id[0]);
    *run_.RecordOf(summary).mutable_summary() = summary;
    checkpoint().add_rewound(id);
  }
  EXPECT_THAT(run_.ToSteps(), ElementsAre(testing::Key(0)));
  checkpoint().set_removed(true);
  ApplyRules(run_, members_, {});
  EXPECT_THAT(run_.checkpoints, ElementsAre(testing::Key("01")));
  ApplyRules(run_, members_, {});
  EXPECT_TRUE(run_.checkpoints.empty());
}

TEST_F(Rules, ANodeThatIsDownIsWaitedForUnlessAnotherHasItsAddress) {
  members_.nodes["a"].presence.reset();
  EXPECT_EQ(Short("gg--", true).missing, 0);
  EXPECT_EQ(Short("gg--", false).missing, 1);
  EXPECT_EQ(Short("ggl-", false).missing, 0);
  for (const char* heir : {"c", "d"}) {
    members_.nodes["a"].record.set_address(heir);
    EXPECT_THAT(Short("gg--", true).candidates, ElementsAre(heir, testing::_));
  }
}

}  // namespace
}  // namespace ckptd::server
