// The targets that reach the store: control requests, and manifests.
#include "client/plan/get_planner.h"
#include "common/layout/shard.h"
#include "tests/fuzz/targets.h"
#include "tests/support/rig.h"

namespace ckptd::test {
namespace {

template <typename Request, typename Reply>
absl::Status Call(Rig& rig,
                  absl::Status (server::Sessions::*method)(const server::Caller&, const Request&,
                                                           Reply&),
                  const std::string& bytes, const std::function<void(Request&)>& complete,
                  Reply reply = {}) {
  Request request;
  if (!request.ParseFromString(bytes)) return absl::InvalidArgumentError("malformed");
  if (complete) complete(request);
  return (rig.sessions().*method)(rig.caller(), request, reply);
}

std::unique_ptr<Rig> Start(FakeDisk& disk) {
  absl::StatusOr<std::unique_ptr<Rig>> rig = Rig::Start(disk);
  Require(rig.ok(), rig.status().message());
  return *std::move(rig);
}

const Blobs kSaved = {{"a", "first"}, {"b", std::string(kBlockBytes + 1, 'b')}};

const FakeDisk& WithOneCheckpoint() {
  static const FakeDisk* const made = [] {
    auto* disk = new FakeDisk(kFakeDirectories);
    Require(Start(*disk)->Save(Rig::SaveRequest("run", 1), kSaved).ok(), "a save works");
    return disk;
  }();
  return *made;
}

// The clients of one input. A message goes in the session that the upper bits of its kind choose.
class Clients {
 public:
  explicit Clients(Rig& rig) : rig_(rig) {}

  void Send(uint8_t kind, const std::string& bytes) {
    v1::BeginSaveReply& own = sessions_[kind / 16 % sessions_.size()];
    const auto in_session = [&](auto& request) { request.set_session(own.lease().session()); };
    using server::Sessions;
    switch (kind % 16) {
      case 0:
        return Begin(bytes, own);
      case 1:
        return Declare(bytes, own);
      case 2:
        return answers_.push_back(rig_.Seal("run", own));
      case 3:
        *own.mutable_lease() = rig_.Find("run", std::nullopt).value_or(v1::FindReply()).lease();
        return;
      case 4:
        return Call<v1::ReadManifestRequest>(rig_, &Sessions::ReadManifest, bytes, in_session)
            .IgnoreError();
      case 5:
        return Call<v1::RenewRequest>(rig_, &Sessions::Renew, bytes, in_session).IgnoreError();
      case 6:
        return Call<v1::EndRequest>(rig_, &Sessions::End, bytes, in_session).IgnoreError();
      case 7:
        return Call<v1::FindRequest>(rig_, &Sessions::Find, bytes, {}).IgnoreError();
      case 8:
        return Call<v1::ListRequest>(rig_, &Sessions::List, bytes, {}).IgnoreError();
      default:
        return rig_.Pass(absl::Seconds(bytes.size()));
    }
  }

 private:
  void Begin(const std::string& bytes, v1::BeginSaveReply& own) {
    v1::BeginSaveRequest request = Rig::SaveRequest("run", 2);
    request.set_attempt(Id().Bytes());
    if (request.MergeFromString(bytes)) own = rig_.Begin(request).value_or(own);
  }

  // Each shard has the digest of what the server has, so that those of that size need no put.
  void Declare(const std::string& bytes, const v1::BeginSaveReply& own) {
    Call<v1::DeclareRequest>(rig_, &server::Sessions::Declare, bytes,
                             [&](v1::DeclareRequest& request) {
                               request.set_session(own.lease().session());
                               for (v1::Shard& shard : *request.mutable_shards()) {
                                 shard.set_digest(AsBytes(ShardDigest(std::vector{Hash(
                                     shard.digest().empty() ? kSaved.at("a") : shard.digest())})));
                               }
                             })
        .IgnoreError();
  }

