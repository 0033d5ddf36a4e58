// The recurrent kernels as operators in torch.ops.structops_cpu or structops_cuda.
// Derived in nbs/recurrent/12_layer.ipynb.
#include "common/binding/operator.h"

#include <array>

#include "recurrent/kernels.h"

namespace structops::recurrent {
namespace {

// The arguments that have gradients, in the schema's order.
enum Name { kInput, kH, kWih, kWhh, kC, kHiddenSkip, kBih, kBhh, kNoiseIn, kNoiseHidden, kReals };
using Reals = std::array<Optional, kReals>;

// One call: checks its arguments, and keeps alive the contiguous tensors that kernels see.
class Call {
 public:
  Call(const Reals& reals, const Optional& mask, const Optional& skip_connect, bool reverse)
      : input_(checked(*reals[kInput])), device_(input_), reals_(reals), reverse_(reverse) {
    STRUCTOPS_REQUIRE(reals[kWih]->dim() == 3 && reals[kWih]->size(2) >= 1);
    gates_ = reals[kC] ? kLstmGates : kGruGates;
    width_ = reals[kWih]->size(2);
    depth_ = reals[kHiddenSkip] ? 2 * width_ : width_;
    const Shape all = shape_of(input_);
    batch_.assign(all.begin() + 1, all.end() - 1);
    const Shape state = shape({}, {width_}), bias{gates_, width_};
    const Shape shapes[] = {
        all,  state, {gates_, all.back(), width_},  {gates_, depth_, width_}, state, state,
        bias, bias,  shape({gates_}, {all.back()}), shape({gates_}, {depth_})};
    for (int i = 0; i < kReals; ++i) require(reals[i], shapes[i], i == kWih || i == kWhh);
    for (const Optional& tensor : {mask, skip_connect}) {
      if (!tensor) continue;
      require_together(*tensor, input_);
      STRUCTOPS_REQUIRE(shape_of(*tensor) == shape({all[0]}, {}));
    }
    STRUCTOPS_REQUIRE(!mask || mask->scalar_type() == ScalarType::Bool);
    if (mask) mask_ = dense(*mask);
    STRUCTOPS_REQUIRE(!skip_connect || reals[kHiddenSkip]);
    if (skip_connect) skips_ = indices_below(*skip_connect, all[0] + 1);
  }

  // The batch dimensions between others.
  Shape shape(Shape before, const Shape& after) const {
    before.insert(before.end(), batch_.begin(), batch_.end());
    before.insert(before.end(), after.begin(), after.end());
    return before;
  }

  Shape output_shape() const { return shape({input_.size(0)}, {width_}); }
  Shape last_c_shape() const { return shape({}, {reals_[kC] ? width_ : 0}); }
  Shape reserve_shape(bool keep) const {
    return shape({keep ? input_.size(0) : 0}, {kept_rows(gates_), width_});
  }

  void require(const Optional& tensor, const Shape& shape, bool may_be_half = false) const {
    if (!tensor) return;
    require_together(*tensor, input_);
    const ScalarType type = may_be_half ? compute_type(*tensor) : tensor->scalar_type();
    STRUCTOPS_REQUIRE(type == input_.scalar_type());
    STRUCTOPS_REQUIRE(shape_of(*tensor) == shape);
  }

  Tensor result(const Shape& shape) {
    return held_.emplace_back(empty(shape, input_.scalar_type(), input_));
  }

  template <class T>
  T* data(const Optional& tensor) {
    if (!tensor || tensor->numel() == 0) return nullptr;
    return const_cast<T*>(
        read<T>(held_.emplace_back(contiguous_as(*tensor, input_.scalar_type()))));
  }

