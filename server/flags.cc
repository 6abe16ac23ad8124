#include "server/flags.h"

#include <unistd.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <functional>
#include <ranges>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/limits.h"
#include "common/names.h"
#include "common/status.h"
#include "common/text.h"
#include "server/config_file.h"
#include "server/store/volumes/known_directories.h"

namespace ckptd::server {
namespace {

constexpr uint16_t kDefaultMetricsPort = 7471;
constexpr uint64_t kLeastMetadataBytes = kMiB;

constexpr char kExamples[] = R"(Examples:
  ckptd --config /etc/ckptd/ckptd.conf
  ckptd --data-dir /mnt/nvme0/ckptd
  ckptd token trainer --tokens /etc/ckptd/tokens --write team/llama --read models > trainer.token
  ckptd --data-dir /mnt/nvme0/ckptd,/mnt/nvme1/ckptd --listen 0.0.0.0:7470 \
        --tokens /etc/ckptd/tokens --tls-cert server.pem --tls-key server.key --quota team=20TiB
  ckptd --data-dir /mnt/nvme0/ckptd --listen 10.0.0.11:7470 --tokens /etc/ckptd/tokens \
        --etcd 10.0.0.1:2379,10.0.0.2:2379,10.0.0.3:2379 --replicas 2)";

template <typename T>
T Valid(const std::string& flag, absl::StatusOr<T> value) {
  if (!value.ok()) throw CLI::ValidationError(flag, std::string(value.status().message()));
  return *std::move(value);
}

uint64_t ParseSize(const std::string& flag, const std::string& text) {
  std::string digits = text;
  uint64_t bytes = 0;
  try {
    if (CLI::AsSizeValue(true)(digits).empty() && absl::SimpleAtoi(digits, &bytes) &&
        bytes <= 1024 * kMaxTensorBytes) {
      return bytes;
    }
  } catch (const CLI::ValidationError&) {  // NOLINT(bugprone-empty-catch): it names no flag.
  }
  throw CLI::ValidationError(flag, Quote(text) + " is not a size such as 512MiB or 20TB");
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
  AddFile(app, "--tls-cert", options.tls.certificate,
          "The server's certificate. With --tokens and none, it makes its own");
  AddFile(app, "--tls-key", options.tls.key, "Its private key");
  AddFile(app, "--tls-client-ca", options.tls.authority,
          "Let in only clients with a certificate from this authority");
  app.add_flag("--insecure", options.insecure,
               "With no authentication, let in other local users, and listen beyond loopback");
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

// With no port, it has `port`.
HostPort ParseAddress(const std::string& flag, absl::string_view text, uint16_t port) {
  text = absl::StripAsciiWhitespace(text);
  HostPort address = Valid(flag, ParseHostPort(text));
  if (absl::EndsWith(text, "]") || !absl::StrContains(text, ':')) address.port = port;
  return address;
}

void DefineCluster(CLI::App& app, ClusterOptions& options) {
  app.option_defaults()->group("Cluster");
  const auto endpoints = [&options](const std::string& list) {
    for (absl::string_view text : absl::StrSplit(list, ',', absl::SkipWhitespace())) {
      text = absl::StripSuffix(absl::StripAsciiWhitespace(text), "/");
      const bool plain = absl::ConsumePrefix(&text, "http://");
      if (absl::ConsumePrefix(&text, "https://") ? options.etcd_tls.authority.empty()
                                                 : plain && !options.etcd_tls.authority.empty()) {
        throw CLI::ValidationError("--etcd", "https:// needs --etcd-ca, and http:// excludes it");
      }
      options.etcd.push_back(ParseAddress("--etcd", text, 2379));
    }
    if (options.etcd.empty()) throw CLI::ValidationError("--etcd", "the host is missing");
  };
  // Options are handled in the order of their definitions, so these are known to the next.
  AddFile(app, "--etcd-ca", options.etcd_tls.authority, "Use TLS with etcd, and trust this CA");
  AddFile(app, "--etcd-cert", options.etcd_tls.certificate, "A client certificate for etcd");
  AddFile(app, "--etcd-key", options.etcd_tls.key, "Its private key");
  CLI::Option* etcd = app.add_option_function<std::string>("--etcd", endpoints,
                                                           "Be a node of the cluster in this etcd")
                          ->type_name("HOST:PORT[,...]");
  app.add_option("--replicas", options.replicas, "On how many nodes everything is kept (default 2)")
      ->type_name("N")
      ->check(CLI::Range(1U, kMaxReplicas).description(""));
  const auto prefix = [&options](const std::string& text) {
    if (text.empty()) throw CLI::ValidationError("--etcd-prefix", "it is empty");
    options.prefix = absl::StrCat(absl::StripSuffix(text, "/"), "/");
  };
  app.add_option_function<std::string>("--etcd-prefix", prefix,
                                       "Of the cluster's keys (default /ckptd/)")
      ->type_name("TEXT");
  app.add_option_function<std::string>(
         "--advertise",
         [&options](const std::string& text) {
           options.advertise = ParseAddress("--advertise", text, 0);
           if (options.advertise->host.find_first_not_of("0.:") == std::string::npos) {
             throw CLI::ValidationError("--advertise", "nobody can connect to " + Quote(text));
           }
         },
         "Where clients and other nodes find this one (default: as --listen)")
      ->type_name("HOST[:PORT]");
  app.add_option("--zone", options.zone,
                 "Such as its rack. Copies go to distinct zones where there are enough")
      ->type_name("NAME")
      ->check([](const std::string& text) {
        constexpr size_t kLongest = 128;
        return text.empty() || text.size() > kLongest || Printable(text) != text
                   ? "it must be 1 to 128 bytes of plain text"
                   : "";
      });
  AddFile(app, "--tls-peer-ca", options.peer_authority,
          "Who signed the other nodes' certificates (default: as --tls-client-ca)");
  AddTime(app, "--node-timeout", options.node_timeout,
          "After this long without a word to etcd, the node counts as down (default 10s)");
  AddTime(app, "--repair-delay", options.repair_delay,
          "How long a node may be down before its copies are made anew (default 5m)");
  AddSize(app, "--repair-rate", options.repair_bytes_per_second,
          "What this node copies in a second. 0 turns it off (default 4GiB)");
  app.add_option("--rebuild", options.rebuild,
                 "If etcd was lost: make its records anew from this many nodes' disks")
      ->type_name("N")
      ->check(CLI::Range(1, 100'000).description(""));
  for (CLI::Option* option : app.get_options()) {
    if (option->get_group() == etcd->get_group() && option != etcd) option->needs(etcd);
  }
  app.option_defaults()->group("Options");
}

void DefineRdma(CLI::App& app, RdmaSettings& settings) {
  const auto devices = [&settings](const std::string& list) {
    settings.devices = Valid("--rdma-devices", DeviceChoice::Parse(list));
    if (settings.devices.all()) throw CLI::ValidationError("--rdma-devices", "it names no device");
  };
  app.add_option_function<std::string>("--rdma-devices", devices,
                                       "Offer only these RDMA devices (default: all)")
      ->type_name("NAME[:PORT][,...]");
  app.add_option_function<int>(
         "--rdma-tos", [&settings](int tos) { settings.tos = static_cast<uint8_t>(tos); },
         "The traffic class of rdma links: 4 times the DSCP, plus 2 for ECN (default: the "
         "client's)")
      ->type_name("N")
      ->check(CLI::Range(0, 255).description(""));
}

void DefineServing(CLI::App& app, Flags& flags) {
  ServerOptions& options = flags.server;
  app.add_option("--data-dir", options.data_directories,
                 "The store's directories, one for each disk. Each must exist")
      ->type_name("DIR[,DIR...]")
      ->delimiter(',')
      ->transform(
          [](const std::string& text) { return std::string(absl::StripAsciiWhitespace(text)); });
  app.add_flag("--new-store", options.new_store,
               "Make a store in empty directories, where this host remembers one on another disk");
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
  app.add_option_function<std::string>(
         "--metrics-listen",
         [&options](const std::string& text) {
           options.metrics = ParseAddress("--metrics-listen", text, kDefaultMetricsPort);
         },
         "Serve Prometheus metrics there, to anyone (default port 7471)")
      ->type_name("HOST:PORT");
  app.add_option_function<std::string>(
         "--log-format", [&flags](const std::string& text) { flags.json_logs = text == "json"; },
         "Of the lines on standard error (default text)")
      ->check(CLI::IsMember({"text", "json"}));
  DefineAccess(app, options);
  DefineRdma(app, options.rdma);
  app.add_option(
         "--lanes", options.lanes,
         "How many links move bytes at once, each with 16 MiB (default 16, if memory allows)")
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
  CLI::Option* archive =
      app.add_option("--archive", options.archive,
                     "Copy every checkpoint to this remote of rclone's, or to this directory")
          ->type_name("REMOTE:PATH")
          ->check([](const std::string& text) {
            return text.empty() || Printable(text) != text ? "it must be a path in plain text" : "";
          });
  AddTime(app, "--archive-poll", options.archive_poll,
          "How often it checks that the archive answers, and is its own (default 5s)");
  app.get_option("--archive-poll")->needs(archive);
  AddTime(app, "--drain-timeout", flags.drain_timeout,
          "How long SIGTERM waits for saves and restores (default 25s)");
}

CLI::App& DefineToken(CLI::App& app, std::string& path, Caller& caller) {
  CLI::App& sub = *app.add_subcommand(
      "token", "Make a token, add its hash to a file, and print it. The first adds a TLS key too");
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

// What matters only to a server that is about to start.
void CheckServing(const CLI::App& app, const ServerOptions& options) {
  const std::vector<std::string>& directories = options.data_directories;
  if (directories.empty()) throw CLI::RequiredError("--data-dir");
  for (const std::string& path : directories) {
    if (std::ranges::count(directories, path) > 1)
      throw CLI::ValidationError("--data-dir", path + " is listed twice");
  }
  if (options.metadata_bytes < kLeastMetadataBytes) {
    throw CLI::ValidationError("--metadata-memory",
                               "it must be at least " + FormatBytes(kLeastMetadataBytes));
  }
  for (const CLI::Option* option : app.get_options()) {
    if (option->empty() || option->get_type_name() != "FILE") continue;
    const auto path = option->as<std::string>();
    if (access(path.c_str(), R_OK) == 0) continue;
    const int error = errno;
    if (error == ENOMEM || error == EIO || error == ESTALE) continue;  // Not the setting's fault.
    throw CLI::ValidationError(
        option->get_name(), std::string(ErrnoError(error, "cannot read " + Quote(path)).message()));
  }
}

bool Gives(const std::string& word, const std::string& flag) {
  return word == flag || word.starts_with(flag + "=");
}

// Those of the --config file, if there is one, that the command line does not override.
absl::StatusOr<std::vector<Setting>> SettingsFor(const CLI::App& app,
                                                 const std::vector<std::string>& words) {
  const auto given = [&](const std::string& flag) {
    return std::ranges::find_if(words, [&](const std::string& word) { return Gives(word, flag); });
  };
  const auto config = given("--config");
  if (config == words.end() || (*config == "--config" && config + 1 == words.end()))
    return std::vector<Setting>();
  ASSIGN_OR_RETURN(
      std::vector<Setting> settings,
      ReadConfigFile(*config == "--config" ? config[1] : config->substr(config->find('=') + 1)));
  for (const Setting& one : settings) {
    const std::string name = one.flag.substr(2);
    if (app.get_option_no_throw(one.flag) == nullptr || name == "config" || name == "help" ||
        name == "version") {
      return Error(Code::kInvalidArgument, one.place, ": there is no setting ", Quote(name),
                   "; ckptd --help lists them");
    }
    if (name == "new-store") {
      return Error(Code::kInvalidArgument, one.place,
                   ": new-store is for one start; give --new-store on the command line");
    }
    if (&*std::ranges::find(settings, one.flag, &Setting::flag) != &one && name != "quota" &&
        name != "data-dir") {
      return Error(Code::kInvalidArgument, one.place, ": ", name, " is set twice");
    }
  }
  std::erase_if(settings, [&](const Setting& one) { return given(one.flag) != words.end(); });
  return settings;
}

// Where the setting is that the message names first.
std::string PlaceOf(const std::string& message, const std::vector<Setting>& settings) {
  const size_t start = std::min(message.find("--"), message.size());
  const std::string flag = message.substr(start, message.find_first_of(" :", start) - start);
  std::string place;
  for (const Setting& one : settings) {
    if (one.flag != flag) continue;
    for (const absl::string_view value : absl::StrSplit(one.value, ',', absl::SkipWhitespace())) {
      if (place.empty() || absl::StrContains(message, absl::StripAsciiWhitespace(value)))
        place = one.place + ": ";
    }
  }
  return place;
}

}  // namespace

absl::StatusOr<std::optional<Flags>> ParseFlags(int argc, char** argv) {
  Flags flags;
  flags.server.state_directory = DefaultStateDirectory();
  Caller caller;
  CLI::App app("The checkpoint server: stores what clients save over RDMA or TCP.", "ckptd");
  app.set_version_flag("--version", kVersion);
  std::string config;
  AddFile(app, "--config", config,
          "Has lines of NAME = VALUE, for these flags. The command line comes first");
  DefineServing(app, flags);
  DefineCluster(app, flags.server.cluster);
  // The library passes these, so the help leaves them out.
  app.add_option("--folder", flags.folder)->group("");
  app.add_flag("--create-folder", flags.create_folder)->group("");
  const CLI::App& token = DefineToken(app, flags.server.token_file, caller);
  app.footer(kExamples);
  std::vector<std::string> words(argv + 1, argv + argc);
  ASSIGN_OR_RETURN(const std::vector<Setting> settings, SettingsFor(app, words));
  std::ranges::reverse(words);  // CLI11 takes them from the end.
  for (const Setting& one : settings | std::views::reverse)
    words.push_back(one.flag + "=" + one.value);
  try {
    app.parse(words);
    if (!token && flags.folder.empty()) CheckServing(app, flags.server);
    if (token && caller.reads.empty() && caller.writes.empty())
      throw CLI::RequiredError("--read or --write");
  } catch (const CLI::ParseError& error) {
    if (error.get_exit_code() != 0)
      return Error(Code::kInvalidArgument, PlaceOf(error.what(), settings), error.what(),
                   "; see ckptd --help");
    app.exit(error);
    return std::nullopt;
  }
  if (token) flags.new_token = std::move(caller);
  return flags;
}

}  // namespace ckptd::server
