// `reckv score`: flags, then one answer for each line.
#include <optional>
#include <string>

#include "answer_json.h"
#include "base/status.h"
#include "cli/files.h"
#include "cli/flags.h"
#include "cli/line_reader.h"
#include "cli/option_flags.h"
#include "cli/overwrites.h"
#include "ranking_keys.h"
#include "scorer.h"
#include "subcommands.h"

namespace reckv::tools {
namespace {

constexpr std::string_view kBlanks = " \t\r";

Result<Scorer> OpenScorer(const std::string& model_dir, const Options& options,
                          const RankingOptions& ranking_defaults, bool no_cache) {
  // Model::Load leaves the cache's options unchecked, and may take long.
  RECKV_RETURN_IF_ERROR(options.Validate());
  RECKV_ASSIGN_OR_RETURN(Model model, Model::Load(model_dir, options, ranking_defaults));
  if (no_cache) return Scorer{options, std::move(model), std::nullopt};
  RECKV_ASSIGN_OR_RETURN(KvCache cache, KvCache::Open(options, model.kv_layout()));
  return Scorer{options, std::move(model), std::move(cache)};
}

Status TooLong() {
  return InvalidArgument(
      "the line is over the limit of %d MiB; split the batch, or put each request on its own line",
      kMaxLineMiB);
}

// Follows JSON that is spread over lines, as a pretty-printer leaves it, so that it gets one error
// and not one for each line. A line that was merely cut short must not hide the requests after it.
class SpreadJson {
 public:
  // Takes a line that got an error, and says whether it begins such a value.
  bool StartsAt(std::string_view line) {
    const bool spread = IsOneOf(line.front(), " \t{[") && IsOneOf(LastOf(line), "{[,");
    depth_ = spread ? DepthAfter(line) : 0;
    in_list_ = FirstOf(line) == '[' && LastOf(line) == '[' && depth_ == 1;
    after_comma_ = false;
    return depth_ > 0;
  }

  // Whether the line belongs to the value that was begun. A request holds no object, so a line that
  // opens a bracket is the next request, unless it is an element of a batch that began with a bare
  // [.
  bool GoesOnAt(std::string_view line) {
    if (depth_ <= 0) return false;
    const bool element =
        in_list_ && depth_ == 1 && FirstOf(line) == '{' && (after_comma_ || LastOf(line) != '}');
    const bool inside = element || IsOneOf(FirstOf(line), "\"}],-0123456789");
    depth_ = inside ? depth_ + DepthAfter(line) : 0;
    after_comma_ = LastOf(line) == ',';
    return inside;
  }

 private:
  static bool IsOneOf(char letter, std::string_view set) {
    return set.find(letter) != std::string_view::npos;
  }
  static char FirstOf(std::string_view line) { return line[line.find_first_not_of(kBlanks)]; }
  static char LastOf(std::string_view line) { return line[line.find_last_not_of(kBlanks)]; }

  // Counts the brackets that open, less those that close, outside strings.
  static int64_t DepthAfter(std::string_view line) {
    int64_t depth = 0;
    bool quoted = false;
    for (size_t i = 0; i < line.size(); i += line[i] == '\\' ? 2 : 1) {
      quoted ^= line[i] == '"';
      if (!quoted) depth += IsOneOf(line[i], "{[") - IsOneOf(line[i], "}]");
    }
    return depth;
  }

  int64_t depth_ = 0;
  bool in_list_ = false;
  bool after_comma_ = false;
};

// A line's error goes to its answer, and the stream goes on. The result repeats the first error, or
// the first that was no fault of the input.
Status AnswerAll(cli::LineReader& input, Scorer& scorer) {
  Status worst;
  size_t errors = 0;
  SpreadJson spread;
  while (true) {
    RECKV_ASSIGN_OR_RETURN(const std::optional<cli::LineReader::Line> line, input.Next());
    if (!line) break;
    if (!line->too_long && line->text.find_first_not_of(kBlanks) == std::string::npos) continue;
    if (!line->too_long && spread.GoesOnAt(line->text)) continue;

    Result<std::string> answer = line->too_long ? TooLong() : scorer.AnswerLine(line->text);
    if (!answer.ok() && !line->too_long && spread.StartsAt(line->text)) {
      answer = InvalidArgument(
          "the JSON goes on past the end of the line, as if pretty-printed; put each request or "
          "batch on one line, as with: jq -c . FILE");
    }
    if (!answer.ok()) {
      const Status error = answer.status().At("line " + std::to_string(line->number));
      const bool first_failure =
          error.code() == StatusCode::kUnavailable && worst.code() != StatusCode::kUnavailable;
      if (++errors == 1 || first_failure) worst = error;
      answer = ErrorJson(error);
    }
    *answer += '\n';
    RECKV_RETURN_IF_ERROR(cli::WriteOutput(cli::kStandardStream, *answer));
  }
  return errors > 1 ? worst.At(std::to_string(errors) + " lines got errors, among them") : worst;
}

}  // namespace

Status Score(cli::Arguments arguments) {
  std::string model_dir;
  std::string input_path = cli::kStandardStream;
  bool no_cache = false;
  RankingOptions ranking_defaults;
  cli::OptionFlags option_flags;
  cli::Command command{
      "reckv score",
      "Answers each line of JSON with one line. A request looks like\n"
      R"(  {"user": 7, "items": [10, 11], "actions": [1, 0], "candidates": [5, 6]})"
      "\n",
      {{"FILE", "TEXT", "JSON Lines to read [stdin]", cli::StoreText(input_path)},
       {"--model-dir", "DIR", "A folder with config.json and model.safetensors; required",
        cli::StoreText(model_dir)},
       {"--no-cache", "", "Open no cache, and compute every history", cli::StoreSwitch(no_cache)}}};
  AddRankingFlags(ranking_defaults, command);
  option_flags.AddTo(command);
  const Result<bool> go_on = cli::ParseFlags(command, arguments);
  if (!go_on.ok() || !*go_on) return go_on.status();
  if (model_dir.empty()) {
    return InvalidArgument(
        "--model-dir is missing; name a folder with config.json and its weights");
  }

  RECKV_ASSIGN_OR_RETURN(const cli::ChosenOptions chosen, option_flags.Resolve());
  RECKV_RETURN_IF_ERROR(cli::CheckOutput(cli::kStandardStream));
  std::vector<cli::NamedPath> inputs = cli::FilesBehind(model_dir, chosen);
  inputs.push_back({"the input", input_path});
  const cli::NamedPath output = {"stdout", cli::kStandardStream};
  RECKV_RETURN_IF_ERROR(cli::CheckOverwrites({&output, 1}, inputs));
  RECKV_ASSIGN_OR_RETURN(auto input, cli::LineReader::Open(input_path, kMaxLineMiB << 20));
  RECKV_ASSIGN_OR_RETURN(Scorer scorer,
                         OpenScorer(model_dir, chosen.options, ranking_defaults, no_cache));
  cli::StartLog(chosen.options);
  const Model& model = scorer.model;
  cli::Log("scoring on " + model.device() + (no_cache ? " with no cache" : "") +
           (model.device() == "cpu" ? ", in " + std::string(model.cpu_math()) : ""));

  Status answered = AnswerAll(input, scorer);
  // Every answer is out, and right. A failing disk only makes the next start colder.
  if (const Status flushed = no_cache ? Status() : scorer.cache->Flush(); !flushed.ok()) {
    cli::Log("the final flush: " + flushed.message(), LogLevel::kWarning);
  }
  return answered;
}

}  // namespace reckv::tools
