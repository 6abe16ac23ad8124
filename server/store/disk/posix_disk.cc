#include "server/store/disk/posix_disk.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <map>

#include "absl/synchronization/mutex.h"
#include "common/limits.h"
#include "server/store/disk/posix_file.h"
#include "server/store/disk/thread_queue.h"
#include "server/store/disk/uring_queue.h"

namespace ckptd::server {
namespace {

// The store never removes a directory, so one that is gone has been unmounted or moved.
absl::Status CheckMounted(const std::string& path) {
  const std::string directory = std::filesystem::path(path).parent_path();
  if (directory.empty() || faccessat(AT_FDCWD, directory.c_str(), F_OK, AT_EACCESS) == 0)
    return absl::OkStatus();
  return Error(Code::kUnavailable, ErrnoError(errno, "cannot reach " + directory).message(),
               "; is its disk mounted?");
}

absl::Status Failed(absl::string_view verb, const std::string& path, int error = errno) {
  if (error == ENOENT || error == ESTALE || error == ENOTCONN) RETURN_IF_ERROR(CheckMounted(path));
  absl::Status failed = ErrnoError(error, absl::StrCat("cannot ", verb, " ", path));
  // That says nothing about the file's bytes, and passes once it is put right.
  if (error != EACCES && error != EPERM) return failed;
  return Error(Code::kUnavailable, failed.message(), "; check its owner and mode");
}

// Leaves the file buffered if its file system has no O_DIRECT, or none at our alignment.
void TryDirect(int fd) {
#ifdef STATX_DIOALIGN
  struct statx facts{};
  if (statx(fd, "", AT_EMPTY_PATH, STATX_DIOALIGN, &facts) == 0 &&
      (facts.stx_mask & STATX_DIOALIGN) != 0 && facts.stx_dio_offset_align > kDiskAlignment) {
    return;
  }
#endif
  fcntl(fd, F_SETFL, O_DIRECT);
}

absl::StatusOr<std::shared_ptr<File>> OpenFile(const std::string& path, int flags,
                                               Disk::Mode mode) {
  Fd fd(open(path.c_str(), flags | O_CLOEXEC, 0600));
  if (!fd.valid()) return Failed((flags & O_CREAT) != 0 ? "create" : "open", path);
  if (mode == Disk::Mode::kDirect) TryDirect(fd.get());
  return std::make_shared<PosixFile>(std::move(fd), path);
}

absl::StatusOr<Fd> OpenDirectory(const std::string& path) {
  Fd fd(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!fd.valid()) return Failed("open the directory", path + "/");
  return fd;
}

absl::StatusOr<std::unique_ptr<Disk::Lock>> TakeLock(Fd fd, const std::string& path,
                                                     const char* other_cause) {
  struct Held final : Disk::Lock {
    Fd fd;
  };
  auto held = std::make_unique<Held>();
  held->fd = std::move(fd);
  if (flock(held->fd.get(), LOCK_EX | LOCK_NB) == 0) return held;
  if (errno != EWOULDBLOCK) return Failed("lock", path);
  return Error(Code::kInternal, path, " is in use by another ckptd", other_cause);
}

std::string FileSystemName(int64_t magic) {
  switch (magic) {
    case EXT4_SUPER_MAGIC:
      return "ext4";
    case XFS_SUPER_MAGIC:
      return "xfs";
    case BTRFS_SUPER_MAGIC:
      return "btrfs";
    case TMPFS_MAGIC:
      return "tmpfs";
    case RAMFS_MAGIC:
      return "ramfs";
    case OVERLAYFS_SUPER_MAGIC:
      return "overlayfs";
    case NFS_SUPER_MAGIC:
      return "nfs";
    default:
      return absl::StrCat("file system 0x", absl::Hex(magic));
  }
}

class PosixDisk final : public Disk {
 public:
  explicit PosixDisk(IoEngine engine) : engine_(engine) {}

  absl::StatusOr<std::shared_ptr<File>> Create(const std::string& path, Mode mode) override {
    return OpenFile(path, O_RDWR | O_CREAT | O_EXCL, mode);
  }

  absl::StatusOr<std::shared_ptr<File>> Open(const std::string& path, Mode mode) override {
    return OpenFile(path, O_RDONLY, mode);
  }

  absl::Status Rename(const std::string& from, const std::string& to) override {
    return rename(from.c_str(), to.c_str()) == 0 ? absl::OkStatus() : Failed("rename", from);
  }

  absl::Status Remove(const std::string& path) override {
    if (unlink(path.c_str()) == 0) return absl::OkStatus();
    return errno == ENOENT ? CheckMounted(path) : Failed("remove", path);
  }

