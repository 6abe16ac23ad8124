#include "client/process/agent.h"

#include <unistd.h>

#include <algorithm>
#include <iterator>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/synchronization/mutex.h"
#include "ckptd/process.pb.h"
#include "client/memory/device.h"
#include "client/memory/nvml.h"
#include "client/process/checkpoint_api.h"
#include "client/process/proc_files.h"
#include "client/process/suspend_store.h"
#include "common/clock.h"
#include "common/log.h"
#include "common/rdma/rdma_cm.h"
#include "common/status.h"

namespace ckptd::client {
namespace {

using preload::Program;

// What outlasts a connection.
struct Remembered {
  bool released = false;
  std::vector<process::Saved> saved;
  std::map<int, std::string> own_devices;  // Those that cuFile has opened for us, and keeps.
};

constexpr char kGdrCopyDevice[] = "/dev/gdrdrv";

// The devices through which GPU memory can be pinned without a word to CUDA, by descriptor.
std::map<int, std::string> OpenPinningDevices() {
  const bool peermem = access("/sys/module/nvidia_peermem", F_OK) == 0;
  std::map<int, std::string> open = DescriptorsOf(getpid());
  std::erase_if(open, [&](const auto& entry) {
    const std::string& path = entry.second;
    return path != kGdrCopyDevice && !path.starts_with("/dev/nvidia-fs") &&
           !(peermem && path.starts_with("/dev/infiniband/uverbs"));
  });
  return open;
}

absl::Status CudaStatus(int result, absl::string_view doing) {
  if (result == checkpoint_api::kSuccess) return absl::OkStatus();
  if (result == checkpoint_api::kOutOfMemory)
    return Error(Code::kResourceExhausted, "its GPU has too little free memory to ", doing);
  return Error(Code::kInternal, "CUDA cannot ", doing, " (error ", result, ")");
}

void Tell(const Report& report, process::Reply& reply) {
  reply.set_bytes(report.bytes);
  reply.set_bytes_sent(report.bytes_sent);
  reply.set_bytes_on_link(report.bytes_on_link);
  reply.set_bytes_staged(report.bytes_staged);
  reply.set_transport(report.transport);
  for (const std::string& nic : report.nics) reply.add_nics(nic);
  for (const std::string& fallback : report.fallbacks) reply.add_fallbacks(fallback);
}

// A resume has removed the earlier ones of its run. One that is to be kept is not ours any more.
void ForgetRemoved(std::vector<process::Saved>& saved, bool keep_last) {
  constexpr size_t kMostRemembered = 16;
  const auto run_of = [](const process::Saved& one) {
    return one.url().substr(0, one.url().rfind('@'));
  };
  const process::Saved last = saved.back();
  std::erase_if(saved, [&](const process::Saved& one) { return run_of(one) == run_of(last); });
  if (!keep_last) saved.push_back(last);
  if (saved.size() > kMostRemembered) saved.erase(saved.begin());
}

class Agent {
 public:
  Agent(Program& program, Socket& command, Remembered& remembered)
      : program_(program), command_(command), remembered_(remembered) {}
  Agent(const Agent&) = delete;
  Agent& operator=(const Agent&) = delete;
  ~Agent() { End(); }

  void Serve() {
    process::Request request;
    while (request.kind() != process::Request::END) {
      const absl::StatusOr<std::string> message =
          command_.ReceiveMessage({absl::InfiniteDuration()});
      if (!message.ok() || !request.ParseFromString(*message)) return LogOutcome();
      if (request.kind() == process::Request::CANCEL) continue;
      process::Reply reply;
      const absl::Status status = Obey(request, reply);
      reply.set_code(static_cast<int>(status.code()));
      reply.set_message(std::string(status.message()));
      reply.set_released(remembered_.released);
      for (const process::Saved& saved : remembered_.saved) *reply.add_saved() = saved;
      Send(reply);
    }
  }

