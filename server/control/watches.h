// Followers who wait for a run's next checkpoint.
#ifndef CKPTD_SERVER_CONTROL_WATCHES_H_
#define CKPTD_SERVER_CONTROL_WATCHES_H_

#include <functional>
#include <list>
#include <map>
#include <string>

#include "absl/synchronization/mutex.h"
#include "ckptd/control.pb.h"
#include "common/clock.h"
#include "server/catalog/catalog.h"

namespace ckptd::server {

// It looks at the catalog rather than being told of commits, since in a cluster another node may
// make them. However many follow a run, that is one look. Thread-safe.
class Watches {
 public:
  struct Waiter {
    std::function<bool()> cancelled;
    std::function<void(const absl::StatusOr<bool>& news)> answer;  // Called once.
  };

  static constexpr absl::Duration kInterval = absl::Milliseconds(20);

  explicit Watches(Catalog& catalog) : catalog_(catalog) {}

  void Add(const v1::WatchRequest& request, Waiter waiter);
  // Answers those who are due. Call it at every kInterval.
  void Check();
  // Answers all, and from now on each at once.
  void Close();

 private:
  struct Watch {
    v1::Cursor cursor;
    absl::Time deadline;
    Waiter waiter;
    bool news = false;
  };
  using ByRun = std::map<std::string, std::list<Watch>>;

  ByRun TakeAll();
  // For those who are to wait on.
  void Keep(const std::string& run, std::list<Watch> watches);

  Catalog& catalog_;
  absl::Mutex mutex_;
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
  ByRun waiting_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CONTROL_WATCHES_H_
