// Built from yaml-cpp's events, since YAML::Load sets no useful limit on depth and lets an alias
// contain itself.
#include "base/config/yaml_tree.h"

#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/exceptions.h>
#include <yaml-cpp/mark.h>
#include <yaml-cpp/parser.h>

#include <algorithm>
#include <map>
#include <sstream>
#include <utility>

#include "base/status.h"

namespace reckv {
namespace {

using Kind = YamlNode::Kind;
using NodePtr = std::shared_ptr<const YamlNode>;

// Refuses by throwing, which is the only way to stop the parser.
class TreeBuilder final : public YAML::EventHandler {
 public:
  const NodePtr& root() const { return root_; }

  void OnDocumentStart(const YAML::Mark& /*mark*/) override {}
  void OnDocumentEnd() override {}
  void OnNull(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    Open(Kind::kNull, mark, anchor);
    Close();
  }
  void OnScalar(const YAML::Mark& mark, const std::string& /*tag*/, YAML::anchor_t anchor,
                const std::string& value) override {
    Open(Kind::kScalar, mark, anchor);
    open_.back().first.text = value;
    Close();
  }
  void OnAlias(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    const auto found = anchors_.find(anchor);
    if (found == anchors_.end()) throw YAML::ParserException(mark, "an alias contains itself");
    Attach(found->second);
  }
  void OnSequenceStart(const YAML::Mark& mark, const std::string& /*tag*/, YAML::anchor_t anchor,
                       YAML::EmitterStyle::value /*style*/) override {
    Open(Kind::kList, mark, anchor);
  }
  void OnSequenceEnd() override { Close(); }
  void OnMapStart(const YAML::Mark& mark, const std::string& /*tag*/, YAML::anchor_t anchor,
                  YAML::EmitterStyle::value /*style*/) override {
    Open(Kind::kMap, mark, anchor);
  }
  void OnMapEnd() override { Close(); }

 private:
  void Open(Kind kind, const YAML::Mark& mark, YAML::anchor_t anchor) {
    if (open_.size() == kMaxYamlDepth) {
      throw YAML::ParserException(
          mark, absl::StrFormat("nested deeper than the limit of %d levels", kMaxYamlDepth));
    }
    open_.emplace_back(YamlNode{kind, mark.line + 1}, anchor);
  }
  void Close() {
    const NodePtr node = std::make_shared<YamlNode>(std::move(open_.back().first));
    if (open_.back().second != YAML::NullAnchor) anchors_[open_.back().second] = node;
    open_.pop_back();
    Attach(node);
  }
  void Attach(const NodePtr& node) {
    if (open_.empty()) {
      root_ = node;
    } else {
      open_.back().first.children.push_back(node);
    }
  }

  std::vector<std::pair<YamlNode, YAML::anchor_t>> open_;
  std::map<YAML::anchor_t, NodePtr> anchors_;
  NodePtr root_ = std::make_shared<YamlNode>();
};

}  // namespace

Result<NodePtr> ParseYaml(const std::string& text) {
  try {
    std::istringstream stream(text);
    YAML::Parser parser(stream);
    TreeBuilder document;
    parser.HandleNextDocument(document);
    TreeBuilder rest;
    parser.HandleNextDocument(rest);
    if (rest.root()->kind != Kind::kNull || parser) {
      return InvalidArgument("line %d: more follows the end of the document; keep only one",
                             rest.root()->line);
    }
    return document.root();
  } catch (const YAML::Exception& error) {
    // Pasted from a web page, it looks right, and upsets the parser only on some later line.
    if (const size_t space = text.find(":\xC2\xA0"); space != std::string::npos) {
      return InvalidArgument("line %d: a no-break space follows the colon; type a plain space",
                             1 + std::count(text.data(), text.data() + space, '\n'));
    }
    for (size_t at = 0, line = 1;
         at < text.size() && std::cmp_less_equal(line, error.mark.line + 1); ++line) {
      const size_t start = text.find_first_not_of(' ', at);
      if (start != std::string::npos && text[start] == '\t' &&
          text.find('{') != text.find_first_not_of(" \t\n"))
        return InvalidArgument("line %d: it is indented with a tab, which YAML forbids; use spaces",
                               line);
      at = std::min(text.find('\n', at), text.size()) + 1;
    }
    return InvalidArgument("line %d: %s; correct the YAML or JSON there", error.mark.line + 1,
                           error.msg);
  }
}

}  // namespace reckv