 private:
  absl::Status Obey(const process::Request& request, process::Reply& reply) {
    switch (request.kind()) {
      case process::Request::STATUS:
        reply.set_obstacle(Obstacle());
        reply.set_why_left_to_driver(
            std::string(absl::NullSafeStringView(program_.WhyLeftToDriver())));
        return absl::OkStatus();
      case process::Request::STOP:
        return Stop(absl::Milliseconds(request.timeout_ms()));
      case process::Request::SAVE:
        return WithStore(&Agent::SaveMemory, request, reply);
      case process::Request::RELEASE:
        if (!stored_) return absl::InternalError("its memory has not been saved");
        if (!program_.MayRelease())
          return absl::UnavailableError("it used its GPU while it loaded a library; try again");
        remembered_.released = true;
        return CudaStatus(program_.Release(), "release its memory");
      case process::Request::MEASURE:
        return Measure(reply);
      case process::Request::REFILL:
        return remembered_.released ? WithStore(&Agent::Refill, request, reply) : absl::OkStatus();
      case process::Request::END:
        End();
        return absl::OkStatus();
      default:
        return absl::InternalError("`ckpt` is newer than its libckpt");
    }
  }

  std::string Obstacle() const {
    if (const char* obstacle = program_.Obstacle()) return obstacle;
    const std::map<int, std::string> open = ProgramsDevices();
    if (open.empty()) return "";
    return "it has " + open.begin()->second + " open, which may have its GPU memory pinned";
  }

  std::map<int, std::string> ProgramsDevices() const {
    std::map<int, std::string> programs;
    std::ranges::set_difference(OpenPinningDevices(), remembered_.own_devices,
                                std::inserter(programs, programs.end()));
    return programs;
  }

  absl::Status Stop(absl::Duration limit) {
    const absl::Time deadline = SteadyNow() + limit;
    const Program::Stopped stopped = program_.Stop(absl::ToChronoMilliseconds(limit));
    if (stopped != Program::Stopped::kYes) {
      return Error(Code::kUnavailable,
                   stopped == Program::Stopped::kCapturing ? "its capture of a CUDA graph"
                                                           : "one of its CUDA calls",
                   " did not finish within ", absl::FormatDuration(limit));
    }
    stopped_ = true;
    if (const std::string obstacle = Obstacle(); !obstacle.empty())
      return absl::FailedPreconditionError(obstacle);
    absl::Status idle = AwaitGpus(std::max(deadline - SteadyNow(), kCheckInterval));
    if (!absl::IsAborted(idle)) return idle;
    return Error(Code::kUnavailable, "its work on the GPU did not finish within ",
                 absl::FormatDuration(limit));
  }

  absl::Status AwaitGpus(absl::Duration limit) const {
    for (void* context : program_.Contexts()) RETURN_IF_ERROR(AwaitContext(context, limit));
    return absl::OkStatus();
  }

  using Work = absl::StatusOr<Report> (Agent::*)(const SuspendStore&, const process::Request&);

  // All that it has used is closed before the reply, since the driver's turn comes next.
  absl::Status WithStore(Work work, const process::Request& request, process::Reply& reply) {
    if (!stopped_ && !remembered_.released) return absl::InternalError("it has not been stopped");
    const absl::Cleanup close = [this, programs = ProgramsDevices()] {
      program_.EndExposure();
      CloseRdmaDevices();
      remembered_.own_devices = OpenPinningDevices();
      std::erase_if(remembered_.own_devices, [&](const auto& open) {
        return programs.contains(open.first) || open.second == kGdrCopyDevice;
      });
    };
    SuspendOptions options{
        .run = {.transport = request.transport(),
                .timeout = absl::Milliseconds(request.timeout_ms()),
                .credentials = {request.token_file(),
                                {request.tls_ca(), request.tls_cert(), request.tls_key()}}},
        .progress = progress_};
    if (request.kind() == process::Request::SAVE) {
      options.run.rank = request.rank();
      options.run.world_size = request.processes();
      options.run.attempt = Id::FromBytes(request.attempt()).value_or(Id());
    }
    ASSIGN_OR_RETURN(const Url url, ParseUrl(request.url()));
    ASSIGN_OR_RETURN(const SuspendStore store, SuspendStore::Open(url, options));
    ASSIGN_OR_RETURN(const Report report, (this->*work)(store, request));
    Tell(report, reply);
    stored_ = true;
    return absl::OkStatus();
  }

  absl::StatusOr<State> Expose(int32_t rank) const {
    std::span<const preload::Contents> all;
    RETURN_IF_ERROR(CudaStatus(program_.Expose(all), "map its memory"));
    State state;
    // Loaders with several threads place a model's tensors in another order each time. Replicas
    // still share those whose sizes are multiples of this.
    constexpr uint64_t kPartBytes = 2 * kMiB;
    for (const preload::Contents& one : all) {
      AddBytes(state, absl::StrCat("process/", rank, "/", one.number), {one.data, one.bytes},
               kPartBytes);
    }
    return state;
  }