  absl::Status MakeDirectory(const std::string& path) override {
    return mkdir(path.c_str(), 0700) == 0 || errno == EEXIST ? absl::OkStatus()
                                                             : Failed("create", path);
  }

  absl::Status Punch(const std::string& path, uint64_t offset, uint64_t length) override {
    const Fd fd(open(path.c_str(), O_WRONLY | O_CLOEXEC));
    const bool done =
        fd.valid() && (fallocate(fd.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
                                 static_cast<off_t>(offset), static_cast<off_t>(length)) == 0 ||
                       errno == EOPNOTSUPP);
    return done ? absl::OkStatus() : Failed("free part of", path);
  }

  void Evict(const std::string& path, uint64_t offset, uint64_t length) override {
    const Fd fd(open(path.c_str(), O_RDONLY | O_CLOEXEC));
    posix_fadvise(fd.get(), static_cast<off_t>(offset), static_cast<off_t>(length),
                  POSIX_FADV_DONTNEED);
  }

  // On tmpfs a write is a copy by one core, under the file's lock.
  size_t FilesAtOnce(const std::string& directory) override {
    const absl::StatusOr<std::shared_ptr<Fd>> fd = Kept(directory);
    return fd.ok() && IsInMemory((*fd)->get()) ? 32 : 1;
  }

  absl::StatusOr<std::vector<std::string>> List(const std::string& directory) override {
    std::vector<std::string> names;
    std::error_code error;
    for (std::filesystem::directory_iterator at(directory, error), end; !error && at != end;
         at.increment(error)) {
      names.push_back(at->path().filename());
    }
    if (error) return Failed("list", directory + "/", error.value());
    return names;
  }

  absl::Status SyncDirectory(const std::string& directory) override {
    ASSIGN_OR_RETURN(const std::shared_ptr<Fd> fd, Kept(directory));
    return fsync(fd->get()) == 0 ? absl::OkStatus() : Failed("sync", directory);
  }

  void CloseDirectory(const std::string& directory) override {
    const absl::MutexLock lock(&mutex_);
    directories_.erase(directory);
  }

  absl::StatusOr<uint64_t> FreeBytes(const std::string& directory) override {
    struct statvfs facts{};
    if (statvfs(directory.c_str(), &facts) != 0) return Failed("measure", directory + "/");
    // A file system with no fixed size reports no blocks at all.
    return facts.f_blocks == 0 ? UINT64_MAX : facts.f_bavail * facts.f_frsize;
  }

  Facts Describe(const std::string& directory) override {
    struct statfs system{};
    const bool known = statfs(directory.c_str(), &system) == 0;
    struct stat facts{};
    stat(directory.c_str(), &facts);
    return {known ? FileSystemName(system.f_type) : "", system.f_blocks * system.f_frsize,
            engine_ == IoEngine::kUring, facts.st_dev};
  }

  absl::StatusOr<std::unique_ptr<Lock>> LockDirectory(const std::string& directory) override {
    ASSIGN_OR_RETURN(Fd fd, OpenDirectory(directory));
    return TakeLock(std::move(fd), directory, ", or is listed twice");
  }

  absl::StatusOr<std::unique_ptr<Lock>> LockFile(const std::string& path) override {
    // NFS gives an exclusive lock only to a writer.
    const bool writable = faccessat(AT_FDCWD, path.c_str(), W_OK, AT_EACCESS) == 0;
    Fd fd(open(path.c_str(), (writable ? O_RDWR : O_RDONLY) | O_CLOEXEC));
    if (!fd.valid()) return Failed("open", path);
    return TakeLock(std::move(fd), path, "");
  }

  absl::StatusOr<std::unique_ptr<IoQueue>> NewQueue() override {
    return engine_ == IoEngine::kUring ? NewUringQueue() : NewThreadQueue();
  }

 private:
  // Start-up opens each, so that no later sync fails for want of a descriptor.
  absl::StatusOr<std::shared_ptr<Fd>> Kept(const std::string& directory) {
    const absl::MutexLock lock(&mutex_);
    if (!directories_.contains(directory)) {
      ASSIGN_OR_RETURN(Fd fd, OpenDirectory(directory));
      directories_[directory] = std::make_shared<Fd>(std::move(fd));
    }
    return directories_[directory];
  }

  IoEngine engine_;
  absl::Mutex mutex_;
  std::map<std::string, std::shared_ptr<Fd>> directories_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

std::unique_ptr<Disk> NewPosixDisk(IoEngine engine) { return std::make_unique<PosixDisk>(engine); }

}  // namespace ckptd::server
