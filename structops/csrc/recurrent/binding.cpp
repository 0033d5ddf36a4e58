// The recurrent kernels as operators in torch.ops.structops_cpu or structops_cuda.
// Derived in nbs/recurrent/12_layer.ipynb.
#include "common/binding/operator.h"

#include <array>

#include "recurrent/kernels.h"

namespace structops::recurrent {
namespace {

struct Arguments : Reals<Optional> {
  Optional mask, skip_connect, reset, skip_reset;
  bool reverse, keep;
};

struct Results {
  Tensor output, last_c, reserve;
};

// Calls visit(x.input, y.input), then visit(x.h, y.h), and so on in the schema's order.
template <class X, class Y, class Visit>
void for_each_real(Reals<X>& x, const Reals<Y>& y, Visit visit) {
  visit(x.input, y.input), visit(x.h, y.h), visit(x.w_ih, y.w_ih), visit(x.w_hh, y.w_hh);
  visit(x.c, y.c), visit(x.hidden_skip, y.hidden_skip), visit(x.b_ih, y.b_ih);
  visit(x.b_hh, y.b_hh), visit(x.noise_in, y.noise_in), visit(x.noise_hidden, y.noise_hidden);
  visit(x.w_hr, y.w_hr), visit(x.gain_ih, y.gain_ih), visit(x.gain_hh, y.gain_hh);
  visit(x.gain_c, y.gain_c), visit(x.b_c, y.b_c);
}

// One call: checks its arguments, and keeps alive the contiguous tensors that kernels see.
class Call {
 public:
  explicit Call(const Arguments& a) : a_(a), input_(checked(*a.input)), device_(input_) {
    const int64_t G = gates_ = a.c ? kLstmGates : kGruGates;
    transposed_ = a.w_ih->dim() == 2;
    STRUCTOPS_REQUIRE(transposed_ || a.w_ih->dim() == 3);
    const int64_t H = width_ = transposed_ ? a.w_ih->size(0) / G : a.w_ih->size(2);
    STRUCTOPS_REQUIRE(!a.w_hr || (a.c && !a.hidden_skip && a.w_hr->dim() == 2));
    outputs_ = a.w_hr ? a.w_hr->size(0) : H;
    STRUCTOPS_REQUIRE(H >= 1 && outputs_ >= 1);
    depth_ = a.hidden_skip ? 2 * H : outputs_;
    const Shape all = shape_of(input_);
    batch_.assign(all.begin() + 1, all.end() - 1);
    const auto weights = [&](int64_t depth) {
      return transposed_ ? Shape{G * H, depth} : Shape{G, depth, H};
    };
    const Shape state = shape({}, {H}), bias = transposed_ ? Shape{G * H} : Shape{G, H};
    require(a.h, shape({}, {outputs_})), require(a.c, state), require(a.hidden_skip, state);
    require(a.w_ih, weights(all.back()), /*may_be_half=*/true);
    require(a.w_hh, weights(depth_), /*may_be_half=*/true);
    require(a.b_ih, bias), require(a.b_hh, bias), require(a.gain_ih, bias),
        require(a.gain_hh, bias);
    if (a.noise_in) require(a.noise_in, shape({G}, {all.back()}));
    if (a.noise_hidden) require(a.noise_hidden, shape({G}, {depth_}));
    if (a.w_hr) require(a.w_hr, {outputs_, H});
    if (a.gain_c) require(a.gain_c, {H}), require(a.b_c, {H});
    STRUCTOPS_REQUIRE(!a.gain_ih == !a.gain_hh && !a.gain_c == !(a.gain_ih && a.c) &&
                      (a.gain_c || !a.b_c));
    for (const Optional* tensor : {&a.mask, &a.reset, &a.skip_reset, &a.skip_connect}) {
      if (!*tensor) continue;
      require_together(**tensor, input_);
      STRUCTOPS_REQUIRE(shape_of(**tensor) == shape({all[0]}, {}));
      STRUCTOPS_REQUIRE(tensor == &a.skip_connect || (*tensor)->scalar_type() == ScalarType::Bool);
    }
    if (a.mask) mask_ = dense(*a.mask);
    if (a.reset) reset_ = dense(*a.reset);
    if (a.skip_reset) skip_reset_ = dense(*a.skip_reset);
    STRUCTOPS_REQUIRE(!a.skip_connect || a.hidden_skip);
    if (a.skip_connect) skips_ = indices_below(*a.skip_connect, all[0] + 1);
  }

  // The batch dimensions between others.
  Shape shape(Shape before, const Shape& after) const {
    before.insert(before.end(), batch_.begin(), batch_.end());
    before.insert(before.end(), after.begin(), after.end());
    return before;
  }

