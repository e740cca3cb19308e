//===- Signature.cpp - A kernel's inputs, before its parameters are set ---===//

#include "Translator.h"

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::attn::frontend;

static SourceSignature getSignature(const Node &kernel) {
  SourceSignature signature{.text = kernel[4].text.rtrim().str()};
  for (const Node &parameter : kernel[0].children)
    signature.parameters.push_back(parameter.text.str());
  for (const Node &output : kernel[2].children)
    signature.outputs.push_back(output.text.str());
  for (const Node &input : kernel[1].children) {
    if (isOptional(input))
      signature.optional.push_back(input.text.str());
    std::vector<std::string> &names =
        signature.inputs.emplace_back(1, input.text.str());
    for (const Node &part : input[0].kind == Node::Subscript
                                ? ArrayRef(input[0].children)
                                : ArrayRef(input[0]))
      names.push_back(part.kind == Node::Name ? part.text.str() : "");
  }
  return signature;
}

std::optional<SourceSignature>
attn::readSignature(llvm::SourceMgr &sources, MLIRContext &context,
                    const FrontendOptions &options) {
  try {
    return getSignature(Translator(sources, context, options).chooseKernel());
  } catch (const Rejected &) {
    return std::nullopt;
  }
}