  // Calls body(T{}, layer, host, executor).
  template <class Body>
  void run(const Tensor& output, const Tensor& reserve, Body body) {
    with_real(input_, [&](auto zero) {
      using T = decltype(zero);
      const auto real = [&](Name name) { return data<T>(reals_[name]); };
      const int64_t steps = input_.size(0), inputs = input_.size(input_.dim() - 1);
      const Layer<T> layer{steps,
                           input_.numel() / (steps * inputs),
                           inputs,
                           width_,
                           depth_,
                           gates_,
                           kept_rows(gates_),
                           reverse_ ? steps - 1 : 0,
                           reverse_ ? 0 : steps - 1,
                           reverse_ ? -1 : 1,
                           real(kInput),
                           real(kH),
                           real(kC),
                           real(kHiddenSkip),
                           real(kWih),
                           real(kWhh),
                           real(kBih),
                           real(kBhh),
                           real(kNoiseIn),
                           real(kNoiseHidden),
                           mask_ ? read<uint8_t>(*mask_) : nullptr,
                           skips_ ? read<int64_t>(*skips_) : nullptr,
                           data<T>(output),
                           data<T>(reserve)};
      Torch<T> host(*this);
      body(zero, layer, host, device_.executor());
    });
  }

 private:
  template <class T>
  struct Torch : Host<T> {
    explicit Torch(Call& owner) : call(owner) {}

    T* allocate(int64_t numbers) override { return written<T>(call.result({numbers})); }

    void multiply(const Product<T>& p) override {
      using torch::stable::detail::from;
      const Matrices<T> c{p.c, p.rows * p.columns, p.columns, 1};
      StableIValue stack[] = {from(view(p.a, p.count, p.rows, p.depth)),
                              from(view(p.b, p.count, p.depth, p.columns)),
                              from(view(c, p.count, p.rows, p.columns))};
      TORCH_ERROR_CODE_CHECK(torch_call_dispatcher("aten::bmm", "out", stack, TORCH_ABI_VERSION));
      torch::stable::detail::to<Tensor>(stack[0]);  // which releases the result
    }

    void sum_rows(const T* from, int64_t count, int64_t rows, int64_t columns, T* to) override {
      Tensor sums = view({to, columns, columns, 1}, count, 1, columns);
      const Shape dims{1};
      torch::stable::sum_out(sums, view({from, rows * columns, columns, 1}, count, rows, columns),
                             torch::headeronly::IntHeaderOnlyArrayRef(dims), true);
    }

    Tensor view(Matrices<T> stack, int64_t count, int64_t rows, int64_t columns) const {
      return call.view(stack.data, {count, rows, columns}, {stack.apart, stack.down, stack.across});
    }

    Call& call;
  };

  static const Tensor& checked(const Tensor& input) {
    require_real(input);
    STRUCTOPS_REQUIRE(on_this_device_type(input) && input.dim() >= 2 && input.numel() > 0);
    return input;
  }

  // A view of whichever held tensor contains this address.
  Tensor view(const void* start, std::array<int64_t, 3> sizes,
              std::array<int64_t, 3> strides) const {
    const uintptr_t bytes = input_.element_size();
    for (auto tensor = held_.rbegin(); tensor != held_.rend(); ++tensor) {
      const uintptr_t offset = uintptr_t(start) - uintptr_t(tensor->const_data_ptr());
      if (offset >= tensor->numel() * bytes) continue;
      AtenTensorHandle handle;
      TORCH_ERROR_CODE_CHECK(aoti_torch__reinterpret_tensor(
          tensor->get(), 3, sizes.data(), strides.data(), offset / bytes, &handle));
      return Tensor(handle);
    }
    throw std::logic_error("a structops kernel named memory that is not the call's");
  }

