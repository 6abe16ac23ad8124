// libibverbs: devices, regions, queues and transfers. A transfer is carried out as it is posted.

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <span>

#include "absl/time/clock.h"
#include "common/clock.h"
#include "tests/support/fabric/objects.h"
#include "tests/support/fake_gpu.h"

namespace ckptd::test::fabric {
namespace {

using VerbsLock = std::lock_guard<std::mutex>;

void Complete(ibv_qp& pair, const ibv_wc& completion) {
  auto& queue = *static_cast<CompletionQueue*>(pair.send_cq);
  queue.completions.push_back(completion);
  if (std::exchange(queue.armed, false))
    static_cast<CompletionChannel*>(queue.channel)->events.Push(&queue);
}

// Null unless the key allows it.
std::byte* Reach(const ibv_qp& pair, uint32_t key, uint64_t address, uint64_t length,
                 unsigned access) {
  const auto found = TheState().regions.find(key);
  if (found == TheState().regions.end()) return nullptr;
  const Region& region = found->second;
  const bool allowed = region.pd == pair.pd && (region.access & access) == access &&
                       address >= region.iova && address + length <= region.iova + region.length;
  return allowed ? static_cast<std::byte*>(region.addr) + (address - region.iova) : nullptr;
}

ibv_wc_status Deliver(Pair& far, std::span<const std::byte> message) {
  if (far.receives.empty()) return IBV_WC_RNR_RETRY_EXC_ERR;
  const auto [number, place] = far.receives.front();
  far.receives.pop_front();
  std::ranges::copy(message,
                    Reach(far, place.lkey, place.addr, message.size(), IBV_ACCESS_LOCAL_WRITE));
  Complete(far, {.wr_id = number, .byte_len = static_cast<uint32_t>(message.size())});
  return IBV_WC_SUCCESS;
}

ibv_wc_status CarryOut(Pair& pair, const ibv_send_wr& request) {
  FabricSettings& settings = TheState().settings;
  const Id* peer = pair.id->peer;
  if (pair.failed || peer == nullptr || peer->qp == nullptr) return IBV_WC_WR_FLUSH_ERR;
  if (!Reaches(*pair.id->device, *peer->device)) return IBV_WC_RETRY_EXC_ERR;
  const ibv_sge& local = *request.sg_list;
  const bool read = request.opcode == IBV_WR_RDMA_READ;
  std::byte* near =
      Reach(pair, local.lkey, local.addr, local.length, read ? IBV_ACCESS_LOCAL_WRITE : 0);
  if (near == nullptr) return IBV_WC_LOC_PROT_ERR;
  if (request.opcode == IBV_WR_SEND)
    return Deliver(*static_cast<Pair*>(peer->qp), {near, local.length});

  const FakeNic& own = pair.id->device->nic;
  if (own.fabric == kRoce && own.mtu > peer->device->nic.mtu) return IBV_WC_RETRY_EXC_ERR;
  if (settings.narrow.contains({own.name, peer->device->nic.name})) return IBV_WC_RETRY_EXC_ERR;
  const bool on_gpu = reinterpret_cast<uintptr_t>(near) != local.addr;
  if (on_gpu && !settings.failures.empty()) {
    const ibv_wc_status failure = settings.failures.back();
    settings.failures.pop_back();
    return failure;
  }
  TheState().counts.bytes[own.name] += local.length;
  TheState().counts.bytes[peer->device->nic.name] += local.length;
  if (!settings.moves_bytes) return IBV_WC_SUCCESS;
  std::byte* far = Reach(*peer->qp, request.wr.rdma.rkey, request.wr.rdma.remote_addr, local.length,
                         read ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE);
  if (far == nullptr) return IBV_WC_REM_ACCESS_ERR;
  std::memcpy(read ? near : far, read ? far : near, local.length);
  return IBV_WC_SUCCESS;
}

int PostSend(ibv_qp* qp, ibv_send_wr* request, ibv_send_wr** /*bad*/) {
  absl::Time done = absl::InfinitePast();
  {
    State& state = TheState();
    const VerbsLock lock(state.mutex);
    Pair& pair = *static_cast<Pair*>(qp);
    const ibv_wc_status status = CarryOut(pair, *request);
    pair.failed = status != IBV_WC_SUCCESS;
    if (pair.failed || (request->send_flags & IBV_SEND_SIGNALED) != 0)
      Complete(pair, {.wr_id = request->wr_id, .status = status, .vendor_err = kFakeVendorError});
    if (status == IBV_WC_RETRY_EXC_ERR) done = SteadyNow() + state.settings.retry_time;
    if (state.settings.bytes_per_second > 0 && request->opcode != IBV_WR_SEND) {
      done = state.wire_free =
          std::max(state.wire_free, SteadyNow()) +
          absl::Seconds(request->sg_list->length / state.settings.bytes_per_second);
    }
  }
  absl::SleepFor(done - SteadyNow());  // Only this thread looks for the completion.
  return 0;
}

}  // namespace

void SetUpVerbs(Device& device) {
  device.nic.name.copy(device.description.name, sizeof(device.description.name) - 1);
  device.description.transport_type =
      device.nic.fabric == kIwarp ? IBV_TRANSPORT_IWARP : IBV_TRANSPORT_IB;
  device.device = &device.description;
  device.async_fd = device.events.fd.get();
  device.ops.post_send = PostSend;
  device.ops.post_recv = [](ibv_qp* qp, ibv_recv_wr* request, ibv_recv_wr** /*bad*/) {
    const VerbsLock lock(TheState().mutex);
    static_cast<Pair*>(qp)->receives.emplace_back(request->wr_id, *request->sg_list);
    return 0;
  };
  device.ops.req_notify_cq = [](ibv_cq* queue, int /*solicited_only*/) {
    const VerbsLock lock(TheState().mutex);
    static_cast<CompletionQueue*>(queue)->armed = true;
    return 0;
  };
  device.ops.poll_cq = [](ibv_cq* queue, int most, ibv_wc* out) {
    const VerbsLock lock(TheState().mutex);
    std::deque<ibv_wc>& completions = static_cast<CompletionQueue*>(queue)->completions;
    const int count = std::min(most, static_cast<int>(completions.size()));
    std::copy_n(completions.begin(), count, out);
    completions.erase(completions.begin(), completions.begin() + count);
    return count;
  };
}

void ReplaceVerbs() {
  VerbsBelow& below = TheVerbsBelow();
  below.reg_mr = [](ibv_pd* pd, void* addr, size_t length, uint64_t iova,
                    unsigned access) -> ibv_mr* {
    const VerbsLock lock(TheState().mutex);
    const uint32_t key = TheState().next_key++;
    return &(
        TheState().regions[key] = {{pd->context, pd, addr, length, 0, key, key}, iova, access});
  };
  below.dereg_mr = [](ibv_mr* mr) {
    const VerbsLock lock(TheState().mutex);
    TheState().regions.erase(uint32_t{mr->lkey});
    return 0;
  };
  below.query_device = [](ibv_context* /*context*/, ibv_device_attr* attributes) {
    *attributes = {.max_mr_size = UINT64_MAX, .max_qp_rd_atom = 16, .max_qp_init_rd_atom = 16};
    return 0;
  };
}

extern "C" {

ibv_device** ibv_get_device_list(int* num_devices) {
  const VerbsLock lock(TheState().mutex);
  auto** list = new ibv_device*[TheState().devices.size() + 1]();
  *num_devices = 0;
  for (Device& device : TheState().devices) {
    if (!device.gone && !device.nic.remote) list[(*num_devices)++] = &device.description;
  }
  return list;
}

void ibv_free_device_list(ibv_device** list) { delete[] list; }

// The header's macro of this name ends here, for a device with no extensions.
int(ibv_query_port)(ibv_context* context, uint8_t /*port_num*/, _compat_ibv_port_attr* port_attr) {
  const VerbsLock lock(TheState().mutex);
  const Device& device = *static_cast<Device*>(context);
  auto& port = *reinterpret_cast<ibv_port_attr*>(port_attr);
  port.state = device.nic.active ? IBV_PORT_ACTIVE : IBV_PORT_DOWN;
  port.active_mtu = device.nic.mtu;
  port.max_msg_sz = 1U << 30;
  port.link_layer =
      device.nic.fabric == kInfiniBand ? IBV_LINK_LAYER_INFINIBAND : IBV_LINK_LAYER_ETHERNET;
  return device.gone ? EIO : 0;
}

int ibv_get_async_event(ibv_context* context, ibv_async_event* event) {
  const VerbsLock lock(TheState().mutex);
  const std::optional<ibv_event_type> next = static_cast<Device*>(context)->events.Pop();
  if (next) *event = {.element = {.port_num = 1}, .event_type = *next};
  return next ? 0 : -1;
}

void ibv_ack_async_event(ibv_async_event* /*event*/) {}

ibv_pd* ibv_alloc_pd(ibv_context* context) { return new ibv_pd{context}; }

int ibv_dealloc_pd(ibv_pd* pd) {
  delete pd;
  return 0;
}

ibv_comp_channel* ibv_create_comp_channel(ibv_context* /*context*/) {
  auto* channel = new CompletionChannel();
  channel->fd = channel->events.fd.get();
  return channel;
}

int ibv_destroy_comp_channel(ibv_comp_channel* channel) {
  delete static_cast<CompletionChannel*>(channel);
  return 0;
}

ibv_cq* ibv_create_cq(ibv_context* context, int /*cqe*/, void* /*cq_context*/,
                      ibv_comp_channel* channel, int /*comp_vector*/) {
  return new CompletionQueue{{.context = context, .channel = channel}};
}

int ibv_destroy_cq(ibv_cq* cq) {
  delete static_cast<CompletionQueue*>(cq);
  return 0;
}

int ibv_get_cq_event(ibv_comp_channel* channel, ibv_cq** cq, void** /*cq_context*/) {
  const VerbsLock lock(TheState().mutex);
  *cq = static_cast<CompletionChannel*>(channel)->events.Pop().value_or(nullptr);
  return *cq == nullptr ? -1 : 0;
}

void ibv_ack_cq_events(ibv_cq* /*cq*/, unsigned /*nevents*/) {}

}  // extern "C"

}  // namespace ckptd::test::fabric
