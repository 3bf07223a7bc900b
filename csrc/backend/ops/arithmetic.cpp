#include "backend/ops/arithmetic.h"

#include "backend/tensors/memory.h"
#include "backend/tensors/names.h"

namespace adasum {
namespace {

// In the order of DType and of Op.
constexpr std::array kTypes{at::kHalf, at::kBFloat16, at::kFloat,  at::kDouble, at::kChar,
                            at::kByte, at::kShort,    at::kUInt16, at::kInt,    at::kUInt32,
                            at::kLong, at::kUInt64,   at::kBool};
constexpr std::array kOps{
    kAdasumOp,           c10d::ReduceOp::SUM,     c10d::ReduceOp::AVG,  c10d::ReduceOp::MIN,
    c10d::ReduceOp::MAX, c10d::ReduceOp::PRODUCT, c10d::ReduceOp::BAND, c10d::ReduceOp::BOR,
    c10d::ReduceOp::BXOR};

template <class Enum, class Table, class Value>
std::optional<Enum> lookUp(const Table& table, Value value) {
  const auto found = std::ranges::find(table, value);
  return found == table.end() ? std::nullopt : std::optional(Enum(found - table.begin()));
}

at::Tensor factorOf(const c10d::ReduceOp& op) {
  const auto* given = static_cast<const c10d::NCCLPreMulSumSupplement*>(op.supplement_.get());
  TORCH_CHECK_VALUE(given != nullptr, "adasum: PREMUL_SUM came without its factor");
  return given->tensor_factor.defined() ? given->tensor_factor
                                        : at::scalar_tensor(given->double_factor, at::kDouble);
}

// The dtypes that `op` takes, if `type` is not among them.
const char* whatItNeeds(c10d::ReduceOp::RedOpType op, at::ScalarType type) {
  using enum c10d::ReduceOp::RedOpType;
  const bool floating = at::isFloatingType(type) || at::isComplexType(type);
  const bool known = dtypeOf(type) || at::isFloat8Type(type);
  const auto unless = [&](bool fits, const char* types) { return known && fits ? nullptr : types; };
  switch (op) {
    case kAdasumOp:
      return unless(floating && dtypeOf(type), "float16, bfloat16, float32, float64 and complex");
    case SUM:
      return unless(true, "floating, complex, integer and bool");
    case AVG:
      return unless(type != at::kBool, "floating, complex and integer");
    case PREMUL_SUM:
      return unless(floating, "floating and complex");
    case BAND:
    case BOR:
    case BXOR:
      return unless(!floating, "integer and bool");
    default:
      return unless(!at::isComplexType(type), "floating, integer and bool");
  }
}

}  // namespace

std::optional<DType> dtypeOf(at::ScalarType type) {
  return lookUp<DType>(kTypes, c10::toRealValueType(type));
}

Arithmetic arithmeticOf(const at::Tensor& tensor, const c10d::ReduceOp& op, const char* call,
                        size_t index) {
  const at::ScalarType type = tensor.scalar_type();
  const char* needed = whatItNeeds(op.op_, isDense(tensor) ? type : at::ScalarType::Undefined);
  TORCH_CHECK_TYPE(needed == nullptr, "adasum: in ", call, ", ", nameOf(op.op_), " takes dense ",
                   needed, " tensors, but tensor ", index, " is ",
                   tensor.layout() != at::kStrided ? "sparse"
                   : tensor.is_nested()            ? "nested"
                                                   : nameOf(type));
  Arithmetic result{
      {dtypeOf(type).value_or(DType::F32), lookUp<Op>(kOps, op.op_).value_or(Op::Sum)}};
  if (op.op_ == c10d::ReduceOp::PREMUL_SUM) {
    result.factor = factorOf(op);
    result.stagedAs = at::isReducedFloatingType(type) ? at::kFloat : type;
  } else if (at::isFloat8Type(type)) {
    result.stagedAs = at::kFloat;
  } else if (result.fold.op == Op::Average && !isFloating(result.fold.dtype)) {
    result.fold.op = Op::Sum;
    result.stagedAs = type == at::kUInt64 ? type : at::kLong;
    result.divides = true;
  }
  result.fold.dtype = dtypeOf(result.stagedAs.value_or(type)).value_or(DType::F32);
  return result;
}

void divide(const at::Tensor& sums, int ranks) {
  if (sums.scalar_type() == at::kLong) {
    sums.div_(ranks, "trunc");
    return;
  }
  // Torch divides no unsigned type of that size, but half of any such number fits a signed one.
  const at::Tensor bits = sums.view(at::kLong);
  const at::Tensor even =
      bits.bitwise_right_shift(1).bitwise_and(INT64_MAX).div(ranks, "trunc") * 2;
  bits.copy_(even + (bits - even * ranks).ge(ranks));
}

}  // namespace adasum
