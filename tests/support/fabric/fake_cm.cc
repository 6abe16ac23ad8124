// librdmacm: addresses, paths and connections.

#include <arpa/inet.h>
#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <cstring>

#include "common/rdma/rdma_cm.h"
#include "tests/support/fabric/objects.h"

namespace ckptd::test::fabric {
namespace {

struct CmEventCopy : rdma_cm_event {
  std::string data;
};

struct Channel : rdma_event_channel {
  Mailbox<CmEventCopy> events;
};

using Lock = std::lock_guard<std::mutex>;

Id& Own(rdma_cm_id* id) { return *static_cast<Id*>(id); }

int Fail(int error) {
  errno = error;
  return -1;
}

int Tell(Id& id, rdma_cm_event_type type, int status = 0, const void* data = nullptr,
         size_t length = 0) {
  CmEventCopy event{{.id = &id, .event = type, .status = status}};
  event.param.conn.responder_resources = 16;
  if (data != nullptr) event.data.assign(static_cast<const char*>(data), length);
  static_cast<Channel*>(id.channel)->events.Push(std::move(event));
  return 0;
}

Device* DeviceAt(const sockaddr_in& address) {
  for (Device& device : TheState().devices) {
    if (!device.gone && inet_addr(device.nic.address.c_str()) == address.sin_addr.s_addr)
      return &device;
  }
  return nullptr;
}

int Bind(Id& id, const sockaddr* address) {
  sockaddr_in& own = id.route.addr.src_sin = *reinterpret_cast<const sockaddr_in*>(address);
  id.verbs = id.device = DeviceAt(own);
  id.port_num = 1;
  if (own.sin_port == 0) own.sin_port = htons(TheState().next_port++);
  return id.device == nullptr ? Fail(ENODEV) : 0;
}

int TakePath(Id& id, uint16_t lid) {
  id.path.dlid = htons(lid);
  id.route.path_rec = &id.path;
  id.route.num_paths = 1;
  return Tell(id, RDMA_CM_EVENT_ROUTE_RESOLVED);
}

int ResolveRoute(rdma_cm_id* id, int /*milliseconds*/) {
  const Lock lock(TheState().mutex);
  FabricSettings& settings = TheState().settings;
  if (Own(id).device->nic.fabric == kInfiniBand) ++TheState().counts.path_queries;
  if (settings.lookups_to_time_out == 0) return TakePath(Own(id), settings.lid);
  --settings.lookups_to_time_out;
  return Tell(Own(id), RDMA_CM_EVENT_ROUTE_ERROR, -ETIMEDOUT);
}

int SetOption(rdma_cm_id* id, int level, int name, void* value, size_t length) {
  const Lock lock(TheState().mutex);
  if (level == RDMA_OPTION_ID && name == RDMA_OPTION_ID_TOS && length == 1) {
    // The class goes into the path, so it is too late once that is known.
    if (id->route.num_paths == 0) Own(id).tos = *static_cast<uint8_t*>(value);
    return 0;
  }
  if (level != RDMA_OPTION_IB || name != RDMA_OPTION_IB_PATH || length != sizeof(ibv_path_data))
    return Fail(EINVAL);
  return TakePath(Own(id), ntohs(static_cast<ibv_path_data*>(value)->path.dlid));
}

int Connect(rdma_cm_id* id, rdma_conn_param* parameters) {
  constexpr int kNoSuchService = 8;
  constexpr size_t kMostPrivateData = 56;
  const Lock lock(TheState().mutex);
  if (id->qp == nullptr || parameters->private_data_len > kMostPrivateData) return Fail(EINVAL);
  ++TheState().counts.requests;
  const sockaddr_in& far = id->route.addr.dst_sin;
  Device* device = DeviceAt(far);
  if (device == nullptr || !Reaches(*Own(id).device, *device) ||
      ntohs(Own(id).path.dlid) != TheState().settings.lid) {
    return 0;
  }
  const auto listener = std::ranges::find_if(TheState().ids, [&](const Id* one) {
    return one->listening && one->device == device &&
           one->route.addr.src_sin.sin_port == far.sin_port;
  });
  if (listener == TheState().ids.end())
    return Tell(Own(id), RDMA_CM_EVENT_REJECTED, kNoSuchService);
  Id& made = **TheState().ids.insert(new Id(**listener)).first;
  made.listening = false;
  made.peer = &Own(id);
  Own(id).peer = &made;
  return Tell(made, RDMA_CM_EVENT_CONNECT_REQUEST, 0, parameters->private_data,
              parameters->private_data_len);
}

int Accept(rdma_cm_id* id, rdma_conn_param* parameters) {
  const Lock lock(TheState().mutex);
  Id* peer = Own(id).peer;
  if (peer == nullptr) return Fail(ECONNRESET);
  ++TheState().counts.connections;
  TheState().counts.traffic_classes.insert(peer->tos);
  Own(id).connected = peer->connected = true;
  Tell(*peer, RDMA_CM_EVENT_ESTABLISHED, 0, parameters->private_data, parameters->private_data_len);
  return Tell(Own(id), RDMA_CM_EVENT_ESTABLISHED);
}

int Part(Id& id, const void* data = nullptr, size_t length = 0) {
  constexpr int kByConsumer = 28;
  Id* peer = std::exchange(id.peer, nullptr);
  if (peer == nullptr) return 0;
  peer->peer = nullptr;
  if (!Reaches(*id.device, *peer->device)) return 0;
  return id.connected ? Tell(*peer, RDMA_CM_EVENT_DISCONNECTED)
                      : Tell(*peer, RDMA_CM_EVENT_REJECTED, kByConsumer, data, length);
}

// Takes the id's events out of its channel.
std::vector<CmEventCopy> TakeEventsOf(Id& id) {
  Mailbox<CmEventCopy>& events = static_cast<Channel*>(id.channel)->events;
  std::vector<CmEventCopy> own;
  for (size_t left = events.items.size(); left > 0; --left) {
    CmEventCopy event = *events.Pop();
    if (event.id == &id) {
      own.push_back(std::move(event));
    } else {
      events.Push(std::move(event));
    }
  }
  return own;
}

void Destroy(Id& id) {
  Part(id);
  TakeEventsOf(id);
  TheState().ids.erase(&id);
  delete &id;
}

void ReplaceChannels(CmFunctions& cm) {
  cm.rdma_create_event_channel = []() -> rdma_event_channel* {
    auto* channel = new Channel();
    channel->fd = channel->events.fd.get();
    return channel;
  };
  cm.rdma_destroy_event_channel = [](rdma_event_channel* channel) {
    const Lock lock(TheState().mutex);
    auto& waiting = static_cast<Channel*>(channel)->events.items;  // Requests that nobody took.
    while (!waiting.empty()) Destroy(Own(waiting.front().id));
    delete static_cast<Channel*>(channel);
  };
  cm.rdma_get_cm_event = [](rdma_event_channel* channel, rdma_cm_event** event) {
    const Lock lock(TheState().mutex);
    std::optional<CmEventCopy> next = static_cast<Channel*>(channel)->events.Pop();
    if (!next) return Fail(EAGAIN);
    auto* kept = new CmEventCopy(*std::move(next));
    kept->param.conn.private_data = kept->data.data();
    kept->param.conn.private_data_len = kept->data.size();
    *event = kept;
    return 0;
  };
  cm.rdma_ack_cm_event = [](rdma_cm_event* event) {
    delete static_cast<CmEventCopy*>(event);
    return 0;
  };
  cm.rdma_migrate_id = [](rdma_cm_id* id, rdma_event_channel* channel) {
    const Lock lock(TheState().mutex);
    for (CmEventCopy& event : TakeEventsOf(Own(id)))
      static_cast<Channel*>(channel)->events.Push(std::move(event));
    id->channel = channel;
    return 0;
  };
}

void ReplaceIds(CmFunctions& cm) {
  cm.rdma_create_id = [](rdma_event_channel* channel, rdma_cm_id** id, void* /*context*/,
                         rdma_port_space /*space*/) {
    const Lock lock(TheState().mutex);
    *id = *TheState().ids.insert(new Id()).first;
    (*id)->channel = channel;
    return 0;
  };
  cm.rdma_destroy_id = [](rdma_cm_id* id) {
    const Lock lock(TheState().mutex);
    Destroy(Own(id));
    return 0;
  };
  cm.rdma_bind_addr = [](rdma_cm_id* id, sockaddr* address) {
    const Lock lock(TheState().mutex);
    return Bind(Own(id), address);
  };
  cm.rdma_listen = [](rdma_cm_id* id, int /*backlog*/) {
    const Lock lock(TheState().mutex);
    Own(id).listening = true;
    return 0;
  };
  cm.rdma_resolve_addr = [](rdma_cm_id* id, sockaddr* from, sockaddr* to, int /*milliseconds*/) {
    const Lock lock(TheState().mutex);
    id->route.addr.dst_sin = *reinterpret_cast<sockaddr_in*>(to);
    return Bind(Own(id), from) == 0 ? Tell(Own(id), RDMA_CM_EVENT_ADDR_RESOLVED) : -1;
  };
  cm.rdma_reject = [](rdma_cm_id* id, const void* data, uint8_t length) {
    const Lock lock(TheState().mutex);
    return Part(Own(id), data, length);
  };
  cm.rdma_disconnect = [](rdma_cm_id* id) {
    const Lock lock(TheState().mutex);
    return Part(Own(id));
  };
  cm.rdma_create_qp = [](rdma_cm_id* id, ibv_pd* domain, ibv_qp_init_attr* attributes) {
    const Lock lock(TheState().mutex);
    id->qp =
        new Pair{{.context = id->verbs, .pd = domain, .send_cq = attributes->send_cq}, &Own(id)};
    return 0;
  };
  cm.rdma_destroy_qp = [](rdma_cm_id* id) {
    const Lock lock(TheState().mutex);
    delete static_cast<Pair*>(std::exchange(id->qp, nullptr));
  };
}

}  // namespace

void TellRemoval(const Device& device) {
  for (Id* id : TheState().ids) {
    if (id->device == &device) Tell(*id, RDMA_CM_EVENT_DEVICE_REMOVAL);
  }
}

void ReplaceCm() {
  static const auto* const hold = new std::shared_ptr<const void>(HoldCm().value());
  static_cast<void>(hold);
  auto& cm = const_cast<CmFunctions&>(Cm());
  ReplaceChannels(cm);
  ReplaceIds(cm);
  cm.rdma_resolve_route = ResolveRoute;
  cm.rdma_set_option = SetOption;
  cm.rdma_connect = Connect;
  cm.rdma_accept = Accept;
  cm.rdma_get_devices = [](int* /*count*/) -> ibv_context** { return nullptr; };
}

}  // namespace ckptd::test::fabric
