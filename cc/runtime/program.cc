#include "cc/runtime/program.h"

namespace sluice {

bool Link::is_scalar_number() const {
  return rank_hint == 0 && dtype != tensorflow::DT_STRING && dtype != tensorflow::DT_VARIANT &&
         dtype != tensorflow::DT_RESOURCE;
}

Block* Program::NewBlock(Op* parent) {
  Block* block = &blocks.emplace_back();
  block->parent = parent;
  if (parent != nullptr) parent->blocks.push_back(block);
  return block;
}

Link* Program::NewLink(DataType dtype, Block* block) {
  Link* link = &links.emplace_back();
  link->dtype = dtype;
  link->block = block;
  return link;
}

Op* Program::AppendOp(Op::Kind kind, Block* block) {
  Op* op = &ops.emplace_back();
  op->kind = kind;
  op->block = block;
  block->ops.push_back(op);
  return op;
}

Link* Program::AddOutput(Op* op, DataType dtype) {
  Link* link = NewLink(dtype, op->block);
  link->producer = link->source = op;
  link->port = op->outputs.size();
  op->outputs.push_back(link);
  return link;
}

void Program::SetConstant(Link* link, const tensorflow::Tensor& tensor) {
  Value& value = constants.emplace_back(link->dtype);
  Frame().Import(tensor, value);
  link->constant = &value;
  link->producer = link->source = nullptr;
  link->block = root;
  link->is_invariant = true;
  link->rank_hint = value.rank();
  link->shape_hint = value.shape();
}

}  // namespace sluice