  Rig& rig_;
  std::array<v1::BeginSaveReply, 4> sessions_;
  std::vector<std::shared_future<absl::Status>> answers_;
};

// A manifest with the input's changes, and with the digests that let them past the first checks.
std::string Forge(const std::string& file, absl::string_view input) {
  uint64_t length = 0;
  file.copy(reinterpret_cast<char*>(&length), sizeof(length), file.size() - 32);
  v1::Root root;
  v1::Part part;
  Require(root.ParseFromString(file.substr(file.size() - 32 - length, length)) &&
              part.ParseFromString(file.substr(root.parts(0).offset(), root.parts(0).length())),
          "the format is as documented");
  const std::array<google::protobuf::Message*, 8> places = {
      &root,
      root.mutable_parts(0),
      root.mutable_packs(0),
      &part,
      part.mutable_shards(0),
      part.mutable_shards(1),
      part.mutable_shards(0)->mutable_extents(0),
      part.mutable_shards(1)->mutable_extents(0)};
  root.mutable_parts(0)->clear_length();
  Messages messages(input);
  while (const auto message = messages.Next()) {
    if (message->kind == 255) return file.substr(0, file.size() - 32) + message->bytes;
    if (message->kind % 16 == 12)
      *part.mutable_shards(0)->mutable_shape() = *part.mutable_shards(0)->mutable_size() = {};
    std::ignore = places[message->kind % places.size()]->MergeFromString(message->bytes);
  }
  const std::string bytes = part.SerializeAsString();
  v1::PartRef& ref = *root.mutable_parts(0);
  if (ref.length() == 0) {
    ref.set_offset(file.size());
    ref.set_length(bytes.size());
    ref.set_digest(AsBytes(Hash(bytes)));
  }
  const std::string tail = root.SerializeAsString();
  length = tail.size();
  return absl::StrCat(file, bytes, tail,
                      absl::string_view(reinterpret_cast<char*>(&length), sizeof(length)),
                      AsBytes(Hash(tail)), "ckptdMAN");
}

// As a client would, which believes no more of a manifest than it has checked.
void PlanGets(const server::Grant& grant) {
  v1::ReadManifestReply reply;
  v1::Part part;
  if (!grant.reader->ReadPage({}, reply).ok() || reply.parts().empty() ||
      !part.ParseFromString(reply.parts(0)))
    return;
  for (const v1::Shard& shard : part.shards()) {
    if (!CheckShard(shard).ok() || !CheckExtents(shard).ok() || ShardBytes(shard) == 0) continue;
    int batches = 0;
    client::GetPlanner planner(v1::Request::CHECK, [&](const client::Batch& /*batch*/) {
      return ++batches < 4 ? absl::OkStatus() : absl::CancelledError("enough");
    });
    const uint64_t bytes = ShardBytes(shard);
    const client::Region whole{nullptr, {.run = bytes}};
    planner.Add(shard, 0, whole.pattern, nullptr, client::Span::Whole(whole)).IgnoreError();
  }
}

}  // namespace

void FuzzControl(absl::string_view input) {
  const std::unique_ptr<FakeDisk> disk = WithOneCheckpoint().AfterKill();
  disk->SetCapacity(32 * kMiB);
  {
    const std::unique_ptr<Rig> rig = Start(*disk);
    Clients clients(*rig);
    Messages messages(input);
    while (const auto message = messages.Next()) clients.Send(message->kind, message->bytes);
  }
  const std::unique_ptr<Rig> rig = Start(*disk);
  const absl::StatusOr<std::vector<v1::Checkpoint>> listed = rig->List();
  for (const v1::Checkpoint& one : listed.value()) {
    Require(one.damage().empty(), one.damage());
    const absl::StatusOr<std::shared_ptr<server::CheckpointReader>> reader =
        rig->catalog().Peek(one.summary());
    const server::Manifest& manifest = reader.value()->manifest();
    for (int part = 0; part < manifest.root().parts_size(); ++part)
      Require(manifest.ReadPart(part).ok(), "what is committed can be read");
  }
  Require(rig->CheckNoLeak().ok(), "no space leaks");
}

void FuzzManifest(absl::string_view input) {
  const std::unique_ptr<FakeDisk> disk = WithOneCheckpoint().AfterKill();
  const std::string path = disk->Paths(".manifest")[0];
  const std::string forged = Forge(disk->Contents(path), input);
  Require(disk->Remove(path).ok() &&
              server::WriteString(**disk->Create(path, FakeDisk::Mode::kBuffered), 0, forged).ok(),
          "the fake works");

  const absl::StatusOr<std::unique_ptr<Rig>> started = Rig::Start(*disk);
  if (!started.ok())
    return Require(absl::IsUnimplemented(started.status()), "only a newer format stops start-up");
  Rig& rig = **started;
  const absl::StatusOr<v1::FindReply> found = rig.Find("run", std::nullopt);
  Require(found.ok() || absl::IsDataLoss(found.status()), "damage never reads as no checkpoint");
  if (found.ok()) {
    rig.Read(found->lease()).IgnoreError();
    const std::shared_ptr<const server::Grant> grant = rig.Admit(found->lease()).value();
    PlanGets(*grant);
    v1::ReadManifestRequest entries;
    entries.set_entries_only(true);
    v1::ReadManifestReply reply;
    grant->reader->ReadPage(entries, reply).IgnoreError();
  }
  if (rig.Save(Rig::SaveRequest("run", 2), kSaved).ok()) rig.Load("run", 2).IgnoreError();
}

}  // namespace ckptd::test
