#include "server/cluster/peer_files.h"

#include <algorithm>
#include <utility>

#include "common/limits.h"

namespace ckptd::server {

absl::StatusOr<PeerFile> PeerFiles::Open(const cluster::ReadRequest& which, Disk::Mode mode) {
  PeerFile opened;
  if (which.has_pack()) {
    opened.hold = context_.packs.Hold(Id::FromBytes(which.pack()).value_or(Id()));
    opened.direct = mode == Disk::Mode::kDirect;
    ASSIGN_OR_RETURN(opened.file, context_.packs.Open(opened.hold->id, mode));
  } else if (which.has_landings()) {
    ASSIGN_OR_RETURN(const std::shared_ptr<ReplicaWriter> writer, writers_.Find(which.landings()));
    ASSIGN_OR_RETURN(opened.file, writer->OpenLandings());
  } else {
    ASSIGN_OR_RETURN(opened.file, manifests_.OpenHere(which.manifest()));
  }
  return opened;
}

absl::Status PeerFiles::Read(const cluster::ReadRequest& request, cluster::ReadReply& reply) {
  ASSIGN_OR_RETURN(const PeerFile opened, Open(request, Disk::Mode::kBuffered));
  ASSIGN_OR_RETURN(const uint64_t size, opened.file->Size());
  reply.set_file_bytes(size);
  const uint64_t offset = std::min(request.offset(), size);
  const uint64_t length = std::min({uint64_t{request.length()}, kSlotBytes, size - offset});
  ASSIGN_OR_RETURN(*reply.mutable_bytes(), ReadString(*opened.file, offset, length));
  if (opened.hold != nullptr) context_.packs.Evict(opened.hold->id, {offset, offset + length});
  return absl::OkStatus();
}

void PeerFiles::Admit(const cluster::Owner& caller, Tickets& tickets) {
  const std::string key = context_.peers.LinkKey(context_.peers.secret(), caller);
  const absl::MutexLock lock(&mutex_);
  auto& [known, grant] = grants_[caller.node()];
  if (std::exchange(known, key) == key) return;
  const auto made = std::make_shared<Grant>();
  made->owner = "another node";
  made->open_for_peer = [this](const std::string& file) -> absl::StatusOr<PeerFile> {
    cluster::ReadRequest which;
    if (!which.ParseFromString(file)) return absl::InvalidArgumentError("a malformed file name");
    return Open(which, Disk::Mode::kDirect);
  };
  grant = made;
  tickets.AddKey(key, grant);
}

}  // namespace ckptd::server
