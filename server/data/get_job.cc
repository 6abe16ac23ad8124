#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <iterator>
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
#include "server/data/slot_job.h"

namespace ckptd::server {
namespace {

class GetJob final : public SlotJob {
 public:
  GetJob(std::shared_ptr<CheckpointReader> reader, v1::Request request, std::span<std::byte> slot)
      : reader_(std::move(reader)), request_(std::move(request)), slot_(slot) {}

  absl::StatusOr<std::vector<IoQueue::Request>> Start() override {
    ReadLayout layout;
    for (const v1::Piece& piece : request_.pieces()) {
      ASSIGN_OR_RETURN(plans_.emplace_back(), PlanPiece(piece, layout));
    }
    std::vector<IoQueue::Request> requests;
    if (request_.direct()) in_files_ = FindInFiles();
    if (in_files_) return requests;
    Pieces blocks;
    std::ranges::transform(plans_, std::back_inserter(blocks), &Plan::blocks);
    digests_.emplace(std::move(blocks));
    for (const ReadLayout::Read& read : layout.reads()) {
      std::optional<Range> shared;  // A check is of the disk, not of a cache.
      if (request_.kind() == v1::Request::GET) shared = {read.offset, read.offset + read.length};
      absl::StatusOr<std::shared_ptr<File>> file = reader_->OpenPack(read.pack, shared);
      if (absl::IsUnavailable(file.status())) return file.status();
      Read& noted = reads_.emplace_back(Read{.outcome = file.status()});
      if (!file.ok()) continue;
      const std::span<std::byte> bytes = slot_.subspan(read.slot_offset, read.length);
      // Bytes before these may still be on their way from a disk.
      if ((*file)->in_memory() && requests.empty()) {
        noted.outcome = Copy(**file, read.offset, bytes);
        continue;
      }
      noted.request = requests.size();
      requests.push_back(
          {.write = false, .file = *std::move(file), .offset = read.offset, .bytes = bytes});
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
    for (size_t index = 0; index < plans_.size(); ++index) {
      const Read& read = reads_[plans_[index].read];
      absl::Status status = read.request ? outcomes[*read.request] : read.outcome;
      if (status.ok()) {
        status =
            reader_->manifest().CheckDigests(plans_[index].source.first_block, digests_->Of(index));
      }
      if (status.ok()) continue;
      if (absl::IsUnavailable(status)) return status;
      if (!reader_->IsElsewhere(plans_[index].source.pack)) reader_->NoteDamage();
      reader_->Suspect(plans_[index].source.pack);
      if (reply.bad_pieces().empty()) reply.set_cause(std::string(status.message()));
      reply.add_bad_pieces(index);
    }

    if (!reply.bad_pieces().empty() || request_.kind() == v1::Request::CHECK)
      return absl::OkStatus();
    for (size_t index = 0; index < plans_.size(); ++index) {
      const Plan& plan = plans_[index];
      const std::span<std::byte> piece = Cut(request_.pieces(static_cast<int>(index)), plan);
      const bool whole = piece.data() == plan.blocks.data() && piece.size() == plan.blocks.size();
      std::vector<Digest> of_cut;
      if (!whole) HashBlocks(piece, of_cut);
      absl::StrAppend(reply.mutable_digests(), AsBytes(whole ? digests_->Of(index) : of_cut));
      reply.add_slot_offsets(piece.data() - slot_.data());
      answer.pieces.push_back(piece);
    }
    return absl::OkStatus();
  }

 private:
  struct Plan {
    PackRead source;
    std::span<std::byte> blocks;    // The whole blocks around the piece, in the slot.
    std::span<std::byte> gathered;  // Where its runs are joined, if it has several.
    size_t read;                    // The disk read that brings them.
  };

  struct Read {
    absl::Status outcome;
    std::optional<size_t> request;  // If set, its outcome counts.
  };

  absl::StatusOr<Plan> PlanPiece(const v1::Piece& piece, ReadLayout& layout) const {
    ASSIGN_OR_RETURN(const std::shared_ptr<const v1::Shard> shard, reader_->ShardAt(piece.shard()));
    const uint64_t reach = uint64_t{piece.repeats()} * piece.stride() + piece.length();
    const Range wanted = {piece.offset(), piece.offset() + reach};
    const PackReads reads = ReadsOf(*shard, wanted);
    if (piece.length() > 0 && reads.size() == 1 && reads[0].bytes.end >= wanted.end) {
      const PackRead& source = reads[0];
      const uint64_t joined = piece.repeats() > 0 ? PieceBytes(piece) : 0;
      const std::optional<uint64_t> gathered = layout.Reserve(joined);
      const std::optional<uint64_t> landing = layout.Add(source.pack, source.stored);
      if (gathered && landing) {
        return Plan{.source = source,
                    .blocks = BlocksOf(source, *landing),
                    .gathered = slot_.subspan(*gathered, joined),
                    .read = layout.reads().size() - 1};
      }
    }
    return Error(Code::kInvalidArgument, "a piece of ", NameOf(*shard),
                 " does not lie within one extent, or does not fit its slot");
  }

  // Where a read's blocks are in the slot, once its stored bytes have landed at this offset.
  std::span<std::byte> BlocksOf(const PackRead& source, uint64_t landing) const {
    switch (source.encoding) {
      case Encoding::kRaw:
        return slot_.subspan(landing, source.bytes.length());
    }
    return {};
  }

  // Nothing if a piece is not whole raw blocks, or anything is amiss: the usual way then says what.
  std::optional<Answer> FindInFiles() const {
    Answer answer;
    for (size_t index = 0; index < plans_.size(); ++index) {
      const Plan& plan = plans_[index];
      const v1::Piece& piece = request_.pieces(static_cast<int>(index));
      if (plan.source.encoding != Encoding::kRaw || piece.repeats() > 0 ||
          piece.length() != plan.blocks.size()) {
        return std::nullopt;
      }
      const auto digests =
          reader_->manifest().ReadDigests(plan.source.first_block, BlockCount(piece.length()));
      const auto file = reader_->OpenPack(plan.source.pack);
      if (!digests.ok() || !file.ok() ||
          (*file)->Size().value_or(0) < plan.source.stored.begin + piece.length()) {
        return std::nullopt;
      }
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
    for (uint64_t at = 0; at < bytes.size(); at += kCachedBytes) {
      const auto step = bytes.subspan(at, std::min(kCachedBytes, bytes.size() - at));
      RETURN_IF_ERROR(file.Read(offset + at, step));
      digests_->Arrived(std::to_address(step.end()));
    }
    return absl::OkStatus();
  }

  static std::span<std::byte> Cut(const v1::Piece& piece, const Plan& plan) {
    const std::span<std::byte> from = plan.blocks.subspan(piece.offset() % kBlockBytes);
    if (piece.repeats() == 0) return from.first(piece.length());
    for (uint64_t run = 0; run <= piece.repeats(); ++run) {
      std::memcpy(&plan.gathered[run * piece.length()], &from[run * piece.stride()],
                  piece.length());
    }
    return plan.gathered;
  }

  const std::shared_ptr<CheckpointReader> reader_;
  const v1::Request request_;
  const std::span<std::byte> slot_;
  std::vector<Plan> plans_;
  std::optional<Answer> in_files_;
  std::vector<Read> reads_;
  std::optional<SlotDigests> digests_;  // Of the plans' blocks.
};

}  // namespace

std::unique_ptr<SlotJob> NewGetJob(std::shared_ptr<CheckpointReader> reader, v1::Request request,
                                   std::span<std::byte> slot) {
  return std::make_unique<GetJob>(std::move(reader), std::move(request), slot);
}

}  // namespace ckptd::server
