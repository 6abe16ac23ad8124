#include "server/store/volumes/manifest_directory.h"

#include <algorithm>

#include "common/id.h"
#include "common/limits.h"
#include "common/log.h"
#include "server/store/disk/atomic_file.h"

namespace ckptd::server {
namespace {

std::string NameIn(const std::string& path) { return path.substr(path.rfind('/') + 1); }

std::string InCopy(const std::string& copy, const std::string& path) {
  return copy + "/" + NameIn(path);
}

// Whatever else people have put there is not copied.
bool IsOfStore(const std::string& name) {
  return name == kArchiveStateFile || Id::FromHex(name.substr(0, 32));
}

bool MayChange(const std::string& name) {
  return name == kArchiveStateFile || name.ends_with(".tmp");
}

absl::Status CopyBytes(File& from, File& to) {
  ASSIGN_OR_RETURN(const uint64_t size, from.Size());
  for (uint64_t at = 0; at < size; at += kSlotBytes) {
    ASSIGN_OR_RETURN(const std::string bytes,
                     ReadString(from, at, std::min(kSlotBytes, size - at)));
    RETURN_IF_ERROR(WriteString(to, at, bytes));
  }
  return absl::OkStatus();
}

}  // namespace

class ManifestDirectory::NewFile final : public File {
 public:
  explicit NewFile(ManifestDirectory& directory) : directory_(directory) {}

  absl::Status Read(uint64_t offset, std::span<std::byte> bytes) override {
    return First()->Read(offset, bytes);
  }
  absl::Status Write(uint64_t offset, std::span<const std::byte> bytes) override {
    return InAll([&](File& file) { return file.Write(offset, bytes); });
  }
  absl::Status Allocate(uint64_t length) override {
    return InAll([&](File& file) { return file.Allocate(length); });
  }
  absl::Status Truncate(uint64_t length) override {
    return InAll([&](File& file) { return file.Truncate(length); });
  }
  absl::Status Sync() override {
    return InAll([](File& file) { return file.Sync(); });
  }
  absl::StatusOr<uint64_t> Size() override { return First()->Size(); }
  int fd() const override { return -1; }

  // It changes only while nothing else has the file, or with `changing_` held alone.
  std::map<std::string, std::shared_ptr<File>>& by_copy() { return by_copy_; }
  std::shared_ptr<File> FirstWhileLocked() const {
    for (const std::string& copy : directory_.copies_.ListCopies()) {
      if (by_copy_.contains(copy)) return by_copy_.at(copy);
    }
    return by_copy_.begin()->second;
  }

 private:
  std::shared_ptr<File> First() const {
    const absl::ReaderMutexLock lock(&directory_.changing_);
    return FirstWhileLocked();
  }

  absl::Status InAll(const std::function<absl::Status(File&)>& change) {
    const absl::ReaderMutexLock lock(&directory_.changing_);
    const std::vector<std::string> copies = directory_.copies_.ListCopies();
    // A copy that was added after the file had lost its name does not have it.
    if (!std::ranges::all_of(copies, [&](const auto& copy) { return by_copy_.contains(copy); })) {
      for (const auto& [copy, file] : by_copy_) RETURN_IF_ERROR(change(*file));
      return absl::OkStatus();
    }
    return directory_.InEveryCopy(
        Kind::kPrivate, [&](const std::string& copy) { return change(*by_copy_.at(copy)); });
  }

