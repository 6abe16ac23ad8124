#include "server/flags.h"

#include <CLI/CLI.hpp>

#include <string>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "common/limits.h"
#include "common/names.h"
#include "common/status.h"
#include "common/text.h"

namespace ckptd::server {
namespace {

constexpr char kExamples[] = R"(Examples:
  ckptd --data-dir /mnt/nvme0/ckptd
  ckptd token trainer --tokens /etc/ckptd/tokens --write team/llama --read models > trainer.token
  ckptd --data-dir /mnt/nvme0/ckptd,/mnt/nvme1/ckptd --listen 0.0.0.0:7470 \
        --tokens /etc/ckptd/tokens --tls-cert server.pem --tls-key server.key --quota team=20TiB)";

template <typename T>
T Valid(const std::string& flag, absl::StatusOr<T> value) {
  if (!value.ok()) throw CLI::ValidationError(flag, std::string(value.status().message()));
  return *std::move(value);
}

uint64_t ParseSize(const std::string& flag, const std::string& text) {
  std::string digits = text;
  uint64_t bytes = 0;
  if (!CLI::AsSizeValue(true)(digits).empty() || !absl::SimpleAtoi(digits, &bytes) ||
      bytes > 1024 * kMaxTensorBytes) {
    throw CLI::ValidationError(flag, Quote(text) + " is not a size such as 512MiB or 20TB");
  }
  return bytes;
}

void AddSize(CLI::App& app, const std::string& flag, uint64_t& size, const char* help) {
  app.add_option_function<std::string>(
         flag, [flag, &size](const std::string& text) { size = ParseSize(flag, text); }, help)
      ->type_name("SIZE");
}

void AddTime(CLI::App& app, const std::string& flag, absl::Duration& time, const char* help) {
  app.add_option_function<std::string>(
         flag, [flag, &time](const std::string& text) { time = Valid(flag, ParseTime(text)); },
         help)
      ->type_name("TIME");
}

// An unset variable in a script must not turn a protection off.
CLI::Option* AddFile(CLI::App& app, const std::string& flag, std::string& path, const char* help) {
  return app.add_option(flag, path, help)->type_name("FILE")->check([](const std::string& text) {
    return text.empty() ? "the path is empty" : "";
  });
}

// Such a flag may be repeated.
void AddEach(CLI::App& app, const std::string& flag, const char* type,
             const std::function<void(const std::string&)>& take, const char* help) {
  app.add_option(flag)->description(help)->type_name(type)->take_all()->each(take);
}

void DefineAccess(CLI::App& app, ServerOptions& options) {
  AddFile(app, "--tokens", options.token_file, "Let in only the tokens that are in this file");
  AddFile(app, "--tls-cert", options.tls.certificate, "The server's certificate, for TLS");
  AddFile(app, "--tls-key", options.tls.key, "Its private key");
  AddFile(app, "--tls-client-ca", options.tls.authority,
          "Let in only clients with a certificate from this authority");
  app.add_flag("--insecure", options.insecure, "Listen beyond loopback, with no authentication");
  const auto add_quota = [&options](const std::string& text) {
    const size_t split = text.rfind('=');
    if (split == std::string::npos) throw CLI::ValidationError(Quote(text) + " is not PREFIX=SIZE");
    const absl::StatusOr<std::string> prefix =
        ParsePrefix(absl::StripAsciiWhitespace(absl::string_view(text).substr(0, split)));
    if (!options.quotas
             .emplace(Valid(Quote(text), prefix), ParseSize(Quote(text), text.substr(split + 1)))
             .second) {
      throw CLI::ValidationError(Quote(text) + " is the second quota of its prefix");
    }
  };
  AddEach(app, "--quota", "PREFIX=SIZE", add_quota,
          "The most that the runs at and under a name may store. May be repeated");
}

void DefineServing(CLI::App& app, Flags& flags) {
  ServerOptions& options = flags.server;
  app.add_option("--data-dir", options.data_directories,
                 "The store's directories, one for each disk. Each must exist")
      ->type_name("DIR[,DIR...]")
      ->delimiter(',');
  const auto listen = [&options](const std::string& text) {
    options.listen = Valid("--listen", ParseHostPort(absl::StripAsciiWhitespace(text)));
  };
  app.add_option_function<std::string>(
         "--listen", listen,
         "The control plane's address. Port 0 picks one (default 127.0.0.1:7470)")
      ->type_name("HOST:PORT");
  app.add_option("--data-port", options.data_port,
                 "A fixed port for tcp links, for a firewall's sake")
      ->type_name("PORT");
  DefineAccess(app, options);
  app.add_option("--lanes", options.lanes,
                 "How many links move bytes at once, each with 16 MiB (default 16)")
      ->type_name("N")
      ->check(CLI::Range(1, 1024).description(""));
  AddSize(app, "--cache-size", options.cache_bytes,
          "The most page cache for readers of the same bytes (default: a quarter of memory)");
  AddSize(app, "--metadata-memory", options.metadata_bytes,
          "The most memory for sessions and open saves (default: a quarter of memory)");
  AddSize(app, "--scrub-rate", options.scrub.bytes_per_second,
          "What the scrubber reads in a second. 0 turns it off (default 64MiB)");
  AddTime(app, "--scrub-interval", options.scrub.interval,
          "How often it reads everything (default 24h)");
  AddTime(app, "--drain-timeout", flags.drain_timeout,
          "How long SIGTERM waits for saves and restores (default 25s)");
}

CLI::App& DefineToken(CLI::App& app, std::string& path, Caller& caller) {
  CLI::App& sub =
      *app.add_subcommand("token", "Make a token, add its hash to a file, and print it");
  sub.add_option("NAME", caller.name, "Whose it is, for messages")->required();
  AddFile(sub, "--tokens", path, "The server's file of tokens")->required();
  AddEach(
      sub, "--read", "PREFIX",
      [&caller](const std::string& text) {
        caller.reads.push_back(Valid(Quote(text), ParsePrefix(text)));
      },
      "It may restore the runs at and under this name, or with / all. May be repeated");
  AddEach(
      sub, "--write", "PREFIX",
      [&caller](const std::string& text) {
        caller.writes.push_back(Valid(Quote(text), ParsePrefix(text)));
      },
      "It may also save, pin and remove there");
  return sub;
}

}  // namespace

absl::StatusOr<std::optional<Flags>> ParseFlags(int argc, char** argv) {
  Flags flags;
  Caller caller;
  CLI::App app("The checkpoint server: stores what clients save over RDMA or TCP.", "ckptd");
  app.set_version_flag("--version", kVersion);
  DefineServing(app, flags);
  const CLI::App& token = DefineToken(app, flags.server.token_file, caller);
  app.footer(kExamples);
  try {
    app.parse(argc, argv);
    if (!token && flags.server.data_directories.empty()) throw CLI::RequiredError("--data-dir");
    if (token && caller.reads.empty() && caller.writes.empty())
      throw CLI::RequiredError("--read or --write");
  } catch (const CLI::ParseError& error) {
    if (error.get_exit_code() != 0)
      return Error(Code::kInvalidArgument, error.what(), "; see ckptd --help");
    app.exit(error);
    return std::nullopt;
  }
  if (token) flags.new_token = std::move(caller);
  return flags;
}

}  // namespace ckptd::server
