#include "serving/server/repository/version_policy.h"

#include <cstdint>

#include "absl/strings/match.h"
#include "base/quote.h"
#include "base/status.h"
#include "google/protobuf/io/tokenizer.h"
#include "google/protobuf/io/zero_copy_stream_impl_lite.h"
#include "google/protobuf/text_format.h"
#include "model_config.pb.h"

namespace reckv::serving {
namespace {

using google::protobuf::io::Tokenizer;

constexpr std::string_view kPolicyField = "version_policy";
constexpr const char* kPolicyExample =
    "write one such as version_policy { latest { num_versions: 2 } }, { specific { versions: [1, "
    "3] } } or { all {} }";

// Whether a name can only be meant for a policy. Triton's other fields have no such name.
bool IsPolicyWord(const std::string& name) {
  return absl::StartsWithIgnoreCase(name, "version") || name == "latest" || name == "specific" ||
         name == "all";
}

Status AtLine(int index, const Status& status) {
  return status.At(Formatted("line %d", index + 1));
}

// Keeps the first error.
struct SyntaxErrors : google::protobuf::io::ErrorCollector {
#if GOOGLE_PROTOBUF_VERSION >= 4022000
  void RecordError(int line, int /*column*/, absl::string_view message) override {
#else
  void AddError(int line, int /*column*/, const std::string& message) override {
#endif
    const std::string_view cause(message.data(), message.find_last_not_of('.') + 1);
    if (first.ok()) first = AtLine(line, InvalidArgument("%s; %s", std::string(cause), remedy));
  }

  explicit SyntaxErrors(const char* remedy_of_any) : remedy(remedy_of_any) {}

  const char* remedy;
  Status first;
};

// Follows the brackets, and refuses a symbol that the text format has no place for.
Status ReadSymbol(char symbol, const Tokenizer::Token& previous, std::string& closers) {
  constexpr std::string_view kOpeners = "{[<";
  constexpr std::string_view kClosers = "}]>";
  if (symbol == ':' && previous.type != Tokenizer::TYPE_IDENTIFIER)
    return InvalidArgument("a colon follows %s; put a field's bare name there",
                           Quote(previous.text));
  if (const size_t kind = kOpeners.find(symbol); kind != std::string_view::npos) {
    closers += kClosers[kind];
  } else if (closers.ends_with(symbol)) {
    closers.pop_back();
  } else if (std::string_view(":,;-").find(symbol) == std::string_view::npos) {
    return InvalidArgument("%s is out of place; check the brackets, and start a comment with #",
                           Quote({&symbol, 1}));
  }
  return {};
}

Status StrayPolicyWord(const std::string& word, const std::string& field) {
  if (word == kPolicyField)
    return InvalidArgument("version_policy is inside %s; close that before it", field);
  return InvalidArgument("unknown field %s; did you mean version_policy { ... }?", Quote(field));
}

// Gives the text of the policy's field alone, on the lines that it had. protobuf's parser could be
// told to skip unknown fields instead, but it would skip a misspelt policy too, and it fails on the
// lists that most configs have, such as `input [{...}]`.
Result<std::string> PolicyText(std::string_view config) {
  google::protobuf::io::ArrayInputStream input(config.data(), static_cast<int>(config.size()));
  SyntaxErrors errors("write it in protobuf's text format");
  Tokenizer tokens(&input, &errors);
  tokens.set_comment_style(Tokenizer::SH_COMMENT_STYLE);
  tokens.set_allow_f_after_float(true);

  std::string text;
  std::string field;
  std::string closers;
  for (int line = 0; tokens.Next() && errors.first.ok();) {
    const Tokenizer::Token& token = tokens.current();
    if (token.type == Tokenizer::TYPE_SYMBOL)
      RECKV_RETURN_IF_ERROR(
          AtLine(token.line, ReadSymbol(token.text[0], tokens.previous(), closers)));
    const bool is_name = token.type == Tokenizer::TYPE_IDENTIFIER;
    if (is_name && closers.empty()) field = token.text;
    if (field.empty())
      return AtLine(token.line, InvalidArgument("it starts with %s; write it in protobuf's text "
                                                "format",
                                                Quote(token.text)));
    if (field != kPolicyField) {
      if (is_name && IsPolicyWord(token.text))
        return AtLine(token.line, StrayPolicyWord(token.text, field));
      continue;
    }
    for (; line < token.line; ++line) text += '\n';
    text += token.text + ' ';
  }
  RECKV_RETURN_IF_ERROR(errors.first);
  if (closers.empty()) return text;
  return InvalidArgument("the file ends inside %s; close that with '%c'", field, closers.back());
}

}  // namespace

Result<VersionPolicy> ParseVersionPolicy(std::string_view config) {
  RECKV_ASSIGN_OR_RETURN(const std::string text, PolicyText(config));
  SyntaxErrors errors(kPolicyExample);
  google::protobuf::TextFormat::Parser parser;
  parser.RecordErrorsTo(&errors);
  pbtxt::ModelConfig parsed;
  if (!parser.ParseFromString(text, &parsed)) return errors.first;
  if (!parsed.has_version_policy()) return VersionPolicy();

  const pbtxt::ModelConfig::VersionPolicy& given = parsed.version_policy();
  VersionPolicy policy = {.most = given.latest().num_versions()};
  for (const uint64_t version : given.specific().versions())
    policy.only.insert(std::to_string(version));
  if (given.has_all() || !policy.only.empty()) policy.most = SIZE_MAX;
  if (policy.most > 0) return policy;
  return InvalidArgument("version_policy chooses no version; %s", kPolicyExample);
}

}  // namespace reckv::serving
