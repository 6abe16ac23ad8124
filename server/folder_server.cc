#include "server/folder_server.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>
#include <algorithm>
#include <cerrno>
#include <csignal>
#include <filesystem>
#include <list>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "common/backoff.h"
#include "common/limits.h"
#include "common/log.h"
#include "common/net/acceptor.h"
#include "common/net/folder_socket.h"
#include "common/net/socket.h"
#include "common/text.h"
#include "server/catalog/records.h"
#include "server/store/volumes/directories.h"
#include "server/store/volumes/known_directories.h"

namespace ckptd::server {
namespace {

// So that a program which opens the folder again and again finds it served.
constexpr absl::Duration kIdleTime = absl::Seconds(1);
// For the client that has started it to connect.
constexpr absl::Duration kFirstWait = absl::Seconds(5);
// For another host's ckptd, whose job has just ended, to exit.
constexpr absl::Duration kLockWait = absl::Seconds(5);
constexpr char kFolderLog[] = "ckptd.log";
constexpr uint64_t kMostLogBytes = 16 * kMiB;

absl::Status MakeDurably(Disk& disk, const std::filesystem::path& folder) {
  std::filesystem::path path;
  for (const std::filesystem::path& part : folder) {
    path /= part;
    if (std::error_code ignored; std::filesystem::is_directory(path, ignored)) continue;
    if (mkdir(path.c_str(), 0777) != 0 && errno != EEXIST)
      return ErrnoError(errno, "cannot make the folder " + Quote(path.string()));
    RETURN_IF_ERROR(disk.SyncDirectory(path.parent_path()));
  }
  return absl::OkStatus();
}

// One that leads nowhere may be to a disk that is not mounted.
absl::Status CheckLinks(std::filesystem::path path) {
  for (std::error_code ignored; path.has_relative_path() && !std::filesystem::exists(path, ignored);
       path = path.parent_path()) {
    if (!std::filesystem::is_symlink(path, ignored)) continue;
    return Error(Code::kUnavailable, Quote(path.string()), " is a link to ",
                 Quote(std::filesystem::read_symlink(path, ignored).string()),
                 ", which is not there; mount its disk, or make that folder");
  }
  return absl::OkStatus();
}

// Keeps one older log. A folder that cannot be written is served with none.
void LogInto(const std::string& folder) {
  const std::string path = absl::StrCat(folder, "/", kFolderLog);
  if (std::error_code error; std::filesystem::file_size(path, error) > kMostLogBytes && !error)
    std::filesystem::rename(path, path + ".old", error);
  Fd log(open(path.c_str(), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600));
  if (!log.valid()) log = Fd(open("/dev/null", O_WRONLY | O_CLOEXEC));
  if (log.get() >= 0) dup2(log.get(), STDERR_FILENO);
}

class FolderServer {
 public:
  FolderServer(Disk& disk, const Flags& flags)
      : disk_(disk), flags_(flags), known_(disk, DefaultStateDirectory()) {}

  // False if another ckptd has the socket.
  absl::StatusOr<bool> Start() {
    if (absl::IsNotFound(FolderSocketName(folder_).status())) {
      RETURN_IF_ERROR(CheckMayBeNew());
      RETURN_IF_ERROR(MakeDurably(disk_, folder_));
    }
    ASSIGN_OR_RETURN(socket_name_, FolderSocketName(folder_));
    absl::StatusOr<Fd> listener = Socket::ListenLocal(socket_name_);
    if (!listener.ok()) return false;
    acceptor_.emplace(*std::move(listener), "clients", 0);
    if (!Inode().has_value()) {
      RETURN_IF_ERROR(Directories::CheckCouldBeMade(disk_, folder_));
      RETURN_IF_ERROR(CheckMayBeNew());
    } else if (faccessat(AT_FDCWD, identity_.c_str(), R_OK, AT_EACCESS) != 0) {
      return Error(
          Code::kPermissionDenied, "the checkpoints in ", Quote(folder_),
          " belong to another user; to share them, serve the folder with ckptd --data-dir");
    }
    RETURN_IF_ERROR(AwaitLocks());
    LogInto(folder_);
    ServerOptions options;
    options.data_directories = {folder_};
    options.listen.port = 0;
    options.for_folder = true;
    ASSIGN_OR_RETURN(server_, Server::Start(disk_, options));
    inode_ = Inode();
    RETURN_IF_ERROR(CheckManifests());
    // A job need not have a home that it can write.
    if (const absl::StatusOr<Roster> roster = ReadRoster(disk_, identity_); roster.ok())
      known_.Remember({folder_}, *roster).IgnoreError();
    return true;
  }

  const std::string& warning() const { return warning_; }

