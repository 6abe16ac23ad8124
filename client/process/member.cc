#include "client/process/member.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <string>

#include "absl/time/clock.h"
#include "client/process/proc_files.h"
#include "common/clock.h"
#include "common/status.h"

namespace ckptd::client {

bool IsMember(pid_t pid) { return !LocalSocketOf(pid, preload::kSocketPrefix).empty(); }

std::string Describe(pid_t pid, Fate fate) {
  constexpr std::array kWords = {"runs", "stays suspended until `ckpt resume`",
                                 "does not answer; unless it runs on, `ckpt resume` brings it back",
                                 "was lost by the driver, and has to be killed", "has ended"};
  return absl::StrCat("process ", pid, " ", kWords[static_cast<size_t>(fate)]);
}

absl::StatusOr<std::optional<Member>> Member::Connect(pid_t pid, preload::Ask ask,
                                                      absl::Duration patience) {
  absl::StatusOr<std::optional<Member>> member = Greet(pid, ask, patience);
  if (!member.ok() && !IsMember(pid)) return std::nullopt;
  return member;
}

absl::StatusOr<std::optional<Member>> Member::Greet(pid_t pid, preload::Ask ask,
                                                    absl::Duration patience) {
  const absl::Time deadline = SteadyNow() + patience;
  ASSIGN_OR_RETURN(const CudaProcess process, CudaProcess::Find(pid, false));
  const std::string name = LocalSocketOf(pid, preload::kSocketPrefix);
  for (;; absl::SleepFor(kCheckInterval)) {
    absl::StatusOr<Socket> socket = Socket::ConnectLocal(name);
    if (!socket.ok()) {
      return Error(Code::kInternal, "cannot reach ", process.name(),
                   "; if it is in a container, run ckpt there");
    }
    // A refusal may come first, and close the connection.
    socket->Send(std::string(1, static_cast<char>(ask)), {}, {patience}).IgnoreError();
    const absl::StatusOr<std::string> said = socket->ReceiveMessage({patience});
    RETURN_IF_ERROR(Annotate(said.status(), process.name() + " does not answer"));
    const auto answer = static_cast<preload::Answer>((*said)[0]);
    if (answer == preload::Answer::kNeverSuspended) return std::nullopt;
    if (answer == preload::Answer::kYes) {
      Member member(process, *std::move(socket), patience);
      RETURN_IF_ERROR(member.Ask(process::Request::STATUS));
      return std::optional(std::move(member));
    }
    if (answer == preload::Answer::kBusy)
      return Error(Code::kUnavailable, "another command is suspending or resuming ",
                   process.name());
    if (answer != preload::Answer::kFinishing)
      return Error(Code::kInternal, process.name(), " refuses: ", absl::ClippedSubstr(*said, 1));
    if (SteadyNow() >= deadline)
      return Error(Code::kUnavailable, process.name(), " is still busy with an earlier command");
    // It may be waiting for the driver.
    if (ask == preload::Ask::kResume) process.ReturnToGpus().IgnoreError();
  }
}

Member::Member(CudaProcess process, Socket socket, absl::Duration patience)
    : process_(process),
      socket_(std::move(socket)),
      ended_(static_cast<int>(syscall(SYS_pidfd_open, process.pid(), 0))),
      limits_{patience} {}

absl::Status Member::Exchange(const process::Request& request, const OnProgress& on_progress) {
  RETURN_IF_ERROR(socket_.Send(request.SerializeAsString(), {}, limits_));
  process::Reply reply;
  for (bool cancelled = false;;) {
    std::array<pollfd, 2> either = {{{socket_.fd(), POLLIN}, {ended_.get(), POLLIN}}};
    ASSIGN_OR_RETURN(const bool ready, Poll(either, limits_));
    if (!ready) return Silence(limits_);
    if (either[0].revents == 0) return absl::UnavailableError("it has ended");
    ASSIGN_OR_RETURN(const std::string message, socket_.ReceiveMessage(limits_));
    if (!reply.ParseFromString(message)) return absl::InternalError("its reply is malformed");
    if (!reply.more()) break;
    if (!on_progress || on_progress(reply) || std::exchange(cancelled, true)) continue;
    process::Request cancel;
    cancel.set_kind(process::Request::CANCEL);
    RETURN_IF_ERROR(socket_.Send(cancel.SerializeAsString(), {}, limits_));
  }
  reply_ = std::move(reply);
  return absl::OkStatus();
}

absl::Status Member::Ask(const process::Request& request, const OnProgress& on_progress) {
  if (broken_.ok()) broken_ = Exchange(request, on_progress);
  if (!broken_.ok()) return Annotate(broken_, process_.name() + " does not answer");
  return Annotate({static_cast<Code>(reply_.code()), reply_.message()}, process_.name());
}

absl::Status Member::Ask(process::Request::Kind kind) {
  process::Request request;
  request.set_kind(kind);
  return Ask(request);
}

Fate Member::fate() const {
  if (!IsMember(process_.pid())) return Fate::kEnded;
  if (process_.Expect(CudaProcess::State::kFailed).ok()) return Fate::kLost;
  if (!broken_.ok()) return Fate::kSilent;
  const bool runs = !reply_.released() && process_.Expect(CudaProcess::State::kRunning).ok();
  return runs ? Fate::kRuns : Fate::kSuspended;
}

}  // namespace ckptd::client