  const Tensor& input_;
  Device device_;
  const Reals& reals_;
  bool reverse_;
  int gates_;
  int64_t width_, depth_;
  Shape batch_;
  Optional mask_, skips_;
  std::vector<Tensor> held_;
};

using Results = std::tuple<Tensor, Tensor, Tensor>;

Results run_forward(const Reals& reals, const Optional& mask, const Optional& skip_connect,
                    bool reverse, bool keep) {
  Call call(reals, mask, skip_connect, reverse);
  const Tensor output = call.result(call.output_shape()), last_c = call.result(call.last_c_shape());
  const Tensor reserve = call.result(call.reserve_shape(keep));
  call.run(output, reserve, [&](auto zero, const auto& layer, auto& host, Executor on) {
    forward<decltype(zero)>(layer, written<decltype(zero)>(last_c), host, on);
  });
  return {output, last_c, reserve};
}

#define STRUCTOPS_PARAMETERS                                                                 \
  Tensor input, Tensor h, Tensor w_ih, Tensor w_hh, Optional c, Optional hidden_skip,        \
      Optional b_ih, Optional b_hh, Optional noise_in, Optional noise_hidden, Optional mask, \
      Optional skip_connect, bool reverse, bool keep
#define STRUCTOPS_REALS \
  Reals { input, h, w_ih, w_hh, c, hidden_skip, b_ih, b_hh, noise_in, noise_hidden }

#define STRUCTOPS_SCHEMA                                                               \
  "Tensor input, Tensor h, Tensor w_ih, Tensor w_hh, Tensor? c, Tensor? hidden_skip, " \
  "Tensor? b_ih, Tensor? b_hh, Tensor? noise_in, Tensor? noise_hidden, Tensor? mask, " \
  "Tensor? skip_connect, bool reverse, bool keep"

Results layer(STRUCTOPS_PARAMETERS) {
  return run_forward(STRUCTOPS_REALS, mask, skip_connect, reverse, keep);
}
STRUCTOPS_BIND(layer, "recurrent_layer", "(" STRUCTOPS_SCHEMA ") -> (Tensor, Tensor, Tensor)");

#define STRUCTOPS_FOUR "Tensor?, Tensor?, Tensor?, Tensor?"

// The reserve has no gradient, nor have the mask and the skips.
auto layer_backward(Gradient d_output, Gradient d_last_c, Gradient, STRUCTOPS_PARAMETERS,
                    Tensor output, Tensor, Tensor reserve, int64_t needs) {
  const Reals reals = STRUCTOPS_REALS;
  Call call(reals, mask, skip_connect, reverse);
  call.require(d_output, call.output_shape());
  call.require(d_last_c, call.last_c_shape());
  call.require(output, call.output_shape());
  call.require(reserve, call.reserve_shape(keep));
  if (!keep) reserve = std::get<2>(run_forward(reals, mask, skip_connect, reverse, true));
  std::array<Gradient, kReals + 2> d;
  for (int i = 0; i < kReals; ++i) {
    if (needs >> i & 1 && reals[i]) d[i] = call.result(shape_of(*reals[i]));
  }
  call.run(output, reserve, [&](auto zero, const auto& layer, auto& host, Executor on) {
    using T = decltype(zero);
    const auto to = [&](Name name) { return written<T>(d[name]); };
    backward<T>(
        layer,
        {call.data<T>(d_output), call.data<T>(d_last_c), to(kInput), to(kH), to(kWih), to(kWhh),
         to(kC), to(kHiddenSkip), to(kBih), to(kBhh), to(kNoiseIn), to(kNoiseHidden)},
        host, on);
  });
  for (const Name name : {kWih, kWhh}) {
    if (d[name]) d[name] = contiguous_as(*d[name], reals[name]->scalar_type());
  }
  return std::tuple_cat(d);
}
STRUCTOPS_BIND(layer_backward, "recurrent_layer_vjp",
               "(Tensor? d_output, Tensor? d_last_c, Tensor? d_reserve, " STRUCTOPS_SCHEMA
               ", Tensor output, Tensor last_c, Tensor reserve, int needs) -> (" STRUCTOPS_FOUR
               ", " STRUCTOPS_FOUR ", " STRUCTOPS_FOUR ")");

}  // namespace
}  // namespace structops::recurrent
