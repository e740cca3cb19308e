//===- Description.cpp - Reads and validates a launch description ---------===//

#include "attn/Runtime/Description.h"

#include <bit>
#include <nlohmann/json.hpp>

using namespace attnrt;
using Json = nlohmann::json;

template <typename Integer>
static Integer getInRange(const Json &value, Integer low, Integer high) {
  if (!value.is_number_integer() || value.get<int64_t>() < low ||
      value.get<int64_t>() > high)
    fail("the launch description is damaged: a number is out of range");
  return value.get<Integer>();
}

static int getIndex(const Json &value, size_t count) {
  return getInRange(value, 0, static_cast<int>(count) - 1);
}

/// -1 if the object lacks the key.
static int findIndex(const Json &object, const char *key, size_t count) {
  return object.contains(key) ? getIndex(object[key], count) : -1;
}

static std::vector<int> getIndices(const Json &values, size_t count) {
  std::vector<int> indices;
  for (const Json &value : values)
    indices.push_back(getIndex(value, count));
  return indices;
}

static Description::Parameter parseParameter(const Json &json,
                                             const Description &description) {
  std::string typeName = json.at("type");
  std::optional<attn_type> type = parseType(typeName);
  if (!type)
    fail("the launch description has the unknown type ", typeName);
  Description::Parameter parameter{json.at("name"), *type, json.at("output")};
  parameter.isZeroed = json.value("zeroed", false);
  parameter.isUpdated = json.value("updated", false);
  parameter.isOptional = json.value("optional", false);
  parameter.fallback = findIndex(json, "default", description.code.size());
  for (const Json &extent : json.at("shape")) {
    Description::Extent &own = parameter.shape.emplace_back();
    if (extent.is_string())
      own.size = description.findSize(extent.get<std::string>());
    if (own.size < 0)
      own.number = getInRange(extent, 0, INT32_MAX);
  }
  getInRange(parameter.shape.size(), parameter.isOutput ? 1 : 0, ATTN_MAX_RANK);
  return parameter;
}

static Description::Launch parseLaunch(const Json &json,
                                       const Description &description) {
  const std::vector<Description::Parameter> &all = description.parameters;
  Description::Launch launch{
      json.at("entry"), getInRange(json.at("threads"), 160, 1024),
      getInRange(json.at("shared_bytes"), 0, 1 << 20),
      getInRange(json.value("residents", Json(1)), 1, 2)};
  for (const Json &map : json.at("tensor_maps")) {
    int parameter = getIndex(map.at("argument"), all.size());
    int rank = getInRange(all[parameter].shape.size(), 2, 5);
    launch.maps.push_back({parameter, getIndex(map.at("row_axis"), rank - 1),
                           getInRange(map.at("box_rows"), 1, 256),
                           map.value("adds", false)});
  }
  launch.aligned = getIndices(json.value("aligned", Json::array()), all.size());
  for (const Description::TensorMap &map : launch.maps)
    launch.aligned.push_back(map.parameter);
  launch.sizes = getIndices(json.at("sizes"), description.sizes.size());
  launch.parameters = getIndices(json.at("arguments"), all.size());
  launch.parts = findIndex(json, "parts", all.size());
  if (launch.parts >= 0)
    getInRange(all[launch.parts].shape.size(), 3, 3);
  launch.runs = findIndex(json, "runs", description.sizes.size());
  launch.isReplay = json.value("replay", false);
  if (json.contains("beside"))
    launch.beside = getIndices(json["beside"], description.launches.size());
  for (const Json &role : json.at("roles"))
    launch.roles.push_back({role.at("kind"),
                            getIndex(role.at("first_warp"), 32),
                            getIndex(role.at("warps"), 32)});
  return launch;
}

