// Getting a rank's state to the server: hashing it, declaring it, and putting what is needed.
#ifndef CKPTD_CLIENT_RUN_UPLOAD_H_
#define CKPTD_CLIENT_RUN_UPLOAD_H_

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/control/context.h"
#include "client/control/session.h"
#include "client/plan/report.h"
#include "client/plan/view.h"
#include "client/run/capture.h"
#include "client/run/demand.h"
#include "client/run/differ.h"
#include "client/run/late_copier.h"
#include "client/run/save_source.h"

namespace ckptd::client {

// Keeps the caller's memory alive until it is destroyed, or that is taken over.
class Upload final : public SaveSource {
 public:
  // Checks the state, and finds where its memory is. With `for_others`, views may have an of_rank.
  // `demand` must outlive it.
  static absl::StatusOr<std::unique_ptr<Upload>> Prepare(Context& context, const Demand& demand,
                                                         const State& state,
                                                         bool for_others = false);

  // In this order. One kernel could do both in less time, but would not notice a racing write.
  absl::Status StartHashing(void* stream);
  // With `references`, it saves differences.
  absl::Status StartCopying(CaptureOptions options, bool direct, void* stream,
                            std::shared_ptr<References> references);
  // May run beside Send.
  void AwaitHostDigests();
  absl::Status MakeDifferences(const CancelCheck& cancel_check) override;
  void Saved() override;
  bool reads_in_place() const override;
  bool DoWithoutState() override;
  // Waits for the digests too.
  absl::Status AwaitCopies(const CancelCheck& cancel_check) override;
  std::vector<std::shared_ptr<const void>> TakeKeepAlives() override;
  // Sends what is read in place, calls `captured` if there is any, and sends the copies.
  absl::Status Send(Session& session, const Progress& progress,
                    const std::function<void()>& captured, Report& report) override;

 private:
  struct Item {
    const View* view;
    CaptureSource source;
    uint64_t first_block = 0;  // Among its group's digests.
    uint64_t end_block = 0;
    std::span<const Digest> digests;  // Once it is declared.
    Differ::Shard* compared = nullptr;

    uint64_t bytes() const { return source.region.pattern.bytes(); }
    bool copied() const { return source.target != CopyTarget::kInPlace; }
    const v1::Difference* difference() const {
      return compared != nullptr && compared->difference ? &*compared->difference : nullptr;
    }
  };
  // The views in one Memory.
  struct Group {
    std::vector<Item> items;
    std::unique_ptr<Hashing> hashing;
  };
  using Put = std::function<absl::Status(const Item& item, const v1::DeclareReply::Need& need)>;

  Upload(Context& context, const Demand& demand) : context_(context), demand_(demand) {}

  // One try of Send.
  class Sending;

  MemoryRanges InPlace() const;
  MemoryRanges Copies() const;

  absl::Status Declare(Session& session, const CancelCheck& cancel_check, const Put& put,
                       Report& report);

  Context& context_;
  const Demand& demand_;
  State views_;
  std::map<Memory*, Group> groups_;
  Capture capture_;
  std::optional<LateCopier> late_;
  std::map<const Item*, Ranges> put_in_place_;  // The blocks that the late copies have.
  bool without_state_ = false;
  std::optional<Differ> differ_;
  std::optional<absl::Status> differences_made_;
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_RUN_UPLOAD_H_
