// The seam between the store and the operating system's files.
#ifndef CKPTD_SERVER_STORE_DISK_DISK_H_
#define CKPTD_SERVER_STORE_DISK_DISK_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "common/status.h"

namespace ckptd::server {

// An open file. It stays readable after its name is removed. Thread-safe. Errors name the file.
class File {
 public:
  virtual ~File() = default;

  // Reading past the end is DataLoss.
  virtual absl::Status Read(uint64_t offset, std::span<std::byte> bytes) = 0;
  virtual absl::Status Write(uint64_t offset, std::span<const std::byte> bytes) = 0;
  // Reserves space, so that a full disk shows now and writes need not extend the file.
  virtual absl::Status Allocate(uint64_t length) = 0;
  virtual absl::Status Truncate(uint64_t length) = 0;
  // Makes finished writes durable, but not the file's name. After a failure they may be lost even
  // if a second call succeeds, so it must never be retried.
  virtual absl::Status Sync() = 0;
  virtual absl::StatusOr<uint64_t> Size() = 0;
  // For another process to be given, or -1 if the operating system does not know the file.
  virtual int fd() const = 0;
  // Whether a read is only a copy, with no device to wait for and no need to be aligned.
  virtual bool in_memory() const { return false; }
};

// Reads and writes that run in the background, for one thread. The destructor waits for them.
class IoQueue {
 public:
  struct Request {
    bool write;
    std::shared_ptr<File> file;  // From the Disk that made the queue.
    uint64_t offset;
    std::span<std::byte> bytes;
    uint64_t tag;

    // On the calling thread.
    absl::Status Run() const {
      return write ? file->Write(offset, bytes) : file->Read(offset, bytes);
    }
  };
  struct Completion {
    uint64_t tag;
    absl::Status status;
  };

  virtual ~IoQueue() = default;

  // Every request gets one completion, after all its bytes have moved or it has failed.
  virtual void Submit(Request request) = 0;
  // Does not wait.
  virtual std::vector<Completion> Reap() = 0;
  // Readable when there may be something to reap.
  virtual int fd() const = 0;
};

// Thread-safe. A new, renamed or removed name is durable once its directory is synced.
class Files {
 public:
  // A direct file bypasses the page cache where its file system can. Its offsets, lengths and
  // buffers must be multiples of kDiskAlignment.
  enum class Mode { kBuffered, kDirect };

  virtual ~Files() = default;

  // Fails if the name exists.
  virtual absl::StatusOr<std::shared_ptr<File>> Create(const std::string& path, Mode mode) = 0;
  virtual absl::StatusOr<std::shared_ptr<File>> Open(const std::string& path, Mode mode) = 0;
  // Replaces `to`, atomically.
  virtual absl::Status Rename(const std::string& from, const std::string& to) = 0;
  // It succeeds if there is nothing to do.
  virtual absl::Status Remove(const std::string& path) = 0;
  virtual absl::StatusOr<std::vector<std::string>> List(const std::string& directory) = 0;
  virtual absl::Status SyncDirectory(const std::string& directory) = 0;
};

// Thread-safe.
class Disk : public Files {
 public:
  // Released by its destructor.
  class Lock {
   public:
    virtual ~Lock() = default;
  };

  struct Facts {
    std::string file_system;
    uint64_t size_bytes = 0;
    bool io_uring = false;
    uint64_t device = 0;
  };

  // It succeeds if there is nothing to do.
  virtual absl::Status MakeDirectory(const std::string& path) = 0;

  // Gives a range's space back, where the file system can. It then reads as zeroes.
  virtual absl::Status Punch(const std::string& path, uint64_t offset, uint64_t length) = 0;
  // Drops a range from the page cache.
  virtual void Evict(const std::string& path, uint64_t offset, uint64_t length) = 0;
  // How many files it takes to write there at full speed.
  virtual size_t FilesAtOnce(const std::string& directory) = 0;

  // Lets go of it, so that its disk can be unmounted, or another be mounted there.
  virtual void CloseDirectory(const std::string& /*directory*/) {}
  virtual absl::StatusOr<uint64_t> FreeBytes(const std::string& directory) = 0;
  // For people. What is not known is left empty.
  virtual Facts Describe(const std::string& /*directory*/) { return {}; }
  // Fails if anyone holds it.
  virtual absl::StatusOr<std::unique_ptr<Lock>> LockDirectory(const std::string& directory) = 0;
  // Likewise. On NFS, only a regular file's lock is seen by other hosts.
  virtual absl::StatusOr<std::unique_ptr<Lock>> LockFile(const std::string& /*path*/) {
    return nullptr;
  }

  virtual absl::StatusOr<std::unique_ptr<IoQueue>> NewQueue() = 0;
};

inline absl::StatusOr<std::string> ReadString(File& file, uint64_t offset, uint64_t length) {
  std::string text(length, '\0');
  RETURN_IF_ERROR(file.Read(offset, std::as_writable_bytes(std::span(text))));
  return text;
}

inline absl::Status WriteString(File& file, uint64_t offset, absl::string_view text) {
  return file.Write(offset, std::as_bytes(std::span(text.data(), text.size())));
}

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_STORE_DISK_DISK_H_
