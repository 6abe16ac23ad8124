// bench: saves and restores random host memory, under a run name of its own that it then removes.

#include <algorithm>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "client/cli/command.h"
#include "client/cli/progress_bar.h"
#include "common/box.h"
#include "common/digest.h"
#include "common/id.h"
#include "common/limits.h"
#include "common/pages.h"
#include "common/random_words.h"
#include "common/text.h"

namespace ckptd::cli {
namespace {

constexpr uint64_t kTensorBytes = 32 * kMiB;

Fields Spread(std::vector<double> rates) {
  std::ranges::sort(rates);
  const double median = (rates[(rates.size() - 1) / 2] + rates[rates.size() / 2]) / 2;
  return {{"median", median}, {"min", rates.front()}, {"max", rates.back()}};
}

std::string Line(const char* what, const Fields& spread) {
  return absl::StrFormat("%-14s%.3g GB/s (%.3g to %.3g)\n", what, spread["median"].get<double>(),
                         spread["min"].get<double>(), spread["max"].get<double>());
}

}  // namespace

Output Bench(const Arguments& arguments) {
  if (arguments.url.step) throw Failure(ckpt::Code::kInvalidArgument, "bench takes no step");
  Arguments scratch = arguments;
  absl::StrAppend(&scratch.url.run, scratch.url.run.empty() ? "" : "/", "bench-",
                  Id::Random().Hex().substr(0, 12));
  ckpt::Run run = OpenRun(scratch);
  const absl::Cleanup remove = [&run] { run.RemoveAll(); };

  const Pages memory = Must(Pages::Allocate(RoundUp(arguments.size, sizeof(uint64_t))));
  const std::span words(reinterpret_cast<uint64_t*>(memory.bytes().data()),
                        memory.bytes().size() / sizeof(uint64_t));
  ckpt::State state;
  for (uint64_t at = 0; at < memory.bytes().size(); at += kTensorBytes) {
    const auto length = static_cast<int64_t>(std::min(kTensorBytes, memory.bytes().size() - at));
    state.Add(absl::StrCat("tensor.", at / kTensorBytes),
              {.data = &memory.bytes()[at], .dtype = ckpt::DType::kU8, .shape = {length}});
  }

  const ProgressBar bar("bench");  // Also between the transfers.
  std::vector<double> saves;
  std::vector<double> restores;
  ckpt::Report report;
  for (int step = 0; step < arguments.repeat; ++step) {
    const uint64_t seed = Hash(Id::Random().Bytes()).low;
    for (size_t i = 0; i < words.size(); ++i) words[i] = RandomWord(seed, i);
    report = Must(Must(run.StartSave(step, state, {.progress = bar.callback()})).WaitDurable());
    saves.push_back(GigabytesPerSecond(report.bytes, report.seconds));

    std::ranges::fill(words, 0);
    report = Must(Must(run.Find(step)).Restore(state, {.progress = bar.callback()}));
    restores.push_back(GigabytesPerSecond(report.bytes, report.seconds));
    for (size_t i = 0; i < words.size(); ++i) {
      if (words[i] != RandomWord(seed, i))
        throw Failure(ckpt::Code::kCorrupt, "the restore is wrong");
    }
    Must(run.Remove(step));
  }

  Output output{.json = {{"bytes", report.bytes},
                         {"repeat", arguments.repeat},
                         {"transport", report.transport},
                         {"bytes_staged", report.bytes_staged},
                         {"fallback", report.fallback},
                         {"save_gb_per_s", Spread(saves)},
                         {"restore_gb_per_s", Spread(restores)}}};
  output.text = absl::StrCat(FormatBytes(report.bytes), " of host memory over ", report.transport,
                             report.fallback.empty() ? "" : " (" + Printable(report.fallback) + ")",
                             ", median of ", arguments.repeat, "\n",
                             Line("durable save", output.json["save_gb_per_s"]),
                             Line("restore", output.json["restore_gb_per_s"]));
  return output;
}

}  // namespace ckptd::cli
