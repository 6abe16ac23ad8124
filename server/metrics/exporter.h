// Serving /metrics: the meters, and gauges that are read off the server at each scrape.
#ifndef CKPTD_SERVER_METRICS_EXPORTER_H_
#define CKPTD_SERVER_METRICS_EXPORTER_H_

#include <functional>
#include <memory>

#include "absl/status/statusor.h"
#include "ckptd/control.pb.h"
#include "common/names.h"
#include "server/catalog/catalog.h"
#include "server/metrics/meters.h"

namespace ckptd::server {

// Serves until it is destroyed.
class Exporter {
 public:
  using Inspect = std::function<v1::InspectReply()>;

  static absl::StatusOr<std::unique_ptr<Exporter>> Start(const HostPort& where,
                                                         const Meters& meters, Catalog& catalog,
                                                         Inspect inspect);
  virtual ~Exporter() = default;
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_METRICS_EXPORTER_H_