/// Version 1 has one launch, which takes everything and merges through the
/// workspace itself.
static void upgrade(Json &json) {
  json["architecture"] = "sm_90a";
  json["temporaries"] = json["launches"] = Json::array();
  if (!json.contains("launch"))
    return;
  Json &launch = json["launches"].emplace_back(json["launch"]);
  launch["roles"] = launch["sizes"] = launch["arguments"] = Json::array();
  for (const char *key : {"sizes", "arguments"})
    for (size_t i = 0; i < json.at(key).size(); ++i)
      launch[key].push_back(i);
  if (size_t last = json["arguments"].size() - 1;
      json["arguments"].at(last).at("name") == kWorkspaceName)
    launch["parts"] = last;
}

static Description parseJson(Json json) {
  auto version = json.at("version").get<int64_t>();
  if (version < 1 || version > kDescriptionVersion)
    fail("this cubin's launch description has version ", version,
         ", but this runtime reads up to version ", kDescriptionVersion,
         "; upgrade attn, or compile the kernel again");
  if (version == 1)
    upgrade(json);
  Description description;
  std::string architecture = json.at("architecture");
  description.chip = findChip(architecture);
  if (!description.chip)
    fail("this cubin is for ", architecture,
         ", which this runtime does not know; upgrade attn");
  description.target = Target::parse(json.value("target", architecture));
  description.name = json.at("name").get<std::string>();
  description.program = json.at("program").get<std::string>();
  for (const Json &step : json.at("code")) {
    int64_t value = getInRange(step.at("value"), INT64_MIN, INT64_MAX);
    description.code.push_back(
        {step.at("op"), getInRange(step.at("bits"), 1, 64),
         getIndices(step.at("operands"), description.code.size()),
         Number{value, std::bit_cast<float>(static_cast<uint32_t>(value))}});
  }
  for (const Json &size : json.at("sizes"))
    description.sizes.push_back(
        {size.at("name"), findIndex(size, "value", description.code.size())});
  for (const Json &parameter : json.at("arguments"))
    description.parameters.push_back(parseParameter(parameter, description));
  if (!description.parameters.empty() &&
      description.parameters.back().name == ATTN_WORKSPACE &&
      description.parameters.back().shape.size() == 3)
    description.workspace = static_cast<int>(description.parameters.size()) - 1;
  for (const Description::Instruction &instruction : description.code)
    if (instruction.op == "size" || instruction.op == "scalar")
      getIndex(instruction.constant.integer,
               instruction.op == "size" ? description.sizes.size()
                                        : description.parameters.size());
  for (const Json &assertion : json.at("assertions"))
    description.assertions.push_back(
        {getIndex(assertion.at("condition"), description.code.size()),
         assertion.at("message")});
  for (const Json &each : json.at("temporaries")) {
    Description::Parameter &temporary =
        description.parameters.emplace_back(parseParameter(each, description));
    temporary.isTemporary = true;
    if (description.workspace < 0 || !temporary.isOutput)
      fail("the launch description is damaged: a temporary has no place");
  }
  for (const Json &launch : json.at("launches"))
    description.launches.emplace_back(parseLaunch(launch, description))
        .mayStartEarly = version >= 3 && description.chip->hasTma;
  return description;
}

static int findByName(const auto &list, std::string_view name) {
  for (size_t i = 0; i < list.size(); ++i)
    if (list[i].name == name)
      return static_cast<int>(i);
  return -1;
}

int Description::findParameter(std::string_view wanted) const {
  return findByName(parameters, wanted);
}

int Description::findSize(std::string_view wanted) const {
  return findByName(sizes, wanted);
}

bool Description::needsAlignedRows(size_t parameter) const {
  return std::ranges::any_of(launches, [&](const Launch &launch) {
    return std::ranges::count(launch.aligned, static_cast<int>(parameter)) > 0;
  });
}

Description Description::parse(std::string_view json) {
  try {
    Description description = parseJson(Json::parse(json));
    description.json = json;
    return description;
  } catch (const Json::exception &error) {
    fail("the launch description is damaged: ", error.what());
  }
}
