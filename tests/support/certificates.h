// Fresh certificates: "ca" signs "server", which is for 127.0.0.1, and "client". "other-ca" signs
// "stranger".
#ifndef CKPTD_TESTS_SUPPORT_CERTIFICATES_H_
#define CKPTD_TESTS_SUPPORT_CERTIFICATES_H_

#include <string>
#include <vector>

#include "absl/strings/str_split.h"
#include "tests/support/process.h"

namespace ckptd::test {

class Certificates {
 public:
  Certificates() {
    for (const char* authority : {"ca", "other-ca"}) Issue(authority, {});
    Issue("server",
          {"-CA", Pem("ca"), "-CAkey", Key("ca"), "-addext", "subjectAltName=IP:127.0.0.1"});
    Issue("client", {"-CA", Pem("ca"), "-CAkey", Key("ca")});
    Issue("stranger", {"-CA", Pem("other-ca"), "-CAkey", Key("other-ca")});
  }

  std::string Pem(const std::string& name) const { return folder_ / (name + ".pem"); }
  std::string Key(const std::string& name) const { return folder_ / (name + ".key"); }

 private:
  void Issue(const std::string& name, const std::vector<std::string>& more) const {
    std::vector<std::string> command = absl::StrSplit(
        "/usr/bin/openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2",
        ' ');
    command.insert(command.end(),
                   {"-subj", "/CN=" + name, "-keyout", Key(name), "-out", Pem(name)});
    command.insert(command.end(), more.begin(), more.end());
    Process openssl(command);
    ASSERT_EQ(openssl.Wait(), 0) << openssl.error();
  }

  const TempDir folder_;
};

}  // namespace ckptd::test

#endif  // CKPTD_TESTS_SUPPORT_CERTIFICATES_H_
