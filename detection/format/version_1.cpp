// Converts the torchvision module tree that a version 1 model file stores to graphs.
#include <algorithm>
#include <set>

#include <nopad/detection/format/graphs.h>

namespace nopad::detection {
namespace {

/// The description of one nn.Module in the "modules" metadata.
struct ModuleSpec {
  std::string name{}, type{};  // The qualified name and the class name.
  nlohmann::json attributes{};
  std::vector<ModuleSpec> children{};

  /// Returns the last component of `name`, which is this module's key in its parent.
  std::string key() const { return name.substr(name.rfind('.') + 1); }

  std::string error_prefix() const {
    return c10::str("nopad cannot run ", name.empty() ? "the model" : name, " (", type, "): ");
  }

  bool has_child(const std::string& child_key) const {
    return std::ranges::contains(children, child_key, &ModuleSpec::key);
  }

  const ModuleSpec& child(const std::string& child_key) const {
    TORCH_CHECK_VALUE(has_child(child_key), error_prefix(), "missing submodule ", child_key);
    return *std::ranges::find(children, child_key, &ModuleSpec::key);
  }

  const ModuleSpec& check_type(const std::string& expected) const {
    TORCH_CHECK_VALUE(type == expected, error_prefix(), "expected a module of type ", expected);
    return *this;
  }

  template <typename T>
  T get(const std::string& attribute) const {
    return with_error_context(name + "." + attribute,
                              [&] { return attributes.at(attribute).get<T>(); });
  }
};

ModuleSpec parse_module_tree(const nlohmann::json& entries) {
  constexpr size_t kMaxModules = 10'000, kMaxDepth = 16;
  TORCH_CHECK_VALUE(entries.is_array(), "expected an array, got ", entries.type_name());
  check_limit("the number of modules", entries.size(), kMaxModules);
  ModuleSpec root;
  // The entries are in pre-order, so a module's parent is the previous module or an ancestor of it.
  std::vector<ModuleSpec*> ancestors{&root};
  for (const nlohmann::json& entry : entries) {
    // The key "settings" holds the attributes of the module.
    ModuleSpec module{entry.at("name"), entry.at("type"), entry.at("settings")};
    const size_t dot = module.name.rfind('.');
    const std::string parent = dot == std::string::npos ? "" : module.name.substr(0, dot);
    while (!ancestors.empty() && ancestors.back()->name != parent) ancestors.pop_back();
    TORCH_CHECK_VALUE(!ancestors.empty(), module.error_prefix(), "must be listed after ", parent);
    check_limit("the nesting depth of modules", ancestors.size(), kMaxDepth);
    ancestors.push_back(&ancestors.back()->children.emplace_back(std::move(module)));
  }
  return root;
}

/// Builds one graph. Each `emit_*` method appends the nodes of a module's `forward`.
class ModuleImporter {
 public:
  explicit ModuleImporter(const ModelFile& file) : file_(&file) {}

  Graph build_graph(const std::vector<ValueId>& outputs) && {
    for (const ValueId value : outputs) {
      graph_.outputs.push_back({std::to_string(graph_.outputs.size()), value});
    }
    return std::move(graph_);
  }

  ValueId add_input(size_t index) { return graph_.add({"input", {}, {{"index", index}}}); }

  ValueId emit_module(const ModuleSpec& module, ValueId x) {
    static const std::set<std::string> sequential_types = {
        "Sequential",        "Conv2dNormActivation", "MaskRCNNHeads",
        "MaskRCNNPredictor", "KeypointRCNNHeads",    "FastRCNNConvFCHead"};
    static const std::map<std::string, std::string> activation_ops = {
        {"ReLU", "relu"}, {"Hardswish", "hardswish"}, {"Hardsigmoid", "hardsigmoid"}};
    const std::string& type = module.type;
    if (sequential_types.contains(type)) {
      for (const ModuleSpec& child : module.children) x = emit_module(child, x);
      return x;
    }
    // Flatten needs no node, because the Linear after it emits a reshape.
    if (type == "Identity" || type == "Dropout" || type == "Flatten") return x;
    if (activation_ops.contains(type)) return add_node(module, activation_ops.at(type), {x});
    const std::optional<ValueId> output = try_emit_leaf_layer(module, x);
    return output ? *output : emit_composite_module(module, x);
  }