  ManifestDirectory& directory_;
  std::map<std::string, std::shared_ptr<File>> by_copy_;
};

absl::Status ManifestDirectory::InEveryCopy(Kind kind, const Change& change) {
  const std::vector<std::string> copies = copies_.ListCopies();
  std::vector<std::pair<std::string, absl::Status>> failures;
  for (const std::string& copy : copies) {
    absl::Status status = change(copy);
    if (kind == Kind::kPrivate && absl::IsUnavailable(status)) return status;
    if (!status.ok()) failures.emplace_back(copy, std::move(status));
  }
  if (failures.size() == copies.size()) {
    // Only these two say that nothing has happened.
    return std::ranges::min(failures, {},
                            [](const auto& one) {
                              return absl::IsUnavailable(one.second) ||
                                     absl::IsResourceExhausted(one.second);
                            })
        .second;
  }
  for (const auto& [copy, why] : failures) {
    if (const absl::Status dropped = copies_.DropCopy(copy, why); !dropped.ok())
      return Error(Code::kInternal, why.message(), "; and then ", dropped.message());
  }
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<File>> ManifestDirectory::Create(const std::string& path,
                                                                Mode mode) {
  auto file = std::make_shared<NewFile>(*this);
  const absl::ReaderMutexLock lock(&changing_);
  absl::Status made = InEveryCopy(Kind::kPrivate, [&](const std::string& copy) {
    ASSIGN_OR_RETURN(std::shared_ptr<File> one, disk_.Create(InCopy(copy, path), mode));
    file->by_copy().emplace(copy, std::move(one));
    return absl::OkStatus();
  });
  if (!made.ok()) {
    for (const auto& [copy, one] : file->by_copy()) disk_.Remove(InCopy(copy, path)).IgnoreError();
    return made;
  }
  const absl::MutexLock noting(&mutex_);
  std::erase_if(being_written_, [](const auto& at) { return at.second.expired(); });
  being_written_[NameIn(path)] = file;
  return file;
}

absl::StatusOr<std::shared_ptr<File>> ManifestDirectory::Open(const std::string& path, Mode mode) {
  absl::Status failure;
  for (const std::string& copy : copies_.ListCopies()) {
    absl::StatusOr<std::shared_ptr<File>> file = disk_.Open(InCopy(copy, path), mode);
    if (file.ok()) return file;
    if (failure.ok() || absl::IsUnavailable(file.status())) failure = file.status();
  }
  return failure;
}

std::vector<std::shared_ptr<File>> ManifestDirectory::OpenAll(const std::string& name) {
  std::vector<std::shared_ptr<File>> files;
  for (const std::string& copy : copies_.ListCopies()) {
    if (auto file = disk_.Open(InCopy(copy, name), Mode::kBuffered); file.ok())
      files.push_back(*std::move(file));
  }
  return files;
}

absl::Status ManifestDirectory::Rename(const std::string& from, const std::string& to) {
  const absl::ReaderMutexLock lock(&changing_);
  return InEveryCopy(Kind::kVisible, [&](const std::string& copy) {
    return disk_.Rename(InCopy(copy, from), InCopy(copy, to));
  });
}

absl::Status ManifestDirectory::Remove(const std::string& path) {
  const absl::ReaderMutexLock lock(&changing_);
  return InEveryCopy(Kind::kVisible,
                     [&](const std::string& copy) { return disk_.Remove(InCopy(copy, path)); });
}

absl::Status ManifestDirectory::SyncDirectory(const std::string& /*directory*/) {
  const absl::ReaderMutexLock lock(&changing_);
  return InEveryCopy(Kind::kVisible,
                     [&](const std::string& copy) { return disk_.SyncDirectory(copy); });
}

absl::StatusOr<std::set<std::string>> ManifestDirectory::NamesInAny() {
  std::set<std::string> all;
  for (const std::string& copy : copies_.ListCopies()) {
    ASSIGN_OR_RETURN(const std::vector<std::string> names, disk_.List(copy));
    all.insert(names.begin(), names.end());
  }
  return all;
}

absl::StatusOr<std::vector<std::string>> ManifestDirectory::List(const std::string& /*directory*/) {
  ASSIGN_OR_RETURN(const std::set<std::string> names, NamesInAny());
  return std::vector(names.begin(), names.end());
}

absl::Status ManifestDirectory::PutInto(const std::string& copy, const std::string& name,
                                        File& from) {
  ASSIGN_OR_RETURN(const std::unique_ptr<AtomicFile> made,
                   AtomicFile::Create(disk_, InCopy(copy, Id::Random().Hex() + ".tmp")));
  RETURN_IF_ERROR(CopyBytes(from, *made->file()));
  return made->Rename(InCopy(copy, name));
}

absl::Status ManifestDirectory::CopyMissingInto(const std::string& copy,
                                                const std::set<std::string>& names) {
  ASSIGN_OR_RETURN(const std::vector<std::string> listed, disk_.List(copy));
  const std::set<std::string> there(listed.begin(), listed.end());
  for (const std::string& name : names) {
    if (there.contains(name) || !IsOfStore(name)) continue;
    absl::Status status = Open(name, Mode::kBuffered).status();
    for (const std::shared_ptr<File>& from : OpenAll(name)) {
      status = PutInto(copy, name, *from);
      if (status.ok()) break;
    }
    RETURN_IF_ERROR(status);
  }
  return absl::OkStatus();
}

absl::Status ManifestDirectory::Reconcile() {
  if (copies_.ListCopies().size() == 1) return absl::OkStatus();
  const absl::ReaderMutexLock lock(&changing_);
  // One at a time, since what is dropped must no longer count for the others.
  for (const std::string& copy : copies_.ListCopies()) {
    if (const absl::Status listed = disk_.List(copy).status(); !listed.ok())
      RETURN_IF_ERROR(copies_.DropCopy(copy, listed));
  }
  for (const std::string& copy : copies_.ListCopies()) {
    ASSIGN_OR_RETURN(const std::set<std::string> names, NamesInAny());
    if (const absl::Status copied = CopyMissingInto(copy, names); !copied.ok())
      RETURN_IF_ERROR(copies_.DropCopy(copy, copied));
  }
  return absl::OkStatus();
}

std::map<std::string, std::shared_ptr<ManifestDirectory::NewFile>>
ManifestDirectory::BeingWritten() {
  std::map<std::string, std::shared_ptr<NewFile>> files;
  const absl::MutexLock lock(&mutex_);
  for (const auto& [name, known] : being_written_) {
    if (std::shared_ptr<NewFile> file = known.lock()) files.emplace(name, std::move(file));
  }
  return files;
}

absl::Status ManifestDirectory::AddCopy(const std::string& copy,
                                        const std::function<absl::Status()>& record) {
  // Most are copied while changes go on, and some of those may vanish.
  ASSIGN_OR_RETURN(std::set<std::string> names, NamesInAny());
  ASSIGN_OR_RETURN(const std::vector<std::string> listed, disk_.List(copy));
  for (const std::string& name : listed) names.erase(name);
  for (const std::string& name : names) {
    if (!IsOfStore(name) || MayChange(name)) continue;
    if (const auto from = Open(name, Mode::kBuffered);
        from.ok() && !PutInto(copy, name, **from).ok())
      break;
  }

  const absl::MutexLock lock(&changing_);
  ASSIGN_OR_RETURN(names, NamesInAny());
  ASSIGN_OR_RETURN(const std::vector<std::string> copied, disk_.List(copy));
  for (const std::string& name : copied) {
    if (IsOfStore(name) && (MayChange(name) || !names.contains(name)))
      RETURN_IF_ERROR(disk_.Remove(InCopy(copy, name)));
  }
  for (const auto& [name, file] : BeingWritten()) {
    if (file->by_copy().size() > 1) file->by_copy().erase(copy);  // It has missed writes.
    if (!names.contains(name)) continue;
    RETURN_IF_ERROR(disk_.Remove(InCopy(copy, name)));
    ASSIGN_OR_RETURN(std::shared_ptr<File> own, disk_.Create(InCopy(copy, name), Mode::kBuffered));
    RETURN_IF_ERROR(CopyBytes(*file->FirstWhileLocked(), *own));
    RETURN_IF_ERROR(own->Sync());
    file->by_copy()[copy] = std::move(own);
  }
  RETURN_IF_ERROR(CopyMissingInto(copy, names));
  RETURN_IF_ERROR(disk_.SyncDirectory(copy));
  return record();
}

absl::Status ManifestDirectory::Clear(const std::string& former_copy) {
  ASSIGN_OR_RETURN(const std::vector<std::string> names, disk_.List(former_copy));
  for (const std::string& name : names) {
    if (IsOfStore(name)) RETURN_IF_ERROR(disk_.Remove(InCopy(former_copy, name)));
  }
  return absl::OkStatus();
}

absl::Status ManifestDirectory::Mend(
    const std::string& name, const std::function<absl::Status(std::shared_ptr<File>)>& check) {
  const std::vector<std::string> copies = copies_.ListCopies();
  if (copies.size() == 1) return absl::OkStatus();
  std::shared_ptr<File> right;
  std::map<std::string, absl::Status> wrong;
  for (const std::string& copy : copies) {
    const absl::StatusOr<std::shared_ptr<File>> file =
        disk_.Open(InCopy(copy, name), Mode::kBuffered);
    const absl::Status checked = file.ok() ? check(*file) : file.status();
    if (checked.ok()) right = *file;
    if (!checked.ok() && !absl::IsUnavailable(checked)) wrong.emplace(copy, checked);
  }
  if (right == nullptr || wrong.empty()) return absl::OkStatus();
  const absl::MutexLock lock(&changing_);
  ASSIGN_OR_RETURN(const std::set<std::string> names, NamesInAny());
  if (!names.contains(name)) return absl::OkStatus();
  return InEveryCopy(Kind::kVisible, [&](const std::string& copy) {
    if (!wrong.contains(copy)) return absl::OkStatus();
    Log(Level::kWarning, "replacing ", InCopy(copy, name),
        " with its other copy: ", wrong.at(copy).message());
    RETURN_IF_ERROR(PutInto(copy, name, *right));
    return disk_.SyncDirectory(copy);
  });
}

}  // namespace ckptd::server