  absl::StatusOr<Report> SaveMemory(const SuspendStore& store, const process::Request& request) {
    if (remembered_.released) return absl::AlreadyExistsError("it is already suspended");
    stored_ = false;
    ASSIGN_OR_RETURN(const State state, Expose(request.rank()));
    ASSIGN_OR_RETURN(const std::string before, store.Fingerprint(state));
    ASSIGN_OR_RETURN(Report report, store.SaveWithOthers(state));
    process::Saved& saved = remembered_.saved.emplace_back();
    saved.set_id(report.id);
    saved.set_url(store.UrlAt(report.step).ToString());
    saved.set_rank(request.rank());
    saved.set_processes(request.processes());
    RETURN_IF_ERROR(AwaitGpus(store.context().options.timeout));
    ASSIGN_OR_RETURN(const std::string after, store.Fingerprint(state));
    if (after == before) return report;
    return absl::InternalError(
        "its GPU memory changed while it was saved, in a way that `ckpt run` cannot hold up");
  }

  absl::StatusOr<Report> Refill(const SuspendStore& store, const process::Request& request) {
    const process::Saved& saved = remembered_.saved.back();
    ASSIGN_OR_RETURN(const std::unique_ptr<Checkpoint> checkpoint, store.Find(saved.id()));
    absl::Cleanup undo = [&] {
      AwaitGpus(store.context().options.timeout).IgnoreError();
      program_.EndExposure();
      program_.Release();
    };
    RETURN_IF_ERROR(CudaStatus(program_.Recreate(), "take its memory back"));
    ASSIGN_OR_RETURN(const State state, Expose(saved.rank()));
    // It has the other processes' memory too.
    ASSIGN_OR_RETURN(
        Report report,
        checkpoint->Restore(state, {.strict = false, .progress = progress_, .scratch = true}));
    if (!report.missing.empty())
      return Error(Code::kDataLoss, "the checkpoint lacks ", report.missing[0]);
    RETURN_IF_ERROR(AwaitGpus(store.context().options.timeout));
    std::move(undo).Cancel();
    remembered_.released = false;
    stopped_ = true;
    refilled_to_keep_ = request.keep();
    return report;
  }

  absl::Status Measure(process::Reply& reply) const {
    for (const auto& [uuid, bytes] : GpuBytesOf(getpid()))
      (*reply.mutable_own_bytes())[uuid] = bytes;
    if (!reply.own_bytes().empty()) return absl::OkStatus();
    for (void* context : program_.Contexts()) {
      ASSIGN_OR_RETURN(const GpuUse use, UseOfGpuOf(context));
      (*reply.mutable_all_bytes())[use.uuid] = use.bytes;
    }
    return absl::OkStatus();
  }

  void End() {
    if (remembered_.released) return;
    if (const std::optional<bool> keep = std::exchange(refilled_to_keep_, std::nullopt))
      ForgetRemoved(remembered_.saved, *keep);
    program_.Go();
  }

  void LogOutcome() const {
    if (!stopped_) return;
    Log(Level::kWarning, "ckpt: the command has gone, and process ", getpid(),
        remembered_.released ? " stays suspended until `ckpt resume`" : " runs on");
  }

  bool Send(const process::Reply& reply) {
    const absl::MutexLock lock(&sending_);
    return command_.Send(reply.SerializeAsString(), {}, {absl::InfiniteDuration()}).ok();
  }

  // Whatever comes meanwhile is a CANCEL, or the end of the connection.
  bool KeepGoing(uint64_t done, uint64_t total) {
    process::Reply reply;
    reply.set_more(true);
    reply.set_bytes_done(done);
    reply.set_bytes(total);
    pollfd command{command_.fd(), POLLIN};
    return Send(reply) && poll(&command, 1, 0) == 0;
  }

  Program& program_;
  Socket& command_;
  Remembered& remembered_;
  const Progress progress_ = [this](uint64_t done, uint64_t total) {
    return KeepGoing(done, total);
  };
  absl::Mutex sending_;
  bool stopped_ = false;
  bool stored_ = false;  // The memory is what the last checkpoint has.
  std::optional<bool> refilled_to_keep_;
};

}  // namespace

void ServeAsAgent(Program& program, Socket& command) {
  static auto* const remembered = new Remembered();
  Agent(program, command, *remembered).Serve();
}

}  // namespace ckptd::client
