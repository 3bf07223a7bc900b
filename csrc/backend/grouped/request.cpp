#include "backend/grouped/request.h"

#include <c10/core/InferenceMode.h>

#include <bit>
#include <charconv>

#include "backend/tensors/memory.h"
#include "backend/tensors/names.h"
#include "backend/tensors/overlap.h"
#include "transport/tensors.h"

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

int64_t realLength(const at::Tensor& tensor) {
  return tensor.numel() * (tensor.is_complex() ? 2 : 1);
}

bool isWhole(double factor) {
  return factor == std::trunc(factor) && std::abs(factor) < 0x1p63;
}

void checkTensor(const at::Tensor& tensor, size_t index, const Reduction& reduction) {
  const Op op = reduction.op;
  const char* opName = nameOf(kOps[static_cast<size_t>(op)]);
  const auto dtype = dtypeOf(tensor);
  const bool dense = tensor.layout() == at::kStrided && !tensor.is_nested();
  const bool floatingOnly = op == Op::Adasum || op == Op::Average;
  const bool bitwise = op >= Op::BitAnd;
  TORCH_CHECK_TYPE(
      dense && dtype && (isFloating(*dtype) ? !bitwise : !floatingOnly) &&
          (!tensor.is_complex() || floatingOnly || op == Op::Sum),
      "adasum: ", opName, " supports dense ",
      bitwise        ? "integer and bool"
      : floatingOnly ? "float16, bfloat16, float32, float64 and complex"
                     : "float16, bfloat16, float32, float64, integer and bool",
      " tensors, but tensor ", index, " is ",
      dense ? nameOf(tensor.scalar_type()) : (tensor.is_nested() ? "nested" : "sparse"));
  TORCH_CHECK_TYPE(!tensor.unsafeGetTensorImpl()->is_python_dispatch(), "adasum: tensor ", index,
                   " is of a subclass that has no memory of its own; ",
                   "pass the plain tensor inside it (for a DTensor, to_local())");
  checkHasMemory(tensor, index);
  for (const double factor : {reduction.prescale, reduction.postscale}) {
    TORCH_CHECK_VALUE(isFloating(*dtype) || (*dtype == DType::Bool ? factor == 1 : isWhole(factor)),
                      "adasum: cannot scale tensor ", index, " by ", factor, ", because it is ",
                      nameOf(tensor.scalar_type()));
  }
}

bool isFlat(const at::Tensor& tensor) {
  return tensor.is_contiguous() && !isLazy(tensor);
}

// The words of a signature: these, then on a mesh each tensor's parameter, and then each tensor's
// dtype, rank and sizes.
enum Word : uint8_t {
  kOp,
  kPrescale,
  kPostscale,
  kDevice,
  kNorms,
  kBlock,
  kShards,
  kCount,
  kWords
};

std::vector<Fact> describe(const std::vector<int64_t>& words) {
  const auto number = [&](Word word) {
    std::array<char, 32> text{};
    return std::string(
        text.data(),
        std::to_chars(text.begin(), text.end(), std::bit_cast<double>(words[word])).ptr);
  };
  const c10::IntArrayRef parameters(words.data() + kWords, words[kBlock] != 0 ? words[kCount] : 0);
  std::vector<Fact> facts{
      {"the op", nameOf(kOps[words[kOp]])},
      {"prescale_factor", number(kPrescale)},
      {"postscale_factor", number(kPostscale)},
      {"the device type", c10::DeviceTypeName(c10::DeviceType(words[kDevice]), true)},
      {"attach's tuned_for", words[kBlock] != 0 ? std::to_string(words[kBlock]) : "unset"},
      {"the number of shards", std::to_string(words[kShards])},
      {"the parameters that have a gradient", c10::str(parameters)},
      {"whether to report insight", words[kNorms] != 0 ? "yes" : "no"},
      {"the number of tensors", std::to_string(words[kCount])}};
  for (size_t at = kWords + parameters.size(), index = 0; at < words.size();
       at += 2 + words[at + 1], ++index) {
    const c10::IntArrayRef sizes(words.data() + at + 2, words[at + 1]);
    facts.push_back({c10::str("the dtype of tensor ", index), nameOf(at::ScalarType(words[at]))});
    facts.push_back({c10::str("the shape of tensor ", index), c10::str(sizes)});
  }
  return facts;
}

}  // namespace

std::optional<DType> dtypeOf(const at::Tensor& tensor) {
  return lookUp<DType>(kTypes, c10::toRealValueType(tensor.scalar_type()));
}

std::optional<Op> opOf(const c10d::ReduceOp& op) {
  return lookUp<Op>(kOps, op.op_);
}

bool isGroupable(const Tensors& tensors, const c10d::ReduceOp& op) {
  return op.op_ == kAdasumOp ||
         (opOf(op) && std::ranges::all_of(tensors, [](const at::Tensor& tensor) {
            return !tensor.is_sparse() && dtypeOf(tensor);
          }));
}

