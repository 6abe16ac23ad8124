// librdmacm, loaded at run time. It never closes a device that it has opened, and CRIU cannot dump
// a process that has one open, so the only way to be rid of them is to unload it.
#ifndef CKPTD_COMMON_RDMA_RDMA_CM_H_
#define CKPTD_COMMON_RDMA_RDMA_CM_H_

#include <rdma/rdma_cma.h>

#include <memory>

#include "absl/status/statusor.h"

namespace ckptd {

// clang-format off
#define CKPTD_CM_FUNCTIONS(X) \
  X(rdma_accept) X(rdma_ack_cm_event) X(rdma_bind_addr) X(rdma_connect) \
  X(rdma_create_event_channel) X(rdma_create_id) X(rdma_create_qp) \
  X(rdma_destroy_event_channel) X(rdma_destroy_id) X(rdma_destroy_qp) X(rdma_disconnect) \
  X(rdma_event_str) X(rdma_get_cm_event) X(rdma_get_devices) X(rdma_listen) \
  X(rdma_migrate_id) X(rdma_reject) X(rdma_resolve_addr) X(rdma_resolve_route) \
  X(rdma_free_devices) X(rdma_set_option)
// clang-format on

struct CmFunctions {
// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares a member.
#define CKPTD_DECLARE(name) decltype(&::name) name = nullptr;
  CKPTD_CM_FUNCTIONS(CKPTD_DECLARE)
#undef CKPTD_DECLARE
};

// Keeps the library loaded while the result lives. Unavailable if there is none.
absl::StatusOr<std::shared_ptr<const void>> HoldCm();

// Valid while there is a hold.
const CmFunctions& Cm();

// Unloads the library and closes its devices, unless it is held, or others in the process use it.
void CloseRdmaDevices();

}  // namespace ckptd

#endif  // CKPTD_COMMON_RDMA_RDMA_CM_H_