  Shape output_shape() const { return shape({input_.size(0)}, {outputs_}); }
  Shape last_c_shape() const { return shape({}, {a_.c ? width_ : 0}); }
  Shape reserve_shape(bool keep) const {
    return shape({keep ? input_.size(0) : 0}, {kept_rows(gates_, a_.gain_ih.has_value()), width_});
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
      Layer<T> layer{};
      for_each_real(layer, a_, [&](const T*& to, const Optional& from) { to = data<T>(from); });
      layer.steps = input_.size(0), layer.inputs = input_.size(input_.dim() - 1);
      layer.batch = input_.numel() / (layer.steps * layer.inputs);
      layer.width = width_, layer.outputs = outputs_, layer.depth = depth_;
      layer.gates = gates_, layer.kept = kept_rows(gates_, a_.gain_ih.has_value());
      layer.transposed = transposed_;
      layer.first = a_.reverse ? layer.steps - 1 : 0;
      layer.last = a_.reverse ? 0 : layer.steps - 1;
      layer.ahead = a_.reverse ? -1 : 1;
      const auto flags = [](const Optional& x) { return x ? read<uint8_t>(*x) : nullptr; };
      layer.mask = flags(mask_), layer.reset = flags(reset_), layer.skip_reset = flags(skip_reset_);
      layer.skip_connect = skips_ ? read<int64_t>(*skips_) : nullptr;
      layer.output = data<T>(output), layer.reserve = data<T>(reserve);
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

  const Arguments& a_;
  const Tensor& input_;
  Device device_;
  int gates_;
  bool transposed_;
  int64_t width_, outputs_, depth_;
  Shape batch_;
  Optional mask_, reset_, skip_reset_, skips_;
  std::vector<Tensor> held_;
};

Results run_forward(const Arguments& a, bool keep) {
  Call call(a);
  const Tensor output = call.result(call.output_shape()), last_c = call.result(call.last_c_shape());
  const Tensor reserve = call.result(call.reserve_shape(keep));
  call.run(output, reserve, [&](auto zero, const auto& layer, auto& host, Executor on) {
    forward<decltype(zero)>(layer, written<decltype(zero)>(last_c), host, on);
  });
  return {output, last_c, reserve};
}

// A schema goes by position. STRUCTOPS_ARGUMENTS is the one place where its values get their names.
#define STRUCTOPS_SCHEMA                                                               \
  "Tensor input, Tensor h, Tensor w_ih, Tensor w_hh, Tensor? c, Tensor? hidden_skip, " \
  "Tensor? b_ih, Tensor? b_hh, Tensor? noise_in, Tensor? noise_hidden, Tensor? w_hr, " \
  "Tensor? gain_ih, Tensor? gain_hh, Tensor? gain_c, Tensor? b_c, Tensor? mask, "      \
  "Tensor? skip_connect, Tensor? reset, Tensor? skip_reset, bool reverse, bool keep"
#define STRUCTOPS_PARAMETERS                                                                 \
  Tensor input, Tensor h, Tensor w_ih, Tensor w_hh, Optional c, Optional hidden_skip,        \
      Optional b_ih, Optional b_hh, Optional noise_in, Optional noise_hidden, Optional w_hr, \
      Optional gain_ih, Optional gain_hh, Optional gain_c, Optional b_c, Optional mask,      \
      Optional skip_connect, Optional reset, Optional skip_reset, bool reverse, bool keep
#define STRUCTOPS_ARGUMENTS                                                           \
  Arguments {                                                                         \
    {input,        h,    w_ih,    w_hh,    c,      hidden_skip, b_ih, b_hh, noise_in, \
     noise_hidden, w_hr, gain_ih, gain_hh, gain_c, b_c},                              \
        mask, skip_connect, reset, skip_reset, reverse, keep                          \
  }

auto layer(STRUCTOPS_PARAMETERS) {
  const Results results = run_forward(STRUCTOPS_ARGUMENTS, keep);
  return std::tuple(results.output, results.last_c, results.reserve);
}
STRUCTOPS_BIND(layer, "recurrent_layer", "(" STRUCTOPS_SCHEMA ") -> (Tensor, Tensor, Tensor)");

#define STRUCTOPS_FOUR "Tensor?, Tensor?, Tensor?, Tensor?"

// The reserve has no gradient, nor have the flags and the skips.
auto layer_backward(Gradient d_output, Gradient d_last_c, Gradient, STRUCTOPS_PARAMETERS,
                    Tensor output, Tensor, Tensor reserve, int64_t needs) {
  const Arguments a = STRUCTOPS_ARGUMENTS;
  Call call(a);
  call.require(d_output, call.output_shape());
  call.require(d_last_c, call.last_c_shape());
  call.require(output, call.output_shape());
  call.require(reserve, call.reserve_shape(keep));
  if (!keep) reserve = run_forward(a, /*keep=*/true).reserve;
  Reals<Gradient> d;
  for_each_real(d, a, [&](Gradient& gradient, const Optional& argument) {
    if (needs & 1 && argument) gradient = call.result(shape_of(*argument));
    needs >>= 1;
  });
  call.run(output, reserve, [&](auto zero, const auto& layer, auto& host, Executor on) {
    using T = decltype(zero);
    Gradients<T> gradients{};
    for_each_real(gradients, d, [](T*& to, const Gradient& from) { to = written<T>(from); });
    gradients.output = call.data<T>(d_output), gradients.last_c = call.data<T>(d_last_c);
    backward<T>(layer, gradients, host, on);
  });
  if (d.w_ih) d.w_ih = contiguous_as(*d.w_ih, w_ih.scalar_type());
  if (d.w_hh) d.w_hh = contiguous_as(*d.w_hh, w_hh.scalar_type());
  return std::tuple(d.input, d.h, d.w_ih, d.w_hh, d.c, d.hidden_skip, d.b_ih, d.b_hh, d.noise_in,
                    d.noise_hidden, d.w_hr, d.gain_ih, d.gain_hh, d.gain_c, d.b_c, Gradient(),
                    Gradient(), Gradient(), Gradient());
}
STRUCTOPS_BIND(layer_backward, "recurrent_layer_vjp",
               "(Tensor? d_output, Tensor? d_last_c, Tensor? d_reserve, " STRUCTOPS_SCHEMA
               ", Tensor output, Tensor last_c, Tensor reserve, int needs) -> (" STRUCTOPS_FOUR
               ", " STRUCTOPS_FOUR ", " STRUCTOPS_FOUR ", " STRUCTOPS_FOUR
               ", Tensor?, Tensor?, Tensor?)");

}  // namespace
}  // namespace structops::recurrent
