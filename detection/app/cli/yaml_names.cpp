#include <c10/util/Exception.h>
#include <c10/util/ScopeExit.h>
#include <yaml.h>

#include <regex>
#include <span>
#include <sstream>

#include <nopad/detection/app/cli/yaml_names.h>

namespace nopad::app {
namespace {

std::optional<std::string> get_scalar(yaml_document_t& document, int node_id) {
  const yaml_node_t* node = yaml_document_get_node(&document, node_id);
  if (node->type != YAML_SCALAR_NODE) return std::nullopt;
  return std::string(node->data.scalar.value, node->data.scalar.value + node->data.scalar.length);
}

std::span<const yaml_node_pair_t> get_pairs(const yaml_node_t& node) {
  if (node.type != YAML_MAPPING_NODE) return {};
  return {node.data.mapping.pairs.start, node.data.mapping.pairs.top};
}

YamlNames parse_names(yaml_document_t& document, int node_id, const fs::path& path) {
  const yaml_node_t& node = *yaml_document_get_node(&document, node_id);
  YamlNames names;
  const auto add_name = [&](const std::optional<std::string>& id,
                            const std::optional<std::string>& name) {
    TORCH_CHECK_VALUE(id && name, path.string(), ": names must be a list or a mapping of strings");
    names.emplace_back(*id, *name);
  };
  if (node.type == YAML_SEQUENCE_NODE) {
    for (const int item : std::span(node.data.sequence.items.start, node.data.sequence.items.top))
      add_name(std::to_string(names.size()), get_scalar(document, item));
  }
  for (const yaml_node_pair_t& pair : get_pairs(node))
    add_name(get_scalar(document, pair.key), get_scalar(document, pair.value));
  if (node.type == YAML_SCALAR_NODE) add_name(std::nullopt, std::nullopt);
  return names;
}

bool mentions_names_key(const std::string& text) {
  static const std::regex key(R"(\W*names\W*:)");
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    if (std::regex_search(line.substr(0, 200), key, std::regex_constants::match_continuous))
      return true;
  }
  return false;
}

}  // namespace

std::optional<YamlNames> read_yaml_names(const fs::path& path) {
  const std::string text = read_file(path);
  yaml_parser_t parser;
  if (yaml_parser_initialize(&parser) == 0) throw std::bad_alloc();
  const auto delete_parser = c10::make_scope_exit([&] { yaml_parser_delete(&parser); });
  yaml_parser_set_input_string(&parser, reinterpret_cast<const unsigned char*>(text.data()),
                               text.size());
  for (yaml_document_t document; yaml_parser_load(&parser, &document) != 0;) {
    const auto delete_document = c10::make_scope_exit([&] { yaml_document_delete(&document); });
    const yaml_node_t* root = yaml_document_get_root_node(&document);
    if (root == nullptr) return std::nullopt;
    std::optional<YamlNames> names;
    for (const yaml_node_pair_t& pair : get_pairs(*root)) {
      if (get_scalar(document, pair.key) != "names") continue;
      const YamlNames parsed = parse_names(document, pair.value, path);
      TORCH_CHECK_VALUE(!names || names == parsed, path.string(), ": the key names occurs twice");
      names = parsed;
    }
    if (names) return names;
  }
  // A malformed file without a `names` key is unrelated, and must not stop the run.
  TORCH_CHECK_VALUE(!mentions_names_key(text), path.string(), ": cannot read class names: line ",
                    parser.problem_mark.line + 1, ": ",
                    parser.problem != nullptr ? parser.problem : "out of memory");
  return std::nullopt;
}

}  // namespace nopad::app
