#include "binding/checks.h"

#include <charconv>
#include <stdexcept>

#include "binding/backend.h"

namespace detops::binding {
namespace {

template <class Items, class Describe>
std::string join(const Items& items, Describe describe) {
  std::string text;
  for (const auto& item : items) text += (text.empty() ? "" : ", ") + describe(item);
  return text;
}

std::string shape_text(Shape shape) {
  const auto describe = [](const Dim& dim) -> std::string {
    if (dim.size < 0) return dim.name;
    return (dim.name ? dim.name + std::string("=") : "") + std::to_string(dim.size);
  };
  return "[" + join(shape, describe) + "]";
}

std::string device_text(Device device) {
  if (device.type == aoti_torch_device_type_cpu()) return "cpu";
  if (device.type == aoti_torch_device_type_cuda()) return "cuda:" + std::to_string(device.index);
  return "another device";
}

bool matches(torch::headeronly::IntHeaderOnlyArrayRef sizes, Shape shape) {
  if (sizes.size() != shape.size()) return false;
  const int64_t* size = sizes.data();
  for (const Dim& dim : shape) {
    if (dim.size >= 0 && dim.size != *size) return false;
    ++size;
  }
  return true;
}

bool matches(DType dtype, Kind kind) {
  switch (kind) {
    case Kind::kFloating: return is_floating(dtype);
    case Kind::kInteger: return !is_floating(dtype) && dtype != DType::kBool;
    case Kind::kNumber: return dtype != DType::kBool;
    case Kind::kBool: return dtype == DType::kBool;
    default: return true;
  }
}

const char* requirement(Kind kind) {
  switch (kind) {
    case Kind::kFloating:
      return "be float16, bfloat16, float32 or float64 (convert it with .float())";
    case Kind::kInteger: return "have an integer dtype (convert it with .long())";
    case Kind::kBool: return "be bool (convert it with .bool())";
    default: return "have an integer or floating dtype";
  }
}

}  // namespace

View Input::broadcast(int position) const {
  View result = view;
  for (int i = 3; i > position; --i) result.stride[i] = result.stride[i - 1];
  result.stride[position] = 0;
  return result;
}

View Input::broadcast_to(int target_rank) const {
  Input result = *this;
  for (; result.rank < target_rank; ++result.rank) result.view = result.broadcast(0);
  return result.view;
}

Input Checks::tensor(const char* name, const Tensor& tensor, Kind kind, Shape shape,
                     Shape other_shape) {
  if (!tensor.defined()) fail(name, "be a tensor", "None");
  Device device;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(tensor.get(), &device.type));
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_index(tensor.get(), &device.index));
  if (!first_name_) {
    first_name_ = name;
    device_ = device;
  } else if (device.type != device_.type || device.index != device_.index) {
    fail(name, "be on " + device_text(device_) + " like " + first_name_, device_text(device));
  }

  const auto sizes = tensor.sizes();
  if (!matches(sizes, shape) && !(other_shape.size() && matches(sizes, other_shape))) {
    const std::string alternative = other_shape.size() ? " or " + shape_text(other_shape) : "";
    fail(name, "have shape " + shape_text(shape) + alternative,
         "[" + join(sizes, [](int64_t size) { return std::to_string(size); }) + "]");
  }

  int32_t code;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &code));
  const DTypeInfo* dtype = find_dtype(code);
  if (!dtype || !matches(dtype->dtype, kind)) {
    fail(name, requirement(kind),
         dtype ? dtype->name : torch::headeronly::toString(tensor.scalar_type()));
  }

  Input input;
  input.view.data = tensor.const_data_ptr();
  input.view.dtype = dtype->dtype;
  input.rank = static_cast<int>(sizes.size());
  const auto strides = tensor.strides();
  for (int i = 0; i < input.rank; ++i) {
    input.size[i] = sizes[i];
    input.view.stride[i] = strides[i];
  }
  return input;
}

int64_t Checks::in_range(const char* name, int64_t value, int64_t low, int64_t high) const {
  if (value < low) fail(name, "be at least " + std::to_string(low), std::to_string(value));
  if (value > high) fail(name, "be at most " + std::to_string(high), std::to_string(value));
  return value;
}

int Checks::position(const char* name, std::string_view value,
                     std::initializer_list<std::string_view> choices) const {
  for (const auto& choice : choices) {
    if (choice == value) return static_cast<int>(&choice - choices.begin());
  }
  const auto quoted = [](std::string_view text) { return "'" + std::string(text) + "'"; };
  fail(name, "be one of " + join(choices, quoted), quoted(value));
}

void Checks::fail(std::string_view name, std::string_view expected, std::string_view actual) const {
  std::string message = op_;
  message.append(": ").append(name).append(" must ").append(expected).append(", got ").append(
      actual);
  throw std::invalid_argument(message);
}

std::string number_text(double value) {
  char text[32];
  return {text, std::to_chars(text, text + sizeof(text), value).ptr};
}

}  // namespace detops::binding