  void Serve() {
    for (absl::Time until = SteadyNow() + kFirstWait; SteadyNow() < until;) {
      std::vector<pollfd> watched;
      watched.reserve(clients_.size());
      for (const Socket& client : clients_) watched.push_back({client.fd(), POLLIN, 0});
      Fd connection = acceptor_->Next(watched, {kCheckInterval});
      // It opens files by their paths, which must not lead into another store.
      if (Inode() != inode_ || FolderSocketName(folder_).value_or("") != socket_name_)
        return Log(Level::kWarning, "stopping, since the folder was moved or emptied");
      if (!clients_.empty() || connection.valid()) until = SteadyNow() + kIdleTime;
      auto seen = watched.begin();
      clients_.remove_if([&](const Socket& /*client*/) { return (seen++)->revents != 0; });
      if (connection.valid() && IsOwnUser(connection.get())) {
        clients_.emplace_back(std::move(connection))
            .Send(std::to_string(server_->address().port), {}, {kCheckInterval})
            .IgnoreError();
      }
    }
    Log(Level::kInfo, "stopping, since no client is left");
  }

 private:
  std::optional<ino_t> Inode() const {
    struct stat facts{};
    return stat(identity_.c_str(), &facts) == 0 ? std::optional(facts.st_ino) : std::nullopt;
  }

  absl::Status CheckMayBeNew() const {
    RETURN_IF_ERROR(known_.CheckStillMounted(folder_));
    RETURN_IF_ERROR(CheckLinks(folder_));
    // A job would take it for a new run, and start over.
    if (std::error_code error; std::filesystem::exists(folder_ + "/.ckpt/checkpoint.json", error)) {
      return Error(Code::kInvalidArgument, Quote(folder_),
                   " has the files of a pull, and is no store; store them with \"ckpt push\"");
    }
    if (flags_.create_folder) return absl::OkStatus();
    if (std::error_code error; std::filesystem::is_empty(folder_, error) || error)
      return NoStoreIn(folder_);
    return Error(Code::kNotFound, NoStoreIn(folder_).message(),
                 ", which has other files; if those are a model's, store them with \"ckpt push\"");
  }

  // Nobody reads a folder's log, so the job is told.
  absl::Status CheckManifests() {
    const auto any_in = [&](const char* directory, const char* suffix) -> absl::StatusOr<bool> {
      ASSIGN_OR_RETURN(const std::vector<std::string> names, disk_.List(folder_ + directory));
      return std::ranges::any_of(names, [&](const auto& name) { return name.ends_with(suffix); });
    };
    ASSIGN_OR_RETURN(const bool strays, any_in("/packs", kSetAsideSuffix));
    ASSIGN_OR_RETURN(const bool checkpoints, any_in("/manifests", kManifestSuffix));
    if (!strays) return absl::OkStatus();
    warning_ = absl::StrCat(Quote(folder_),
                            " has the bytes of checkpoints whose manifests are missing, as after a "
                            "copy that was cut short; put those back into manifests/, or to do "
                            "without them, delete packs/*",
                            kSetAsideSuffix);
    return checkpoints ? absl::OkStatus() : absl::DataLossError(warning_);
  }

  absl::Status AwaitLocks() {
    const absl::Time deadline = SteadyNow() + kLockWait;
    absl::Status free = Retry(
        {kCheckInterval, kCheckInterval},
        [&] {
          RETURN_IF_ERROR(disk_.LockDirectory(folder_).status());
          return Inode() ? disk_.LockFile(identity_).status() : absl::OkStatus();
        },
        [&](const absl::Status& /*failure*/) { return SteadyNow() < deadline; });
    if (!absl::StrContains(free.message(), "in use")) return free;
    return Error(Code::kInternal, Quote(folder_),
                 " is in use by a ckptd of another host, container or user, or by one that was "
                 "started by hand. To share a folder, serve it with ckptd --data-dir, and use "
                 "ckpt://HOST/",
                 kFolderRun);
  }

  Disk& disk_;
  const Flags& flags_;
  const std::string folder_ = flags_.folder;
  const std::string identity_ = absl::StrCat(folder_, "/", kIdentityFile);
  const KnownDirectories known_;
  std::string socket_name_;
  std::string warning_;
  std::optional<ino_t> inode_;
  // It closes last, so that the next ckptd starts only when this one has let go of the store.
  std::optional<Acceptor> acceptor_;
  std::unique_ptr<Server> server_;
  std::list<Socket> clients_;
};

}  // namespace

absl::Status DetachFromClient() {
  // A scheduler signals every process of a job, and the job still has its last save to make.
  for (const int number : {SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2}) std::signal(number, SIG_IGN);
  if (chdir("/") != 0) return ErrnoError(errno, "cannot leave the current directory");
  const pid_t child = fork();
  if (child > 0) _exit(0);
  return child == 0 ? absl::OkStatus()
                    : absl::UnavailableError(ErrnoError(errno, "fork").message());
}

void ServeFolder(Disk& disk, const Flags& flags) {
  FolderServer server(disk, flags);
  const absl::StatusOr<bool> started = server.Start();
  absl::PrintF("%d %s\n", started.status().raw_code(),
               Printable(started.ok() ? server.warning() : started.status().message()));
  std::fflush(stdout);
  if (!started.value_or(false)) return;
  dup2(STDERR_FILENO, STDOUT_FILENO);
  server.Serve();
}

}  // namespace ckptd::server
