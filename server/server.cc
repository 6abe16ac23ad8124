#include "server/server.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <functional>
#include <memory>
#include <set>
#include <thread>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/notification.h"
#include "absl/time/time.h"
#include "common/log.h"
#include "common/memory_limit.h"
#include "common/names.h"
#include "common/net/address.h"
#include "common/rdma/verbs.h"
#include "common/status.h"
#include "common/text.h"
#include "common/topology.h"
#include "server/archive/archived_catalog.h"
#include "server/catalog/local/file_catalog.h"
#include "server/cluster/cluster_catalog.h"
#include "server/control/service.h"
#include "server/control/sessions.h"
#include "server/data/lanes.h"
#include "server/data/listener.h"
#include "server/metrics/exporter.h"
#include "server/rpc/admission.h"
#include "server/store/storage/storage.h"

namespace ckptd::server {
namespace {

constexpr absl::Duration kChoreInterval = absl::Milliseconds(100);
constexpr absl::Duration kDiskCheckInterval = absl::Milliseconds(500);

// A server that listens on loopback stays there, unless devices are named. Any other offers all of
// its RDMA devices, since they seldom carry the control plane's address.
absl::StatusOr<std::unique_ptr<Listener>> OfferRdma(const Address& control,
                                                    const RdmaSettings& settings,
                                                    const Admit& admit, Lanes& lanes) {
  if (control.IsLoopback() && settings.devices.all())
    return absl::UnavailableError("ckptd listens on loopback only");
  for (const std::string& device : settings.devices.Absent())
    Log(Level::kWarning, "--rdma-devices names ", device, ", which this host does not have now");
  return ListenRdma(settings, admit, lanes);
}

std::string EndpointLine(const v1::Endpoint& endpoint, const std::string& own_host) {
  return absl::StrCat(endpoint.transport(), " links on ",
                      endpoint.host().empty() ? own_host : endpoint.host(),
                      endpoint.port() == 0 ? "" : absl::StrCat(" port ", endpoint.port()),
                      endpoint.device().empty() ? "" : " (" + endpoint.device() + ")",
                      endpoint.has_tos() ? absl::StrCat(", in traffic class ", endpoint.tos(),
                                                        ", which is DSCP ", endpoint.tos() / 4)
                                         : "");
}

// Since callers must prove who they are, or need not.
bool LetsAnyoneConnect(const ServerOptions& options) {
  return !options.token_file.empty() || !options.tls.authority.empty() || options.insecure;
}

absl::Status CheckExposure(const ServerOptions& options) {
  if (!LetsAnyoneConnect(options)) {
    return Error(Code::kInvalidArgument, "anyone who can reach ", options.listen.ToString(),
                 " could read and remove checkpoints; give --tokens or --tls-client-ca, or pass "
                 "--insecure to allow that");
  }
  return absl::OkStatus();
}

absl::StatusOr<Admission> AdmissionFor(const ServerOptions& options, const Address& address) {
  if (!options.token_file.empty()) return Admission(NameByAddress);
  if (LetsAnyoneConnect(options)) return Admission(NameByUserOrAddress);
  return AdmitOwnUsers(address);
}

struct Ports {
  Fd control;
  Fd data;
  Fd metrics;  // Only kept free: the exporter listens by itself.
};

// The first start fixes a store's directories, so one that cannot listen must fail before that.
absl::StatusOr<Ports> TakePorts(const ServerOptions& options, const Address& data) {
  struct Wanted {
    const char* flag;
    HostPort where;
    Fd* fd;
  };
  Ports ports;
  const std::string host = data.Numeric().host;
  std::vector<Wanted> wanted = {{"--listen", {host, options.listen.port}, &ports.control},
                                {"--data-port", {host, options.data_port}, &ports.data}};
  if (options.metrics) wanted.push_back({"--metrics-listen", *options.metrics, &ports.metrics});
  // Or the kernel might choose, for one, the port that is named for another.
  std::ranges::stable_partition(wanted, [](const Wanted& one) { return one.where.port != 0; });
  for (const Wanted& one : wanted) {
    const absl::StatusOr<Address> address = ResolveToListen(one.where);
    absl::StatusOr<Fd> fd = address.ok() ? BindTcp(*address) : address.status();
    RETURN_IF_ERROR(Annotate(fd.status(), one.flag));
    *one.fd = *std::move(fd);
  }
  return ports;
}

// A bare mount point is often root's, and is then a disk that is away.
absl::Status CheckAccess(const std::vector<std::string>& paths, const DiscoveryOptions& options) {
  const auto is_of_store = [](const std::string& path) {
    return faccessat(AT_FDCWD, (path + "/" + kIdentityFile).c_str(), F_OK, AT_EACCESS) == 0;
  };
  for (const std::string& path : paths) {
    if (faccessat(AT_FDCWD, (path + "/").c_str(), R_OK | W_OK | X_OK, AT_EACCESS) == 0) continue;
    const int error = errno;
    if (error != EACCES && error != ENOTDIR) continue;
    if (!is_of_store(path) && std::ranges::any_of(paths, is_of_store)) continue;
    if (options.known && !options.new_store) RETURN_IF_ERROR(options.known->Check({path}, ""));
    return absl::InvalidArgumentError(ErrnoError(error, "cannot use " + path).message());
  }
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<Storage>> OpenStorage(Disk& disk, const ServerOptions& options) {
  DiscoveryOptions discovery{.new_store = options.new_store};
  if (options.for_folder) {
    discovery.others = OtherFiles::kAllowed;
  } else if (options.state_directory) {
    discovery.known.emplace(disk, *options.state_directory);
    RETURN_IF_ERROR(CheckAccess(options.data_directories, discovery));
  }
  return Storage::Open(disk, options.data_directories,
                       {std::move(discovery), options.quotas, options.clock});
}

class RunningServer final : public Server {
 public:
  explicit RunningServer(uint64_t metadata_bytes)
      : memory_("the server's memory for sessions and saves", metadata_bytes,
                "raise its --metadata-memory") {}

  ~RunningServer() override {
    if (sessions_ != nullptr) sessions_->Close();
    if (watches_ != nullptr) watches_->Close();
    if (archive_ != nullptr) archive_->rclone().Stop();
    stop_.Notify();
  }

  absl::Status Assemble(Disk& disk, const ServerOptions& options) {
    const absl::StatusOr<Address> resolved =
        ResolveToListen({options.listen.host, options.data_port});
    RETURN_IF_ERROR(Annotate(resolved.status(), "--listen"));
    const Address& data = *resolved;
    ASSIGN_OR_RETURN(tokens_, Tokens::Open(options.token_file, options.clock));
    ASSIGN_OR_RETURN(const std::shared_ptr<const Tls> tls,
                     Tls::Load(Tls::End::kServer, options.tls, OwnKey(options)));
    if (OwnKey(options) && !tokens_->has_lasting_key()) {
      Log(Level::kWarning, "no client or node can connect until ", Quote(options.token_file),
          " has the server's key; make a token with \"ckptd token\", which adds it");
    }
    if (!data.IsLoopback()) RETURN_IF_ERROR(CheckExposure(options));

    if (!options.cluster.etcd.empty() && !options.cluster.advertise && data.IsWildcard()) {
      return Error(Code::kInvalidArgument, "clients and other nodes cannot connect to ",
                   options.listen.host, "; give --advertise");
    }
    ASSIGN_OR_RETURN(Ports ports, TakePorts(options, data));
    RETURN_IF_ERROR(Annotate(options.rdma.devices.CheckAnyExists(), "--rdma-devices"));
    ASSIGN_OR_RETURN(Admission admission, AdmissionFor(options, data));
    if (!options.archive.empty()) {
      absl::StatusOr<std::unique_ptr<Rclone>> rclone = Rclone::Find(options.archive);
      RETURN_IF_ERROR(Annotate(rclone.status(), "--archive"));
      archive_ = std::make_unique<Archive>(*std::move(rclone));
    }
    absl::StatusOr<std::unique_ptr<Storage>> storage = OpenStorage(disk, options);
    RETURN_IF_ERROR(Annotate(storage.status(), "--data-dir"));
    storage_ = *std::move(storage);
    ASSIGN_OR_RETURN(ClusterCatalog* const node, OpenCatalog(disk, options));
    ArchivedCatalog* const archived = AddArchive(node, options);
    storage_->Check();
    if (options.metrics) meters_ = Meters::Create();
    Events& events = meters_ != nullptr ? *meters_ : Events::None();
    ASSIGN_OR_RETURN(lanes_, Lanes::Start(disk, {options.lanes, options.turn, options.lease,
                                                 Topology().Nodes(), events}));
    sessions_ =
        std::make_unique<Sessions>(*catalog_, memory_,
                                   Sessions::Options{options.clock, options.lease,
                                                     [this] { return lanes_->turns(); }, events});
    watches_ = std::make_unique<Watches>(*catalog_);
    RETURN_IF_ERROR(Listen(data, std::move(ports.data), tls, options));
    const uint16_t data_port = listeners_.back()->endpoints()[0].port();  // That of tcp.
    const auto inspect = [this, &disk, lanes = options.lanes] { return Inspect(disk, lanes); };
    if (options.metrics) {
      ports.metrics = Fd();
      ASSIGN_OR_RETURN(exporter_, Exporter::Start(*options.metrics, *meters_, *catalog_, inspect));
    }
    std::vector<Method> methods = node != nullptr
                                      ? node->PeerMethods(sessions_->tickets(), data_port)
                                      : std::vector<Method>();
    std::ranges::move(
        ControlMethods(*tokens_, *sessions_, *watches_, *catalog_, *storage_, memory_, inspect),
        std::back_inserter(methods));
    const uint64_t buffers = std::max(memory_.limit(), std::min(256 * kMiB, QuarterOfMemory()));
    ASSIGN_OR_RETURN(control_, RpcServer::Start(std::move(ports.control), std::move(admission), tls,
                                                std::move(methods), buffers, events));
    address_ = {options.listen.host, control_->port()};
    if (node != nullptr) {
      HostPort advertised = options.cluster.advertise.value_or(address_);
      if (advertised.port == 0) advertised.port = address_.port;
      RETURN_IF_ERROR(node->Join(advertised));
    }
    if (archived != nullptr) archived->Start();
    ASSIGN_OR_RETURN(scrubber_, Scrubber::Start(*catalog_, options.scrub, events));

    // Apart, so that a slow deletion delays no deadline.
    Repeat([this, own_host = data.Numeric().host] {
      OfferEndpoints(own_host);
      sessions_->CheckDeadlines();
      tokens_->Refresh().IgnoreError();  // It has logged why.
      if (tokens_->TakeChange()) sessions_->Review(*tokens_);
    });
    Repeat([this] { sessions_->FreeEnded(); });
    Repeat([this] { catalog_->Tidy(); });
    Repeat([this] { storage_->Check(); }, kDiskCheckInterval);
    Repeat([this] { storage_->MovePacks([this] { return !stop_.HasBeenNotified(); }); });
    Repeat([this] { watches_->Check(); }, Watches::kInterval);
    control_->SetServing(true);
    return absl::OkStatus();
  }

  HostPort address() const override { return address_; }
  bool Drain() override {
    control_->SetServing(false);
    const bool own = sessions_->Drain();
    ClusterNode* node = catalog_->cluster_node();
    return (node == nullptr || node->Drain()) && own && lanes_->busy() == 0;
  }

 private:
  // Null unless it has tokens and no certificate.
  Tls::KeySource OwnKey(const ServerOptions& options) {
    if (options.token_file.empty() || !options.tls.key.empty()) return nullptr;
    return [this] { return tokens_->ServerKey(); };
  }

  // Returns it if it is a cluster's, and otherwise null.
  absl::StatusOr<ClusterCatalog*> OpenCatalog(Disk& disk, const ServerOptions& options) {
    if (!options.cluster.etcd.empty()) {
      ClusterOptions cluster = options.cluster;
      cluster.server_key = OwnKey(options);
      ASSIGN_OR_RETURN(
          catalog_, ClusterCatalog::Open(
                        {disk, storage_->directories(), storage_->packs(), memory_, options.quotas,
                         options.lease, options.reference_age, options.cache_bytes, archive_.get()},
                        std::move(cluster), options.tls));
      return static_cast<ClusterCatalog*>(catalog_.get());
    }
    // By itself it would take the packs of manifests on other nodes for garbage.
    if (storage_->directories().stamped()) {
      return Error(Code::kInvalidArgument, storage_->directories().StampPaths()[0],
                   " says that this is a node of a cluster; give --etcd");
    }
    ASSIGN_OR_RETURN(
        catalog_,
        FileCatalog::Open(storage_->directories(), storage_->packs(),
                          {options.clock, options.for_folder ? absl::ZeroDuration() : options.lease,
                           options.reference_age, options.cache_bytes, archive_.get()}));
    return nullptr;
  }

  // Puts it around the catalog, and returns it. Null without an archive.
  ArchivedCatalog* AddArchive(ClusterCatalog* node, const ServerOptions& options) {
    if (archive_ == nullptr) return nullptr;
    ArchiveRecords& records =
        node != nullptr ? node->archive_records()
                        : static_cast<ArchiveRecords&>(static_cast<FileCatalog&>(*catalog_));
    catalog_ = std::make_unique<ArchivedCatalog>(std::move(catalog_), records, *archive_,
                                                 storage_->packs(), storage_->directories().id(),
                                                 options.archive_poll);
    return static_cast<ArchivedCatalog*>(catalog_.get());
  }

  absl::Status Listen(const Address& data, Fd tcp, const std::shared_ptr<const Tls>& tls,
                      const ServerOptions& options) {
    const Admit admit = [this](const v1::Hello& hello) {
      return sessions_->tickets().Admit(hello);
    };
    const auto offer = [this](const char* kind,
                              absl::StatusOr<std::unique_ptr<Listener>> listener) {
      if (listener.ok()) return listeners_.push_back(*std::move(listener));
      if (kind == absl::string_view(kRdma)) why_no_rdma_ = std::string(listener.status().message());
      Log(Level::kInfo, "no ", kind, " links: ", listener.status().message());
    };
    if (options.local_links) offer("shm or gds", ListenLocal(admit, *lanes_));
    offer(kRdma, OfferRdma(data, options.rdma, admit, *lanes_));
    ASSIGN_OR_RETURN(listeners_.emplace_back(), ListenTcp(std::move(tcp), tls, admit, *lanes_));
    OfferEndpoints(data.Numeric().host);
    return absl::OkStatus();
  }

  // Logs those that have come or gone.
  void OfferEndpoints(const std::string& own_host) {
    std::vector<v1::Endpoint> endpoints;
    std::set<std::string> lines;
    for (const std::unique_ptr<Listener>& listener : listeners_) {
      for (v1::Endpoint& endpoint : listener->endpoints()) {
        endpoint.set_in_memory(storage_->packs().volumes().in_memory());
        const std::string& line = *lines.insert(EndpointLine(endpoint, own_host)).first;
        if (offered_.erase(line) == 0) Log(Level::kInfo, line);
        endpoints.push_back(std::move(endpoint));
      }
    }
    sessions_->Offer(endpoints);
    for (const std::string& line : std::exchange(offered_, std::move(lines)))
      Log(Level::kWarning, "no more ", line);
  }

  v1::InspectReply Inspect(Disk& disk, size_t lanes) {
    v1::InspectReply reply;
    reply.set_version(kVersion);
    for (v1::InspectReply::Disk& one : storage_->Describe()) *reply.add_disks() = std::move(one);
    reply.set_io_uring(disk.Describe(storage_->directories().manifests().path()).io_uring);
    reply.set_why_no_rdma(why_no_rdma_);
    for (const std::unique_ptr<Listener>& listener : listeners_) listener->Describe(reply);
    if (const std::optional<uint64_t> limit = LockedMemoryLimit())
      reply.set_locked_memory_limit(*limit);
    reply.set_lanes(lanes);
    reply.set_busy_lanes(lanes_->busy());
    reply.set_waiting_links(lanes_->waiting());
    sessions_->Describe(reply);
    return reply;
  }

  void Repeat(std::function<void()> chore, absl::Duration interval = kChoreInterval) {
    chores_.emplace_back([this, interval, chore = std::move(chore)] {
      while (!stop_.WaitForNotificationWithTimeout(interval)) chore();
    });
  }

  // Each may use those above it.
  std::unique_ptr<Meters> meters_;
  Budget memory_;
  std::unique_ptr<Tokens> tokens_;
  std::unique_ptr<Archive> archive_;
  std::unique_ptr<Storage> storage_;
  std::unique_ptr<Catalog> catalog_;
  std::unique_ptr<Lanes> lanes_;
  std::unique_ptr<Sessions> sessions_;
  std::unique_ptr<Watches> watches_;
  std::vector<std::unique_ptr<Listener>> listeners_;
  std::set<std::string> offered_;  // As they were logged.
  std::string why_no_rdma_;
  std::unique_ptr<Exporter> exporter_;
  std::unique_ptr<RpcServer> control_;
  std::unique_ptr<Scrubber> scrubber_;
  HostPort address_;
  absl::Notification stop_;
  std::vector<std::jthread> chores_;
};

}  // namespace

uint64_t QuarterOfMemory() { return MemoryLimit() / 4; }

size_t DefaultLanes() { return std::clamp<size_t>(QuarterOfMemory() / kLaneBytes, 1, 16); }

absl::StatusOr<std::unique_ptr<Server>> Server::Start(Disk& disk, const ServerOptions& options) {
  auto server = std::make_unique<RunningServer>(options.metadata_bytes);
  RETURN_IF_ERROR(server->Assemble(disk, options));
  return server;
}

}  // namespace ckptd::server
