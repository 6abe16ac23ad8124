// Files under a remote or a local path, by way of the rclone program.
#ifndef CKPTD_SERVER_ARCHIVE_REMOTE_RCLONE_H_
#define CKPTD_SERVER_ARCHIVE_REMOTE_RCLONE_H_

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "common/layout/ranges.h"
#include "server/archive/remote/subprocess.h"

namespace ckptd::server {

// Paths are from the root. Whatever fails in rclone is Unavailable. Thread-safe.
class Rclone {
 public:
  using Sizes = std::map<std::string, uint64_t>;
  using Put = std::function<absl::Status(std::span<const std::byte> bytes)>;
  // Returns how many bytes it has filled, which is too few only at the end.
  using Get = std::function<absl::StatusOr<size_t>(std::span<std::byte> bytes)>;

  // InvalidArgument if rclone is not on PATH.
  static absl::StatusOr<std::unique_ptr<Rclone>> Find(const std::string& root);

  // Without the parameters, which may be secret.
  const std::string& name() const { return name_; }
  // Cancels all that runs, and all that is asked later.
  void Stop() { stopped_ = true; }

  absl::StatusOr<Sizes> ListAll();
  // Of those in the file's directory, only the file itself.
  absl::StatusOr<Sizes> ListOne(const std::string& path);

  // Whether it is a crypt remote with names that its password cannot decrypt. Listings leave those
  // out without a word.
  absl::StatusOr<bool> HasUndecryptableNames();

  // If `fill` fails, a part of the file may be left, or none.
  absl::Status Write(const std::string& path, const std::function<absl::Status(const Put&)>& fill,
                     const CancelCheck& cancel_check);
  absl::Status Write(const std::string& path, absl::string_view text);
  // Makes what was written to a local path durable, which rclone does not.
  absl::Status Sync() const;

  // A file that is missing reads as empty. So may one that rclone failed to look up, which only a
  // listing tells.
  absl::Status Read(const std::string& path, Range range,
                    const std::function<absl::Status(const Get&)>& take,
                    const CancelCheck& cancel_check);
  absl::StatusOr<std::string> Read(const std::string& path);
  // Many at once, to the same paths under a local directory. It may leave some out.
  absl::Status CopyTo(const std::string& directory, const std::vector<std::string>& paths);

  // It succeeds only if the file was there, and is gone.
  absl::Status DeleteOne(const std::string& path);
  absl::Status Delete(const std::vector<std::string>& paths);

 private:
  Rclone(std::string program, const std::string& root);

  std::string PathOf(const std::string& path) const;
  absl::Status CheckMounted(const std::string& path) const;
  absl::Status Explain(const absl::Status& failure) const;
  absl::StatusOr<Sizes> List(const std::string& directory, std::vector<std::string> flags);
  // Returns the output that `talk` has left.
  absl::StatusOr<Subprocess::Ended> Run(std::vector<std::string> words, absl::Duration silence,
                                        const std::function<absl::Status(Subprocess&)>& talk = {},
                                        const CancelCheck& cancel_check = {});
  absl::Status RunOn(const std::vector<std::string>& paths, std::vector<std::string> words);

  const std::string program_;
  std::string root_;
  std::string name_;
  std::string parameters_;
  bool local_ = false;
  std::atomic<bool> stopped_ = false;
};

inline constexpr char kOwnerFile[] = "owner.json";

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_ARCHIVE_REMOTE_RCLONE_H_
