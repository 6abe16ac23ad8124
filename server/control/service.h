// The methods of the control plane. Each finds out who calls before it reads the request.
#ifndef CKPTD_SERVER_CONTROL_SERVICE_H_
#define CKPTD_SERVER_CONTROL_SERVICE_H_

#include <functional>
#include <vector>

#include "server/catalog/catalog.h"
#include "server/control/sessions.h"
#include "server/control/tokens.h"
#include "server/control/watches.h"
#include "server/rpc/rpc_server.h"
#include "server/store/storage/storage.h"

namespace ckptd::server {

// Close the sessions and the watches before the server of these methods, so that no call is left
// waiting.
std::vector<Method> ControlMethods(Tokens& tokens, Sessions& sessions, Watches& watches,
                                   Catalog& catalog, Storage& storage, Budget& memory,
                                   std::function<v1::InspectReply()> inspect);

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CONTROL_SERVICE_H_