  std::vector<ValueId> emit_backbone(const ModuleSpec& backbone) {
    const ModuleSpec& body =
        backbone.check_type("BackboneWithFPN").child("body").check_type("IntermediateLayerGetter");
    const ModuleSpec& fpn = backbone.child("fpn").check_type("FeaturePyramidNetwork");
    const auto return_layers = body.get<std::map<std::string, std::string>>("return_layers");
    std::vector<ValueId> features;
    ValueId x = add_input(0);
    for (const ModuleSpec& child : body.children) {
      x = emit_module(child, x);
      if (return_layers.contains(child.key())) features.push_back(x);
    }
    const ModuleSpec& inner_blocks = fpn.child("inner_blocks");
    TORCH_CHECK_VALUE(!features.empty(), body.error_prefix(), "return_layers names no submodule");
    check_equal("the number of FPN inner_blocks", inner_blocks.children.size(), features.size());
    const ValueId last_body_output = features.back();
    for (size_t level = features.size(); level-- > 0;) {
      const std::string key = std::to_string(level);
      const ValueId lateral = emit_module(inner_blocks.child(key), features[level]);
      if (level + 1 == features.size()) {
        x = lateral;
      } else {
        const ValueId top_down = add_node(fpn, "interpolate", {x, lateral}, {{"mode", "nearest"}});
        x = add_node(fpn, "add", {lateral, top_down});
      }
      features[level] = emit_module(fpn.child("layer_blocks").child(key), x);
    }
    if (!fpn.has_child("extra_blocks")) return features;
    const ModuleSpec& extra_blocks = fpn.child("extra_blocks");
    if (extra_blocks.type == "LastLevelMaxPool") {
      features.push_back(add_node(extra_blocks, "max_pool2d", {features.back()},
                                  {{"kernel_size", Size{1, 1}}, {"stride", Size{2, 2}}}));
    } else {
      const bool use_p5 = extra_blocks.check_type("LastLevelP6P7").get<bool>("use_P5");
      const ValueId p6 =
          emit_module(extra_blocks.child("p6"), use_p5 ? features.back() : last_body_output);
      const ValueId p7 =
          emit_module(extra_blocks.child("p7"), add_node(extra_blocks, "relu", {p6}));
      features.insert(features.end(), {p6, p7});
    }
    return features;
  }

 private:
  using NameList = std::initializer_list<const char*>;

  /// Emits a convolution, linear, norm or pooling layer. Returns nullopt for any other `module`.
  std::optional<ValueId> try_emit_leaf_layer(const ModuleSpec& module, ValueId x) {
    const std::string& type = module.type;
    const auto emit = [&](const char* op, NameList tensor_names, NameList attribute_names) {
      std::vector<ValueId> inputs{x};
      for (const char* name : tensor_names) inputs.push_back(add_weight(module, name));
      nlohmann::json attributes = nlohmann::json::object();
      for (const char* name : attribute_names) attributes[name] = module.get<nlohmann::json>(name);
      return add_node(module, op, std::move(inputs), std::move(attributes));
    };
    if (type == "Conv2d") {
      const auto mode = module.get<std::string>("padding_mode");
      TORCH_CHECK_VALUE(mode == "zeros", module.error_prefix(), "padding_mode must be zeros, got ",
                        mode);
      return emit("conv2d", {"weight", "bias"}, {"stride", "padding", "dilation", "groups"});
    }
    if (type == "ConvTranspose2d") {
      return emit("conv_transpose2d", {"weight", "bias"},
                  {"stride", "padding", "output_padding", "dilation", "groups"});
    }
    if (type == "Linear") {
      const auto weight = file_->tensors.find(module.name + ".weight");
      TORCH_CHECK_VALUE(weight != file_->tensors.end(), module.error_prefix(),
                        "there is no tensor \"weight\"");
      TORCH_CHECK_VALUE(weight->second.dim() == 2, module.error_prefix(),
                        "weight must have 2 dimensions, got shape ", weight->second.sizes());
      x = add_node(module, "reshape", {x}, {{"shape", {-1, weight->second.size(1)}}});
      return emit("linear", {"weight", "bias"}, {});
    }
    if (type == "BatchNorm2d" || type == "FrozenBatchNorm2d") {
      return emit("batch_norm", {"weight", "bias", "running_mean", "running_var"}, {"eps"});
    }
    if (type == "GroupNorm") return emit("group_norm", {"weight", "bias"}, {"num_groups", "eps"});
    if (type != "MaxPool2d") return {};
    return emit("max_pool2d", {}, {"kernel_size", "stride", "padding", "dilation", "ceil_mode"});
  }

