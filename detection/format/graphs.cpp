#include <nopad/detection/format/graphs.h>

namespace nopad::detection {

Graphs read_graphs(const ModelFile& file) {
  constexpr int64_t kMaxGraphs = 16;
  if (file.get_metadata("format_version") == "1") {
    return with_error_context("modules", [&] { return import_version_1(file); });
  }
  const nlohmann::json entries =
      with_error_context("graphs", [&] { return parse_json(file.get_metadata("graphs")); });
  check_range("the number of graphs", std::ssize(entries), 1, kMaxGraphs);
  Graphs graphs;
  for (const auto& [name, entry] : entries.items()) {
    graphs[name] = with_error_context("the graph of " + name,
                                      [&] { return Graph::from_json(entry.at("inference")); });
  }
  return graphs;
}

}  // namespace nopad::detection
