// From facts to findings. Plain values in, plain values out.
#ifndef CKPTD_CLIENT_DOCTOR_JUDGE_H_
#define CKPTD_CLIENT_DOCTOR_JUDGE_H_

#include <string>
#include <vector>

#include "ckptd/control.pb.h"
#include "client/doctor/finding.h"
#include "client/doctor/host.h"

namespace ckptd::doctor {

Findings JudgeHost(const Host& host);
// How a save from the host to another should go, such as "rdma, from GPU memory by dma-buf".
std::string ExpectedPath(const Host& host);

Findings JudgeServer(const v1::InspectReply& server, const std::string& address);
// What keeps this host's ports from the server's, by what both say of themselves.
Findings JudgeRails(const std::vector<RdmaPort>& ports, const v1::InspectReply& server);
// `whose` is "" or "the server's ".
Finding JudgeArp(const std::vector<std::string>& interfaces, const std::string& whose);
Findings JudgeStore(const v1::SurveyReply& survey);

}  // namespace ckptd::doctor

#endif  // CKPTD_CLIENT_DOCTOR_JUDGE_H_