  ValueId emit_composite_module(const ModuleSpec& block, ValueId x) {
    const std::string& type = block.type;
    const auto emit_children = [&](ValueId value, NameList keys) {
      for (const char* key : keys) value = emit_module(block.child(key), value);
      return value;
    };
    if (type == "BasicBlock" || type == "Bottleneck") {
      ValueId branch = emit_children(x, {"conv1", "bn1", "relu", "conv2", "bn2"});
      if (type == "Bottleneck") branch = emit_children(branch, {"relu", "conv3", "bn3"});
      if (block.has_child("downsample")) x = emit_children(x, {"downsample"});
      return emit_children(add_node(block, "add", {branch, x}), {"relu"});
    }
    if (type == "InvertedResidual") {
      const ValueId branch = emit_children(x, {"block"});
      if (!block.get<bool>("use_res_connect")) return branch;
      return add_node(block, "add", {branch, x});
    }
    if (type == "SqueezeExcitation") {
      const ValueId mean = add_node(block.child("avgpool"), "mean", {x}, {{"dim", {2, 3}}});
      const ValueId gate = emit_children(mean, {"fc1", "activation", "fc2", "scale_activation"});
      return add_node(block, "mul", {x, gate});
    }
    if (type == "TwoMLPHead") {
      const ValueId hidden = add_node(block, "relu", {emit_children(x, {"fc6"})});
      return add_node(block, "relu", {emit_children(hidden, {"fc7"})});
    }
    TORCH_CHECK_VALUE(type == "KeypointRCNNPredictor", block.error_prefix(),
                      "format version 1 does not support this module type at this position");
    constexpr int64_t kMaxUpScale = 4;
    const auto upscale_factor = block.get<int64_t>("up_scale");
    check_range(block.name + ".up_scale", upscale_factor, 1, kMaxUpScale);
    return add_node(block, "interpolate", {emit_children(x, {"kps_score_lowres"})},
                    {{"mode", "bilinear"},
                     {"scale_factor", {upscale_factor, upscale_factor}},
                     {"recompute_scale_factor", true}});
  }

  /// Returns kNoValue for an optional tensor that the file lacks.
  ValueId add_weight(const ModuleSpec& module, const std::string& tensor_name) {
    const std::string key = module.name + "." + tensor_name;
    const bool is_required = tensor_name == "weight" && !module.type.contains("Norm");
    if (!is_required && !file_->tensors.contains(key)) return kNoValue;
    return add_node(module, "weight", {}, {{"key", key}});
  }

  ValueId add_node(const ModuleSpec& module, const std::string& op, std::vector<ValueId> inputs,
                   nlohmann::json attributes = nlohmann::json::object()) {
    return graph_.add({op, std::move(inputs), std::move(attributes), module.name});
  }

  const ModelFile* file_;
  Graph graph_;
};

Graph import_rpn_head(const ModelFile& file, const ModuleSpec& head, size_t level_count) {
  ModuleImporter importer(file);
  const ModuleSpec& conv = head.check_type("RPNHead").child("conv");
  std::vector<ValueId> outputs(2 * level_count);
  for (size_t level = 0; level < level_count; ++level) {
    const ValueId hidden = importer.emit_module(conv, importer.add_input(level));
    outputs[level] = importer.emit_module(head.child("cls_logits"), hidden);
    outputs[level_count + level] = importer.emit_module(head.child("bbox_pred"), hidden);
  }
  return std::move(importer).build_graph(outputs);
}

Graph import_roi_head(const ModelFile& file, const ModuleSpec& head) {
  ModuleImporter importer(file);
  const ValueId input = importer.add_input(0);
  const std::vector<ValueId> outputs =
      head.type == "FastRCNNPredictor"
          ? std::vector{importer.emit_module(head.child("cls_score"), input),
                        importer.emit_module(head.child("bbox_pred"), input)}
          : std::vector{importer.emit_module(head, input)};
  return std::move(importer).build_graph(outputs);
}

}  // namespace

Graphs import_version_1(const ModelFile& file) {
  constexpr int64_t kMaxLevels = 16;
  const ModuleSpec root = parse_module_tree(parse_json(file.get_metadata("modules")));
  ModuleImporter importer(file);
  const std::vector<ValueId> fpn_outputs = importer.emit_backbone(root.child("backbone"));
  check_range("the number of levels", std::ssize(fpn_outputs), 1, kMaxLevels);
  Graphs graphs{
      {"backbone", std::move(importer).build_graph(fpn_outputs)},
      {"rpn.head", import_rpn_head(file, root.child("rpn").child("head"), fpn_outputs.size())}};
  for (const ModuleSpec& head : root.child("roi_heads").children) {
    graphs[head.name] = import_roi_head(file, head);
  }
  return graphs;
}

}  // namespace nopad::detection
