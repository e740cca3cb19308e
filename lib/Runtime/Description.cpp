//===- Description.cpp - Reads and validates a launch description ---------===//

#include "attn/Runtime/Description.h"

#include <bit>
#include <nlohmann/json.hpp>
#include <numeric>

using namespace attnrt;
using Json = nlohmann::json;

static int64_t getInRange(const Json &value, int64_t low, int64_t high) {
  if (!value.is_number_integer() || value.get<int64_t>() < low ||
      value.get<int64_t>() > high)
    fail("the launch description is damaged: a number is out of range");
  return value.get<int64_t>();
}

static int getIndex(const Json &value, size_t count) {
  return static_cast<int>(
      getInRange(value, 0, static_cast<int64_t>(count) - 1));
}

static Description::Parameter parseParameter(const Json &json,
                                             const Description &description) {
  std::optional<attn_type> type = parseType(json.at("type").get<std::string>());
  if (!type)
    fail("the launch description has the unknown type ",
         json.at("type").get<std::string>());
  Description::Parameter parameter{json.at("name").get<std::string>(), *type,
                                   json.at("output").get<bool>()};
  parameter.isZeroed = json.value("zeroed", false);
  parameter.isOptional = json.value("optional", false);
  if (json.contains("default"))
    parameter.fallback = getIndex(json["default"], description.code.size());
  for (const Json &extent : json.at("shape")) {
    auto isNamed = [&](const Description::Size &size) {
      return extent == size.name;
    };
    auto size = std::ranges::find_if(description.sizes, isNamed);
    if (size == description.sizes.end())
      parameter.shape.push_back({.number = getInRange(extent, 0, INT32_MAX)});
    else
      parameter.shape.push_back(
          {.size = static_cast<int>(size - description.sizes.begin())});
  }
  getInRange(parameter.shape.size(), parameter.isOutput ? 1 : 0, ATTN_MAX_RANK);
  return parameter;
}

static Description::Launch parseLaunch(const Json &json,
                                       const Description &description) {
  Description::Launch launch{
      json.at("entry").get<std::string>(),
      static_cast<int>(getInRange(json.at("threads"), 160, 1024)),
      static_cast<int>(getInRange(json.at("shared_bytes"), 0, 1 << 20))};
  if (json.contains("residents"))
    launch.residents = static_cast<int>(getInRange(json.at("residents"), 1, 2));
  for (const Json &map : json.at("tensor_maps")) {
    int parameter = getIndex(map.at("argument"), description.parameters.size());
    int64_t rank =
        getInRange(description.parameters[parameter].shape.size(), 2, 5);
    launch.maps.push_back(
        {parameter, getIndex(map.at("row_axis"), rank - 1),
         static_cast<int>(getInRange(map.at("box_rows"), 1, 256)),
         map.value("adds", false)});
  }
  return launch;
}

/// Version 1 has one launch, which takes everything and merges through the
/// workspace itself.
static void parseLoneLaunch(const Json &json, Description &description) {
  Description::Launch &launch =
      description.launches.emplace_back(parseLaunch(json, description));
  launch.sizes.resize(description.sizes.size());
  launch.parameters.resize(description.parameters.size());
  std::iota(launch.sizes.begin(), launch.sizes.end(), 0);
  std::iota(launch.parameters.begin(), launch.parameters.end(), 0);
  launch.parts = description.workspace;
}

static void parseLaunches(const Json &json, Description &description) {
  for (const Json &each : json) {
    Description::Launch launch = parseLaunch(each, description);
    for (const Json &size : each.at("sizes"))
      launch.sizes.push_back(getIndex(size, description.sizes.size()));
    for (const Json &argument : each.at("arguments"))
      launch.parameters.push_back(
          getIndex(argument, description.parameters.size()));
    if (each.contains("parts")) {
      launch.parts = getIndex(each["parts"], description.parameters.size());
      getInRange(description.parameters[launch.parts].shape.size(), 3, 3);
    }
    launch.isReplay = each.value("replay", false);
    for (const Json &role : each.at("roles"))
      launch.roles.push_back({role.at("kind").get<std::string>(),
                              getIndex(role.at("first_warp"), 32),
                              getIndex(role.at("warps"), 32)});
    description.launches.push_back(std::move(launch));
  }
}

static void parseTemporaries(const Json &json, Description &description) {
  for (const Json &each : json) {
    Description::Parameter &temporary =
        description.parameters.emplace_back(parseParameter(each, description));
    temporary.isTemporary = true;
    if (description.workspace < 0 || !temporary.isOutput)
      fail("the launch description is damaged: a temporary has no place");
  }
}

static Description parseJson(const Json &json) {
  auto version = json.at("version").get<int64_t>();
  if (version < 1 || version > kDescriptionVersion)
    fail("this cubin's launch description has version ", version,
         ", but this runtime reads up to version ", kDescriptionVersion,
         "; upgrade attn, or compile the kernel again");
  Description description;
  if (version > 1 && !(description.chip = findChip(
                           json.at("architecture").get<std::string>())))
    fail("this cubin is for ", json["architecture"].get<std::string>(),
         ", which this runtime does not know; upgrade attn");
  description.name = json.at("name").get<std::string>();
  description.program = json.at("program").get<std::string>();
  for (const Json &step : json.at("code")) {
    Description::Instruction instruction{
        step.at("op").get<std::string>(),
        static_cast<int>(getInRange(step.at("bits"), 1, 64))};
    for (const Json &operand : step.at("operands"))
      instruction.operands.push_back(
          getIndex(operand, description.code.size()));
    int64_t value = getInRange(step.at("value"), INT64_MIN, INT64_MAX);
    instruction.constant = {value,
                            std::bit_cast<float>(static_cast<uint32_t>(value))};
    description.code.push_back(instruction);
  }
  for (const Json &size : json.at("sizes"))
    description.sizes.push_back(
        {size.at("name").get<std::string>(),
         size.contains("value")
             ? getIndex(size["value"], description.code.size())
             : -1});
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
         assertion.at("message").get<std::string>()});
  if (version == 1 && json.contains("launch"))
    parseLoneLaunch(json["launch"], description);
  if (version > 1) {
    parseTemporaries(json.at("temporaries"), description);
    parseLaunches(json.at("launches"), description);
  }
  return description;
}

int Description::findParameter(std::string_view wanted) const {
  auto found = std::ranges::find(parameters, wanted, &Parameter::name);
  return found == parameters.end()
             ? -1
             : static_cast<int>(found - parameters.begin());
}

bool Description::isCopiedByTma(size_t parameter) const {
  return std::ranges::any_of(launches, [&](const Launch &launch) {
    return std::ranges::count(launch.maps, static_cast<int>(parameter),
                              &TensorMap::parameter) > 0;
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