Request::Request(Tensors tensors, const GroupedOptions& options)
    : tensors_(std::move(tensors)), norms_(options.norms), onMesh_(options.onMesh) {
  const auto& [op, prescale, postscale, norms, timeout, awaited, onMesh, futureValue] = options;
  const auto known = opOf(op);
  TORCH_CHECK_VALUE(known, "adasum: a grouped allreduce cannot take PREMUL_SUM; ",
                    "use SUM with prescale_factor");
  TORCH_CHECK_VALUE(std::isfinite(prescale) && std::isfinite(postscale),
                    "adasum: scale factors must be finite, but got ", prescale, " and ", postscale);
  reduction_ = {*known, prescale, postscale, nullptr, onMesh.mesh.get()};
  for (size_t i = 0; i < tensors_.size(); ++i) {
    checkTensor(tensors_[i], i, reduction_);
    TORCH_CHECK_VALUE(tensors_[i].device() == device(),
                      "adasum: all tensors of a call must be on one device, but tensor 0 is on ",
                      device(), " and tensor ", i, " is on ", tensors_[i].device());
  }
  if (onMesh.mesh) {
    TORCH_INTERNAL_ASSERT(norms && onMesh.parameters.size() == tensors_.size());
  } else {
    checkNoOverlap(tensors_);
  }
  if (norms) {
    const auto otherType = [&](const at::Tensor& tensor) {
      return dtypeOf(tensor) != dtypeOf(tensors_[0]);
    };
    TORCH_INTERNAL_ASSERT(norms->is_contiguous() &&
                          norms->numel() == reduction_.normColumns() * std::ssize(tensors_) &&
                          norms->device() == device() && std::ranges::none_of(tensors_, otherType));
    reduction_.norms = norms->data_ptr<double>();
  }
}

Signature Request::signature() const {
  const Mesh* mesh = reduction_.mesh;
  std::vector<int64_t> words{static_cast<int64_t>(reduction_.op),
                             std::bit_cast<int64_t>(reduction_.prescale),
                             std::bit_cast<int64_t>(reduction_.postscale),
                             static_cast<int64_t>(device().type()),
                             norms_ ? 1 : 0,
                             mesh != nullptr ? mesh->block() : 0,
                             mesh != nullptr ? mesh->shards() : 1,
                             std::ssize(tensors_)};
  words.reserve(kWords + 5 * tensors_.size());
  words.insert(words.end(), onMesh_.parameters.begin(), onMesh_.parameters.end());
  const bool shapesAgree = mesh == nullptr || !mesh->splitsLayers();
  for (const at::Tensor& tensor : tensors_) {
    words.push_back(static_cast<int64_t>(tensor.scalar_type()));
    const c10::IntArrayRef sizes = shapesAgree ? tensor.sizes() : c10::IntArrayRef();
    words.push_back(std::ssize(sizes));
    for (const int64_t size : sizes) {
      words.push_back(size);
    }
  }
  const uint64_t hash = hashOf(std::as_bytes(std::span(words)));
  return {hash, [words = std::move(words)] { return describe(words); }};
}

Payload Request::chunksAsPayload() const {
  const DType dtype = dtypeOf(tensors_[0]).value_or(DType::F32);
  const int shards = onMesh_.mesh->shards();
  Payload payload(dtype, shards);
  payload.reserve(shards * tensors_.size());
  for (const int shard : onMesh_.mesh->chunkOrder(dtype)) {
    for (const at::Tensor& rows : tensors_) {
      auto* first = static_cast<std::byte*>(rows.data_ptr());
      const int64_t offset = rows.numel() > 0 ? shard * rows.stride(0) * rows.element_size() : 0;
      payload.addLayer(first + offset, realLength(rows) / shards);
    }
  }
  return payload;
}

void Request::run(Context& context,
                  const std::function<void(std::span<const Payload>)>& reduce) const {
  if (onMesh_.mesh && onMesh_.mesh->shards() > 1) {
    reduce(std::array{chunksAsPayload()});
    return;
  }
  // Lets any thread write to Parameters and inference tensors, whatever mode the caller was in.
  const c10::InferenceMode inference;

  std::vector<std::pair<DType, std::vector<const at::Tensor*>>> byType;
  int64_t flatBytes = 0;
  for (const at::Tensor& tensor : tensors_) {
    const DType dtype = dtypeOf(tensor).value_or(DType::F32);
    auto group = std::ranges::find(byType, dtype, [](const auto& entry) { return entry.first; });
    if (group == byType.end()) {
      group = byType.insert(group, {dtype, {}});
      flatBytes += kSliceAlignment;
    }
    group->second.push_back(&tensor);
    flatBytes += static_cast<int64_t>(tensor.nbytes());
  }

  // Packing all of the tensors or none keeps the schedules from wanting the flat buffer as well.
  const bool pack = !std::ranges::all_of(tensors_, isFlat);
  std::byte* flat = pack ? context.flat.reserve(flatBytes) : nullptr;
  std::vector<std::pair<const at::Tensor*, at::Tensor>> packed;
  std::vector<Payload> payloads;
  int64_t offset = 0;
  for (const auto& [dtype, members] : byType) {
    Payload& payload = payloads.emplace_back(dtype);
    payload.reserve(members.size());
    for (const at::Tensor* tensor : members) {
      auto* data = pack ? flat + offset + payload.bytes(payload.size())
                        : static_cast<std::byte*>(tensor->data_ptr());
      payload.addLayer(data, realLength(*tensor));
      if (pack && tensor->numel() > 0) {
        packed.emplace_back(tensor, tensorAt(data, tensor->sizes(), tensor->options()));
        packed.back().second.copy_(*tensor);
      }
    }
    offset += roundUp(payload.bytes(payload.size()), kSliceAlignment);
  }

  reduce(payloads);
  for (const auto& [tensor, copy] : packed) {
    tensor->copy_(copy);
  }
}

}  // namespace adasum
