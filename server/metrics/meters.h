// The counters and histograms of a server. Every series exists from the start, so that the first
// failure of its kind shows as an increase.
#ifndef CKPTD_SERVER_METRICS_METERS_H_
#define CKPTD_SERVER_METRICS_METERS_H_

#include <memory>

#include "server/metrics/events.h"

namespace prometheus {
class Collectable;
}

namespace ckptd::server {

class Meters : public Events {
 public:
  static std::unique_ptr<Meters> Create();

  virtual std::shared_ptr<prometheus::Collectable> collectable() const = 0;
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_METRICS_METERS_H_
