#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "common/digest.h"
#include "common/layout/extents.h"
#include "common/layout/shard.h"
#include "common/layout/slot_layout.h"
#include "common/limits.h"
#include "common/net/link_messages.h"
#include "common/status.h"
#include "server/data/gather.h"
#include "server/data/slot_job.h"

namespace ckptd::server {
namespace {

class GetJob final : public SlotJob {
 public:
  GetJob(std::shared_ptr<CheckpointReader> reader, v1::Request request, std::span<std::byte> slot)
      : reader_(std::move(reader)), request_(std::move(request)), slot_(slot) {}

  absl::StatusOr<std::vector<IoQueue::Request>> Start() override {
    ReadLayout layout;
    plans_.reserve(request_.pieces_size());
    for (const v1::Piece& piece : request_.pieces()) RETURN_IF_ERROR(PlanPiece(piece, layout));
    if (request_.direct()) in_files_ = FindInFiles();
    std::vector<IoQueue::Request> requests;
    if (in_files_) return requests;
    auto next = plans_.begin();
    for (const ReadLayout::Read& read : layout.reads()) {
      const auto end = std::find_if(next, plans_.end(),
                                    [&](const Plan& plan) { return plan.read != reads_.size(); });
      Read& noted = reads_.emplace_back();
      noted.outcome = StartRead(read, {std::exchange(next, end), end}, noted, requests);
      if (absl::IsUnavailable(noted.outcome)) return noted.outcome;
    }
    return requests;
  }

  absl::Status Finish(const std::vector<absl::Status>& outcomes, Answer& answer) override {
    v1::Reply& reply = answer.reply;
    if (in_files_) {
      reply.MergeFrom(in_files_->reply);
      answer.files = in_files_->files;
      return absl::OkStatus();
    }
    std::vector<Digest> digests;
    for (size_t index = 0; index < plans_.size(); ++index) {
      const Read& read = reads_[plans_[index].read];
      absl::Status status = read.request ? outcomes[*read.request] : read.outcome;
      if (status.ok()) status = FinishPiece(index, digests);
      if (status.ok()) continue;
      if (reply.bad_pieces().empty()) status = reader_->Explain(plans_[index].source.pack, status);
      if (absl::IsUnavailable(status)) return status;
      if (!reader_->IsElsewhere(plans_[index].source.pack)) reader_->NoteDamage();
      reader_->Suspect(plans_[index].source.pack);
      if (reply.bad_pieces().empty()) reply.set_cause(std::string(status.message()));
      reply.add_bad_pieces(index);
    }

    if (!reply.bad_pieces().empty() || request_.kind() == v1::Request::CHECK)
      return absl::OkStatus();
    reply.set_digests(std::string(AsBytes(digests)));
    for (const Plan& plan : plans_) {
      reply.add_slot_offsets(plan.sent.data() - slot_.data());
      answer.pieces.push_back(plan.sent);
    }
    return absl::OkStatus();
  }

 private:
  struct Plan {
    PackRead source;
    size_t read;                // The disk read that brings it.
    std::span<std::byte> sent;  // What the client is to take from the slot.
    bool whole;                 // That is all of the source, as it is stored.
    std::unique_ptr<Gather> gather{};
  };

  struct Read {
    absl::Status outcome;
    std::optional<size_t> request;  // If set, its outcome counts.
    std::shared_ptr<File> unread;   // If set, its gathers read what they need.
  };

  absl::Status PlanPiece(const v1::Piece& piece, ReadLayout& layout) {
    ASSIGN_OR_RETURN(const v1::Shard* const shard, reader_->ShardAt(piece.shard(), cursor_));
    const auto refused = [&] {
      return Error(Code::kInvalidArgument, "a piece of ", NameOf(*shard),
                   " does not lie within one extent, or does not fit its slot");
    };
    const uint64_t reach = uint64_t{piece.repeats()} * piece.stride() + piece.length();
    const Range wanted = {piece.offset(), piece.offset() + reach};
    PackReads reads = ReadsOf(*shard, wanted);
    if (piece.length() == 0 || reads.size() != 1 || reads[0].bytes.end < wanted.end ||
        (piece.repeats() > 0 && piece.stride() < piece.length())) {
      return refused();
    }
    PackRead& source = reads[0];
    const bool get = request_.kind() == v1::Request::GET;
    const bool same_form =
        piece.repeats() == 0 && std::ranges::equal(piece.block_sizes(), source.block_sizes);
    const bool whole = same_form && source.bytes == wanted;
    const bool gathers = get && !same_form;
    if (!piece.block_sizes().empty() && !whole) return refused();
    const std::optional<uint64_t> gathered = layout.Reserve(gathers ? PieceBytes(piece) : 0);
    const std::optional<uint64_t> landing = layout.Add(source);
    if (!gathered || !landing) return refused();

    const std::span<std::byte> stored = slot_.subspan(*landing, source.stored.length());
    const bool hashed = !gathers && !(whole && unchecked());
    digests_.Add(stored, source.block_sizes, hashed ? source.bytes.length() : 0);
    Plan& plan =
        plans_.emplace_back(Plan{std::move(source), layout.reads().size() - 1, stored, whole});
    if (gathers) {
      plan.sent = slot_.subspan(*gathered, PieceBytes(piece));
      plan.gather = std::make_unique<Gather>(*reader_, piece, plan.source, stored, plan.sent);
    } else if (get && !whole) {
      plan.sent = stored.subspan(piece.offset() % kBlockBytes, piece.length());
    }
    return absl::OkStatus();
  }

