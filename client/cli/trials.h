// doctor's trial transfers: a few slots each way, with every digest checked at both ends.
#ifndef CKPTD_CLIENT_CLI_TRIALS_H_
#define CKPTD_CLIENT_CLI_TRIALS_H_

#include <string>
#include <vector>

#include "ckptd/control.pb.h"
#include "client/cli/command.h"
#include "client/doctor/finding.h"
#include "client/doctor/host.h"

namespace ckptd::cli {

struct Trials {
  doctor::Findings findings;
  std::string transport;  // That a save took. Empty if none worked.
  std::string path;       // The same in words.
};

// The fix for the failure's cause, if that is not the connection's fault.
std::string FixFor(const Failure& failure, std::string otherwise);

// Tries every transport with `node`, which is the `server`, and the best one with the `others` of
// its cluster. Then it saves, restores and removes a scratch checkpoint, if the token allows that.
Trials RunTrials(const Arguments& arguments, const doctor::Host& host, const HostPort& node,
                 const v1::InspectReply& server, const std::vector<HostPort>& others);

}  // namespace ckptd::cli

#endif  // CKPTD_CLIENT_CLI_TRIALS_H_
