// ckpt's command line: parsing it, printing the result, and the exit status.

#include <CLI/CLI.hpp>
#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/time.h"
#include "client/cli/command.h"
#include "client/cli/failures.h"
#include "client/cli/launch.h"
#include "client/control/folder.h"
#include "client/formats/floats.h"
#include "client/transport/routes.h"
#include "common/names.h"
#include "common/status.h"
#include "common/text.h"

namespace ckptd::cli {
namespace {

constexpr char kFooter[] =
    R"(URL is ckpt://HOST[:PORT]/RUN[@STEP]. With no step it means the latest, and for push the next.
For a cluster, name any of its nodes, or several with commas between.
URL may also be FOLDER[@STEP], where FOLDER starts with /, ./, ../ or ~. That needs no server.

Examples:
  ckpt doctor ckpt://store
  ckpt push ./gpt2 ckpt://store/models/gpt2
  ckpt ls ckpt://store/models/gpt2
  ckpt pull ckpt://store/models/gpt2@0 ./gpt2-copy
  ckpt bench ckpt://store --transport rdma --size 8GiB

Exit status: 0 done, 1 failed, 2 usage, 3 no such checkpoint, 4 temporary (try again).)";

struct Command {
  const char* name;
  Output (*run)(const Arguments&);
  const char* summary;
  const char* example;
};

// As they were typed. Only cp has a second.
struct TypedUrls {
  std::string first;
  std::string second;
};

constexpr auto kCommands = std::to_array<Command>({
    {"push", Push, "Store a safetensors file or a model folder", "./gpt2 ckpt://store/gpt2"},
    {"pull", Pull, "Write a checkpoint to a new or empty folder", "ckpt://store/gpt2 ./gpt2"},
    {"cp", Copy, "Copy a checkpoint or a run to another server or folder",
     "ckpt://store/llama ./backup --all"},
    {"ls", List, "List a run's checkpoints, or a server's runs", "ckpt://store/llama"},
    {"show", Show, "List a checkpoint's tensors and blobs", "ckpt://store/llama@100"},
    {"verify", Verify, "Have the server read and check every byte", "ckpt://store/llama@100"},
    {"rm", Remove, "Remove a checkpoint, or all of a run", "ckpt://store/llama@100"},
    {"rewind", Rewind, "Remove a run's later steps, all or none", "ckpt://store/llama@100"},
    {"pin", Pin, "Protect a checkpoint from retention and removal", "ckpt://store/llama@100"},
    {"unpin", Unpin, "Take a pin away", "ckpt://store/llama@100"},
    {"doctor", Doctor, "Check this host and a store, and say which path a save will take",
     "ckpt://store"},
    {"disks", Disks, "List, add, retire or forget a server's disks",
     "ckpt://store --add /mnt/nvme2/ckptd"},
    {"drain", Drain, "Have a cluster move its copies off a node", "ckpt://store 10.0.0.13:7470"},
    {"forget", Forget, "Take a drained, stopped node out of its cluster",
     "ckpt://store 10.0.0.13:7470"},
    {"replicas", Replicas, "Change how many copies a cluster keeps", "ckpt://store 2"},
    {"bench", Bench, "Measure the link, the disks, and saves and restores",
     "ckpt://store --size 8GiB"},
    {"suspend", Suspend, "Make a process give up its GPUs, until it is resumed",
     "4711 ckpt://store/replicas/7"},
    {"resume", Resume, "Give a suspended process its GPUs back", "4711"},
});

absl::Duration ParseTimeout(const char* flag, const std::string& text) {
  const absl::StatusOr<absl::Duration> timeout = ParseTime(text);
  if (timeout.ok()) return *timeout;
  throw Failure(ckpt::Code::kInvalidArgument, absl::StrCat(flag, ": ", timeout.status().message()));
}

void DefineForProcess(CLI::App& sub, const Command& command, Arguments& arguments,
                      std::string& url) {
  sub.add_option("PID", arguments.pid, "The process")
      ->required()
      ->check(CLI::Range(1, INT32_MAX).description(""));
  if (command.run == Resume) {
    sub.add_option("URL", url, "Where its GPU memory was stored (default: as it remembers)");
    sub.add_flag("--keep", arguments.keep,
                 "Leave the checkpoint pinned, for copies of the process");
    return;
  }
  sub.add_option(
      "URL", url,
      "Where to store its GPU memory, and that of its descendants. It needs ckpt run, or "
      "driver 615 (default: its own host memory)");
  sub.add_option_function<std::string>(
      "--lock-timeout",
      [&](const std::string& text) {
        arguments.lock_timeout = ParseTimeout("--lock-timeout", text);
      },
      "How long to wait for its work on the GPU (default 10s)");
}

void DefinePull(CLI::App& sub, Arguments& arguments) {
  client::Wanted& wanted = arguments.wanted;
  sub.add_option("DIR", arguments.path, "Where to write")->required();
  sub.add_option("--select", wanted.select,
                 "Only this part, such as model, and without its prefix");
  CLI::Option* none = sub.add_flag("--no-tensors", wanted.no_tensors, "Only the other files");
  sub.add_option("--dtype", wanted.dtype, "Convert floating-point tensors to bf16, f16 or f32")
      ->excludes(none)
      ->transform([](const std::string& text) {
        std::string dtype = client::ParseFloatType(text);
        if (dtype.empty()) throw CLI::ValidationError(Quote(text) + " is not bf16, f16 or f32");
        return dtype;
      });
}

void AddFileOption(CLI::App& app, const std::string& flag, std::string& path,
                   const std::string& help) {
  // An unset variable in a script must not turn TLS off.
  app.add_option(flag, path, help)->type_name("FILE")->check([](const std::string& text) {
    return text.empty() ? "the path is empty" : "";
  });
}

void DefineCopy(CLI::App& sub, Arguments& arguments, TypedUrls& urls) {
  sub.add_option("SOURCE", urls.first, "A URL or a folder. With no step, its latest")->required();
  sub.add_option("DESTINATION", urls.second, "A URL or a folder. With no step, the source's")
      ->required();
  sub.add_flag("--all", arguments.all, "Every checkpoint of the run");
  sub.add_flag("--overwrite", arguments.overwrite,
               "Replace the destination's latest step if it differs");
  const auto add_side = [&](const char* prefix, client::CredentialFiles& files, const char* side) {
    const auto add = [&](const char* flag, std::string& path) {
      AddFileOption(sub, absl::StrCat(prefix, flag), path,
                    absl::StrCat("As --", flag, ", for the ", side, " alone"));
    };
    add("token-file", files.token);
    add("tls-ca", files.tls.authority);
    add("tls-cert", files.tls.certificate);
    add("tls-key", files.tls.key);
  };
  add_side("--from-", arguments.from_credentials, "source");
  add_side("--to-", arguments.to_credentials, "destination");
}

void DefineRemove(CLI::App& sub, Arguments& arguments) {
  sub.add_flag("--all", arguments.all, "Every checkpoint of the run");
  const auto take_id = [&arguments](const std::string& text) {
    arguments.id = Id::FromHex(absl::AsciiStrToLower(absl::StripAsciiWhitespace(text)));
    if (!arguments.id) throw CLI::ValidationError("--id", Quote(text) + " is not 32 hex digits");
  };
  sub.add_option_function<std::string>("--id", take_id,
                                       "The checkpoint with this id. The URL need not name its run")
      ->type_name("ID");
}

void DefineDisks(CLI::App& sub, Arguments& arguments) {
  const auto add = [&](const char* flag, std::string& path, const char* help) {
    return sub.add_option(flag, path, help)->type_name("DIR")->check([](const std::string& text) {
      return text.empty() ? "the path is empty" : "";
    });
  };
  CLI::Option* adding =
      add("--add", arguments.add_disk, "Use this empty directory of the server too");
  CLI::Option* retiring = add("--retire", arguments.retire_disk,
                              "Move all that it has to the others, and wait for that");
  retiring->excludes(adding);
  add("--forget", arguments.forget_disk, "Its disk is lost, with all that it had")
      ->excludes(adding, retiring);
}

void Define(CLI::App& app, const Command& command, Arguments& arguments, TypedUrls& urls) {
  CLI::App& sub = *app.add_subcommand(command.name, command.summary);
  sub.footer(absl::StrCat("Example:\n  ckpt ", command.name, " ", command.example,
                          "\n\nEvery command also takes the options of ckpt --help."));
  if (command.run == Suspend || command.run == Resume) {
    return DefineForProcess(sub, command, arguments, urls.first);
  }
  if (command.run == Copy) return DefineCopy(sub, arguments, urls);
  if (command.run == Push) {
    sub.add_option("PATH", arguments.path, "A safetensors file or a model folder")->required();
    sub.add_flag("--overwrite", arguments.overwrite, "Replace the step if it exists");
    sub.add_flag("--follow-links", arguments.follow_links,
                 "Store any file that a link outside the folder points to, not only weights");
    sub.add_flag("!--full", arguments.run.incremental, "Send even what the latest checkpoint has");
    sub.add_option("--compression", arguments.run.compression,
                   "Whether to compress, which loses nothing (default auto: where it is faster)")
        ->check(CLI::IsMember({"auto", "on", "off"}));
    sub.add_option("--keep-last", arguments.run.keep_last, "Then keep only this many checkpoints")
        ->check(CLI::Range(int64_t{0}, INT64_MAX).description(""));
  }
  sub.add_option("URL", urls.first, "ckpt://HOST[:PORT]/RUN[@STEP], or FOLDER[@STEP]")
      ->required(command.run != Doctor);
  if (command.run == Doctor) {
    sub.add_option("--only", arguments.only, "Just that part, and no trial transfers")
        ->check(CLI::IsMember({"host", "store"}));
  }
  if (command.run == Disks) DefineDisks(sub, arguments);
  if (command.run == Pull) DefinePull(sub, arguments);
  if (command.run == Remove) DefineRemove(sub, arguments);
  if (command.run == Drain || command.run == Forget) {
    sub.add_option("NODE", arguments.node, "Its address, or the start of its id")->required();
  }
  if (command.run == Drain) sub.add_flag("--undo", arguments.undo, "Let it take copies again");
  if (command.run == Replicas) {
    sub.add_option("N", arguments.replicas, "How many")
        ->required()
        ->check(CLI::Range(1U, kMaxReplicas).description(""));
  }
  if (command.run == Bench) {
    const auto add_size = [&](const char* flag, uint64_t& size, const char* help) {
      sub.add_option(flag, size, help)
          ->transform(CLI::AsSizeValue(true).description(""))
          ->check(CLI::Range(uint64_t{1}, kMaxTensorBytes).description(""))
          ->type_name("SIZE");
    };
    add_size("--size", arguments.size, "How much to save, such as 512MiB (default 1GiB)");
    add_size("--tensor-size", arguments.tensor_size, "Of each tensor (default 32MiB)");
    sub.add_option("--memory", arguments.memory,
                   "Where the bytes are (default: a GPU if there is one)")
        ->check(CLI::IsMember({"gpu", "host"}));
    sub.add_option("--only", arguments.only, "Just one of the three measurements")
        ->check(CLI::IsMember({"link", "disks", "store"}));
    sub.add_option("--repeat", arguments.repeat, "How often (default 3)")
        ->check(CLI::Range(1, 1000));
  }
}

void MustBeTypedRight(const absl::Status& status) {
  if (!status.ok()) throw Failure(ckpt::Code::kInvalidArgument, std::string(status.message()));
}

Url MustBeUrl(const std::string& text) {
  absl::StatusOr<Url> parsed = ParseUrl(text);
  MustBeTypedRight(parsed.status());
  return *std::move(parsed);
}

// For the commands that examine a server, and make runs of their own on it.
void AddressServerOf(client::Folder& folder, bool create, Arguments& arguments) {
  const HostPort server =
      Internally(folder.Reach(create, absl::FromChrono(arguments.run.timeout), {}));
  arguments.url = {{server}, kFolderRun, arguments.url.step};
  for (const char* variable : {"CKPT_TOKEN_FILE", "CKPT_TLS_CA", "CKPT_TLS_CERT", "CKPT_TLS_KEY"})
    unsetenv(variable);
}

int Main(int argc, char** argv) {
  Arguments arguments;
  TypedUrls urls;
  std::string timeout;
  CLI::App app("Stores and fetches checkpoints on a ckptd server.", "ckpt");
  app.fallthrough();
  app.require_subcommand(0, 1);
  app.footer(kFooter);
  app.set_version_flag("--version", ckpt_version());
  app.add_option("--transport", arguments.run.transport,
                 "auto, rdma, shm, tcp or gds. One given by name never falls back")
      ->capture_default_str();
  app.add_option("--timeout", timeout,
                 "How long anything may go without progress (default 60s, and 15s for doctor)");
  AddFileOption(app, "--token-file", arguments.run.token_file,
                "Has the token (or CKPT_TOKEN_FILE)");
  AddFileOption(app, "--tls-ca", arguments.run.tls_ca,
                "Use TLS, and trust this CA (or CKPT_TLS_CA)");
  AddFileOption(app, "--tls-cert", arguments.run.tls_cert,
                "A client certificate (or CKPT_TLS_CERT)");
  AddFileOption(app, "--tls-key", arguments.run.tls_key, "Its private key (or CKPT_TLS_KEY)");
  app.add_flag("--json", arguments.json, "Print one JSON object, for failures too");
  for (const Command& command : kCommands) Define(app, command, arguments, urls);
  app.add_subcommand("run", "Start a program so that it can be suspended to a store")
      ->footer("Example:\n  ckpt run -- python serve.py")
      ->add_option("COMMAND", "The program and its arguments")
      ->required();
  if (const std::span words(argv + 1, argc - 1); WantsToRun(words)) return BecomeProgram(words);
  if (argc > 1 &&
      (argv[1] == std::string_view("import") || argv[1] == std::string_view("export"))) {
    throw Failure(ckpt::Code::kInvalidArgument,
                  absl::StrCat("that needs PyTorch; run python -m ckptd ", argv[1]));
  }
  try {
    app.parse(argc, argv);
    if (app.get_subcommands().empty()) throw CLI::RequiredError("A command");
  } catch (const CLI::ParseError& error) {
    if (error.get_exit_code() == 0) return app.exit(error);
    throw Failure(ckpt::Code::kInvalidArgument, absl::StrCat(error.what(), "; see ckpt --help"));
  }

  if (app.got_subcommand("run"))
    throw Failure(ckpt::Code::kInvalidArgument, "run takes no options; see ckpt run --help");
  const Command& command =
      *std::ranges::find(kCommands, app.get_subcommands()[0]->get_name(), &Command::name);
  if (command.run == Copy || app.get_subcommands()[0]->count("URL") > 0) {
    arguments.url = MustBeUrl(urls.first);
  }
  if (command.run == Copy) arguments.destination = MustBeUrl(urls.second);
  MustBeTypedRight(client::CheckTransportName(arguments.run.transport));
  if (app.count("--timeout") == 0) timeout = command.run == Doctor ? "15s" : "60s";
  arguments.run.timeout = absl::ToChronoMilliseconds(ParseTimeout("--timeout", timeout));

  ReportFatalErrors(arguments.json);
  CheckRoomToConnect();
  std::signal(SIGXFSZ, SIG_IGN);
  std::optional<client::Folder> folder;
  if (!arguments.url.folder.empty() && (command.run == Bench || command.run == Doctor))
    AddressServerOf(folder.emplace(arguments.url.folder), command.run == Bench, arguments);
  const Output output = command.run(arguments);
  if (absl::PrintF("%s", arguments.json ? JsonLine(output.json) : output.text) >= 0 &&
      std::fflush(stdout) == 0) {
    return output.exit_status;
  }
  const absl::Status unwritten = ErrnoError(errno, "done, but cannot write to standard output");
  return ReportFailure(false, ckpt::Code::kFailed, std::string(unwritten.message()));
}

}  // namespace
}  // namespace ckptd::cli

// NOLINTNEXTLINE(bugprone-exception-escape): by a branch of nlohmann::json that is never taken.
int main(int argc, char** argv) {
  // Known before the parse, so that a usage error is JSON too.
  const bool json = std::count(argv, argv + argc, std::string_view("--json")) > 0;
  try {
    return ckptd::cli::Main(argc, argv);
  } catch (const std::exception&) {
    return ckptd::cli::ReportException(json);
  }
}
