#include "tests/support/rig.h"

#include <cstring>
#include <set>

#include "absl/cleanup/cleanup.h"
#include "common/layout/shard.h"
#include "common/net/link_messages.h"
#include "common/net/ticket.h"
#include "server/data/slot_job.h"

namespace ckptd::test {
namespace {

std::vector<Digest> DigestsOf(const std::string& bytes) {
  std::vector<Digest> digests;
  HashBlocks(std::as_bytes(std::span(bytes)), digests);
  return digests;
}

absl::Status Run(server::SlotJob& job, server::Answer& answer) {
  RETURN_IF_ERROR(server::RunToEnd(job, answer));
  return answer.reply.bad_pieces().empty() ? absl::OkStatus()
                                           : absl::DataLossError(answer.reply.cause());
}

}  // namespace

absl::StatusOr<std::unique_ptr<Rig>> Rig::Start(FakeDisk& disk,
                                                const std::vector<std::string>& directories,
                                                server::Archive* archive) {
  ASSIGN_OR_RETURN(Pages slot, Pages::Allocate(kSlotBytes));
  std::unique_ptr<Rig> rig(new Rig(disk, std::move(slot)));
  const Clock clock = [&now = rig->now_] { return now; };
  ASSIGN_OR_RETURN(rig->storage_, server::Storage::Open(disk, directories, {.clock = clock}));
  ASSIGN_OR_RETURN(rig->catalog_,
                   server::FileCatalog::Open(rig->storage_->directories(), rig->storage_->packs(),
                                             {clock, kLease, absl::Hours(24), 0, archive}));
  rig->storage_->Check();
  rig->sessions_ = std::make_unique<server::Sessions>(
      *rig->catalog_, rig->memory_, server::Sessions::Options{clock, kLease, [] { return 0; }});
  rig->sessions_->Offer({v1::Endpoint()});
  return rig;
}

Rig::~Rig() {
  if (sessions_ != nullptr) sessions_->Close();
}

void Rig::Pass(absl::Duration time) {
  now_ += time;
  sessions_->CheckDeadlines();
  sessions_->FreeEnded();
  storage_->Check();
  storage_->MovePacks([] { return true; });
  catalog_->Tidy();
}

v1::BeginSaveRequest Rig::SaveRequest(const std::string& run, int64_t step) {
  v1::BeginSaveRequest request;
  request.set_run(run);
  request.set_step(step);
  request.set_attempt(Id::Random().Bytes());
  request.set_world_size(1);
  request.set_timeout_ms(60'000);
  return request;
}

absl::StatusOr<v1::BeginSaveReply> Rig::Begin(const v1::BeginSaveRequest& request) {
  v1::BeginSaveReply reply;
  RETURN_IF_ERROR(sessions_->BeginSave(caller_, request, reply));
  return reply;
}

absl::StatusOr<v1::DeclareReply> Rig::Declare(const v1::Lease& lease, const Blobs& blobs) {
  v1::DeclareRequest request;
  request.set_session(lease.session());
  request.set_last(true);
  for (const auto& [name, bytes] : blobs) {
    v1::Shard& shard = *request.add_shards();
    shard.set_name(name);
    shard.set_blob(true);
    shard.set_dtype("U8");
    shard.add_shape(std::ssize(bytes));
    shard.add_size(std::ssize(bytes));
    shard.add_offset(0);
    shard.set_digest(AsBytes(ShardDigest(DigestsOf(bytes))));
  }
  v1::DeclareReply reply;
  RETURN_IF_ERROR(sessions_->Declare(caller_, request, reply));
  return reply;
}

absl::StatusOr<std::shared_ptr<const server::Grant>> Rig::Admit(const v1::Lease& lease) {
  v1::Hello hello;
  hello.set_protocol_version(kProtocolVersion);
  hello.set_ticket(NextTicket(lease.endpoints(0).ticket_key()));
  ASSIGN_OR_RETURN(const std::weak_ptr<const server::Grant> grant,
                   sessions_->tickets().Admit(hello));
  return grant.lock();
}

absl::Status Rig::Put(const v1::Lease& lease, const Blobs& blobs,
                      const v1::DeclareReply::Need& need) {
  ASSIGN_OR_RETURN(const std::shared_ptr<const server::Grant> grant, Admit(lease));
  const std::string& bytes = std::next(blobs.begin(), need.index())->second;
  v1::Request request;
  request.set_kind(v1::Request::PUT);
  request.add_pieces()->set_shard(need.shard());
  request.mutable_pieces(0)->set_length(bytes.size());
  request.set_digests(std::string(AsBytes(DigestsOf(bytes))));
  ASSIGN_OR_RETURN(server::SlotDigests pieces, server::LayOut(request, slot_.bytes()));
  std::memcpy(pieces.pieces()[0].data(), bytes.data(), bytes.size());
  server::Answer answer;
  return Run(*server::NewPutJob({grant->put_target, grant->rank, std::move(request), slot_.bytes(),
                                 std::move(pieces)}),
             answer);
}

std::shared_future<absl::Status> Rig::Seal(const std::string& run,
                                           const v1::BeginSaveReply& begun) {
  v1::SealRequest request;
  request.set_session(begun.lease().session());
  request.set_run(run);
  request.set_checkpoint(begun.checkpoint());
  const auto answer = std::make_shared<std::promise<absl::Status>>();
  std::shared_future<absl::Status> future = answer->get_future();
  sessions_->Seal(caller_, request,
                  [answer](const absl::Status& outcome) { answer->set_value(outcome); });
  return future;
}

absl::StatusOr<v1::FindReply> Rig::Find(const std::string& run, std::optional<int64_t> step) {
  v1::FindRequest request;
  request.set_run(run);
  if (step) request.set_step(*step);
  v1::FindReply reply;
  RETURN_IF_ERROR(sessions_->Find(caller_, request, reply));
  return reply;
}

absl::StatusOr<Blobs> Rig::Read(const v1::Lease& lease) {
  ASSIGN_OR_RETURN(const std::shared_ptr<const server::Grant> grant, Admit(lease));
  Blobs blobs;
  uint64_t number = 0;
  for (const v1::PartRef& part : grant->reader->manifest().root().parts()) {
    for (const uint64_t end = number + part.shards(); number < end; ++number) {
      ASSIGN_OR_RETURN(const std::shared_ptr<const v1::Shard> shard,
                       grant->reader->ShardAt(number));
      std::string& bytes = blobs[shard->name()];
      for (const v1::Extent& extent : shard->extents()) {
        v1::Request request;
        request.set_kind(v1::Request::GET);
        v1::Piece& piece = *request.add_pieces();
        piece.set_shard(number);
        piece.set_offset(bytes.size());
        piece.set_length(extent.length());
        server::Answer answer;
        RETURN_IF_ERROR(Run(*server::NewGetJob(grant->reader, request, slot_.bytes()), answer));
        bytes.append(reinterpret_cast<const char*>(answer.pieces[0].data()),
                     answer.pieces[0].size());
      }
    }
  }
  return blobs;
}

absl::Status Rig::Renew(const v1::Lease& lease) {
  v1::RenewRequest request;
  request.set_session(lease.session());
  v1::RenewReply reply;
  return sessions_->Renew(caller_, request, reply);
}

void Rig::End(const v1::Lease& lease, bool again) {
  v1::EndRequest request;
  request.set_session(lease.session());
  request.set_again(again);
  v1::Empty reply;
  sessions_->End(caller_, request, reply).IgnoreError();
}

absl::Status Rig::Save(const v1::BeginSaveRequest& request, const Blobs& blobs) {
  ASSIGN_OR_RETURN(const v1::BeginSaveReply begun, Begin(request));
  const absl::Cleanup end = [&] { End(begun.lease()); };
  ASSIGN_OR_RETURN(const v1::DeclareReply declared, Declare(begun.lease(), blobs));
  for (const v1::DeclareReply::Need& need : declared.needed())
    RETURN_IF_ERROR(Put(begun.lease(), blobs, need));
  return Seal(request.run(), begun).get();
}

absl::StatusOr<Blobs> Rig::Load(const std::string& run, int64_t step) {
  ASSIGN_OR_RETURN(const v1::FindReply found, Find(run, step));
  const absl::Cleanup end = [&] { End(found.lease()); };
  return Read(found.lease());
}

absl::StatusOr<std::vector<v1::Checkpoint>> Rig::List() {
  v1::ListRequest request;
  request.set_under(true);
  v1::ListReply reply;
  RETURN_IF_ERROR(sessions_->List(caller_, request, reply));
  return std::vector(reply.checkpoints().begin(), reply.checkpoints().end());
}

absl::Status Rig::Remove(const std::string& run, std::optional<int64_t> step) {
  v1::RemoveRequest request;
  request.set_run(run);
  request.set_all(true);
  if (step) request.set_step(*step);
  return catalog_->Remove(request, "the rig").status();
}

absl::Status Rig::CheckNoLeak() {
  std::set<std::string> needed = {"ckptd.json", "ckptd.json.new", "manifests", "packs"};
  std::map<std::string, Ranges> unused;  // By a pack's name.
  ASSIGN_OR_RETURN(const std::vector<v1::Checkpoint> checkpoints, List());
  for (const v1::Checkpoint& checkpoint : checkpoints) {
    needed.insert(server::ManifestName(checkpoint.summary()));
    if (checkpoint.pinned()) needed.insert(server::PinName(checkpoint.summary()));
    ASSIGN_OR_RETURN(const std::shared_ptr<server::CheckpointReader> reader,
                     catalog_->Peek(checkpoint.summary()));
    for (const v1::PackRef& pack : reader->manifest().root().packs()) {
      const std::string name = Id::FromBytes(pack.id())->Hex() + ".pack";
      Ranges gaps;
      for (const v1::PackRef::Gap& gap : pack.unused()) gaps.push_back({gap.begin(), gap.end()});
      unused[name] = needed.insert(name).second ? gaps : InBoth(unused[name], gaps);
    }
  }
  for (const std::string& path : disk_.Paths("")) {
    const std::string name = path.substr(path.rfind('/') + 1);
    if (path.rfind('/') > 0 && !needed.contains(name))
      return Error(Code::kInternal, path, " has leaked");
    for (const Range& gap : unused[name]) {
      const uint64_t length = gap.end - gap.begin;
      if (disk_.Contents(path).compare(gap.begin, length, std::string(length, '\0')) != 0) {
        return Error(Code::kInternal, "a part of ", path, " has leaked");
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace ckptd::test