  bool unchecked() const { return request_.unchecked() && request_.kind() == v1::Request::GET; }

  // Does it now, or adds it to the requests, or leaves it to the gathers.
  absl::Status StartRead(const ReadLayout::Read& read, std::span<Plan> plans, Read& noted,
                         std::vector<IoQueue::Request>& requests) {
    std::optional<Range> shared;  // A check is of the disk, not of a cache.
    if (request_.kind() == v1::Request::GET) shared = {read.offset, read.offset + read.length};
    ASSIGN_OR_RETURN(std::shared_ptr<File> file, reader_->OpenPack(read.pack, shared));
    bool left_to_gathers = true;
    for (const Plan& plan : plans) {
      ASSIGN_OR_RETURN(const bool cached, plan.gather ? plan.gather->Prepare() : false);
      left_to_gathers = left_to_gathers && plan.gather && (cached || file->in_memory());
    }
    const std::span<std::byte> bytes = slot_.subspan(read.slot_offset, read.length);
    if (left_to_gathers) {
      noted.unread = std::move(file);
    } else if (file->in_memory() && requests.empty()) {  // Or bytes before these are on their way.
      return Copy(*file, read.offset, bytes);
    } else {
      noted.request = requests.size();
      requests.push_back(
          {.write = false, .file = std::move(file), .offset = read.offset, .bytes = bytes});
    }
    return absl::OkStatus();
  }

  // Appends the digests of what is sent.
  absl::Status FinishPiece(size_t index, std::vector<Digest>& digests) {
    const Plan& plan = plans_[index];
    std::span<const Digest> blocks;
    if (plan.gather != nullptr) {
      RETURN_IF_ERROR(plan.gather->Run(reads_[plan.read].unread.get()));
    } else if (plan.whole && unchecked()) {
      ASSIGN_OR_RETURN(blocks, StoredDigests(index));
    } else {
      blocks = digests_.Of(index);
      RETURN_IF_ERROR(reader_->manifest().CheckDigests(plan.source.first_block, blocks));
    }
    if (plan.whole) {
      digests.insert(digests.end(), blocks.begin(), blocks.end());
    } else if (request_.kind() == v1::Request::GET) {
      HashBlocks(plan.sent, digests);
    }
    return absl::OkStatus();
  }

  // Those of the next plans that follow on in the manifest are read along.
  absl::StatusOr<std::span<const Digest>> StoredDigests(size_t index) {
    const auto end_of = [&](size_t at) {
      return plans_[at].source.first_block + BlockCount(plans_[at].source.bytes.length());
    };
    const uint64_t first = plans_[index].source.first_block;
    if (first < first_stored_ || end_of(index) > first_stored_ + stored_digests_.size()) {
      size_t last = index;
      while (last + 1 < plans_.size() && plans_[last + 1].source.first_block == end_of(last))
        ++last;
      ASSIGN_OR_RETURN(stored_digests_,
                       reader_->manifest().ReadDigests(first, end_of(last) - first));
      first_stored_ = first;
    }
    return std::span(stored_digests_).subspan(first - first_stored_, end_of(index) - first);
  }

  // Nothing if a piece is not whole stored blocks, or anything is amiss: the usual way then says
  // what.
  std::optional<Answer> FindInFiles() const {
    Answer answer;
    for (const Plan& plan : plans_) {
      if (!plan.whole) return std::nullopt;
      const auto digests = reader_->manifest().ReadDigests(plan.source.first_block,
                                                           BlockCount(plan.source.bytes.length()));
      const auto file = reader_->OpenPack(plan.source.pack);
      if (!digests.ok() || !file.ok() || (*file)->Size().value_or(0) < plan.source.stored.end)
        return std::nullopt;
      absl::StrAppend(answer.reply.mutable_digests(), AsBytes(*digests));
      v1::FileLocation& place = *answer.reply.add_places();
      place.set_pack(plan.source.pack);
      place.set_offset(plan.source.stored.begin);
      if (std::ranges::count(answer.reply.packs(), plan.source.pack) > 0) continue;
      answer.reply.add_packs(plan.source.pack);
      answer.files.push_back(*file);
    }
    return answer;
  }

  absl::Status Copy(File& file, uint64_t offset, std::span<std::byte> bytes) {
    const uint64_t most = digests_.blocks() > 0 ? kCachedBytes : kSlotBytes;
    for (uint64_t at = 0; at < bytes.size(); at += most) {
      const auto step = bytes.subspan(at, std::min(most, bytes.size() - at));
      RETURN_IF_ERROR(file.Read(offset + at, step));
      digests_.Arrived(std::to_address(step.end()));
    }
    return absl::OkStatus();
  }

  const std::shared_ptr<CheckpointReader> reader_;
  const v1::Request request_;
  const std::span<std::byte> slot_;
  std::vector<Plan> plans_;
  std::optional<Answer> in_files_;
  std::vector<Read> reads_;
  CheckpointReader::Cursor cursor_;
  SlotDigests digests_;  // Of the plans that are checked in the slot.
  uint64_t first_stored_ = 0;
  std::vector<Digest> stored_digests_;  // The manifest's, from that one on.
};

}  // namespace

std::unique_ptr<SlotJob> NewGetJob(std::shared_ptr<CheckpointReader> reader, v1::Request request,
                                   std::span<std::byte> slot) {
  return std::make_unique<GetJob>(std::move(reader), std::move(request), slot);
}

}  // namespace ckptd::server
