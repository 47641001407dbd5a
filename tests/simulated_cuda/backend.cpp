// A CUDA backend for the CPU build of torch. Its tensors say cuda:0 or cuda:1 and live in host memory.
//
// Every operator is served by `run_on_host`, which lowers the arguments to CPU tensors over the same
// memory, runs the CPU kernel, and lifts the results back. On the way it refuses what a GPU refuses, and
// reports what would make the host wait for one.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/baddbmm.h>
#include <ATen/ops/bmm.h>
#include <ATen/ops/mm.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/FakeGuardImpl.h>
#include <torch/library.h>

#include <atomic>
#include <set>

namespace {

using namespace c10;
using at::Generator;
using at::Tensor;
using Names = const std::set<std::string>;

constexpr int kDevices = 2;

// Operators that launch no kernel.
Names kFree = {"_reshape_alias", "as_strided", "empty", "empty_strided", "resize_", "set_", "unfold", "view"};
// Operators that wait for the device: for a value, for the size of their result, or for an error code.
Names kWaiting = {"_linalg_eigh", "_linalg_svd", "_local_scalar_dense", "_unique2", "bincount", "equal",
                  "masked_select", "nonzero", "repeat_interleave", "unique_consecutive", "unique_dim"};
// Operators that, like the pointwise ones, take a CPU tensor of no dimensions as a number.
Names kTakingNumbers = {"_index_put_impl_", "fill_", "floor_divide", "index_fill_", "masked_fill_", "where"};
// Matrix products.
Names kProducts = {"addmm", "addmm_", "baddbmm", "baddbmm_", "bmm", "mm"};

impl::FakeGuardImpl<kCUDA> current;  // keeps each thread's current device
std::atomic<int64_t> launches;
bool has_float64 = true;
void (*report_wait)(const char* cause) = nullptr;

// Memory

std::atomic<int64_t> allocated[kDevices], peak[kDevices];

// What a device's storage owns: the host's storage that holds its bytes, charged to the device.
struct Allocation {
  Storage host;
  DeviceIndex index;
  int64_t bytes;

  Allocation(const Storage& host, DeviceIndex index) : host(host), index(index), bytes(host.nbytes()) {
    peak[index] = std::max<int64_t>(peak[index], allocated[index] += bytes);
  }
  ~Allocation() { allocated[index] -= bytes; }
};

DataPtr allocate(const Storage& host, Device device) {
  auto release = [](void* allocation) { delete static_cast<Allocation*>(allocation); };
  return {host.mutable_data(), new Allocation(host, device.index()), release, device};
}

const Storage& host_of(const Storage& storage) {
  return static_cast<Allocation*>(storage.data_ptr().get_context())->host;
}

// A tensor that is laid out like `like`, over another storage.
Tensor alias(Storage storage, const Tensor& like) {
  DispatchKeySet keys(storage.device().is_cuda() ? DispatchKey::CUDA : DispatchKey::CPU);
  auto result = at::detail::make_tensor<TensorImpl>(std::move(storage), keys, like.dtype());
  result.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  result._set_conj(like.is_conj());
  result._set_neg(like.is_neg());
  return result;
}

// Random numbers

struct DeviceGenerator : GeneratorImpl {
  Generator host = at::detail::createCPUGenerator();

  explicit DeviceGenerator(DeviceIndex index)
      : GeneratorImpl(Device(kCUDA, index), DispatchKeySet(DispatchKey::CUDA)) {}

  uint64_t seed() override { return host.seed(); }
  uint64_t current_seed() const override { return host.current_seed(); }
  void set_current_seed(uint64_t seed) override { host.set_current_seed(seed); }
  uint64_t get_offset() const override { return 0; }
  void set_offset(uint64_t) override {}
  intrusive_ptr<TensorImpl> get_state() const override { return host.get_state().getIntrusivePtr(); }
  void set_state(const TensorImpl& state) override { host.unsafeGetGeneratorImpl()->set_state(state); }
  GeneratorImpl* clone_impl() const override {
    auto copy = new DeviceGenerator(device().index());
    copy->host = host.clone();
    return copy;
  }
};

DeviceGenerator* default_generators[kDevices];

// While this lives, a CPU kernel that is given no generator draws from the device's default one.
struct DrawingOn {
  Generator device, host = at::detail::getDefaultCPUGenerator();

  explicit DrawingOn(DeviceIndex index) : device(default_generators[index]->host) { exchange(); }
  ~DrawingOn() { exchange(); }
  void exchange() {
    auto state = host.get_state();
    host.set_state(device.get_state());
    device.set_state(state);
  }
};

// Operators

// A matrix product of host tensors as cuBLAS has it: half precision is summed in float32, and then rounded to
// the operands' type or to `out_dtype`. The CPU has no kernel for the latter, and often a slow one for the former.
class Product {
 public:
  Product(const FunctionSchema& schema, ArrayRef<IValue> arguments)
      : schema_(schema), arguments_(arguments), adds_(has("beta")) {}

  bool runs_on_cpu_kernel() const { return !is_half() && !has("out_dtype"); }

  Tensor run() const {
    const auto own = left().scalar_type(), type = has("out_dtype") ? get("out_dtype").toScalarType() : own;
    TORCH_CHECK(right().scalar_type() == own, "mat1 and mat2 must have the same dtype");
    TORCH_CHECK(type == own || (type == kFloat && is_half()),
                "out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs");
    TORCH_CHECK(!adds_ || self().scalar_type() == type || self().scalar_type() == own,
                "self dtype must match either out_dtype or mat1 dtype");

    const Tensor total = sum(is_half() ? kFloat : own);
    if (!schema_.is_mutable()) return total.to(type);
    const Tensor target = has("out") ? get("out").toTensor() : self();
    TORCH_CHECK(target.scalar_type() == type, "Expected out tensor to have dtype ", type);
    if (target.sizes() != total.sizes()) target.resize_(total.sizes());
    return target.copy_(total);
  }

 private:
  Tensor sum(ScalarType wide) const {
    const Tensor a = left().to(wide), b = right().to(wide);
    const bool batched = schema_.name().find("bmm") != std::string::npos;
    if (!adds_) return batched ? at::bmm(a, b) : at::mm(a, b);
    const Scalar beta = get("beta").toScalar(), alpha = get("alpha").toScalar();
    return batched ? at::baddbmm(self().to(wide), a, b, beta, alpha) : at::addmm(self().to(wide), a, b, beta, alpha);
  }

  bool has(const char* name) const { return schema_.argumentIndexWithName(name).has_value(); }
  const IValue& get(const char* name) const { return arguments_[*schema_.argumentIndexWithName(name)]; }
  const Tensor& self() const { return arguments_[0].toTensor(); }
  const Tensor& left() const { return arguments_[adds_].toTensor(); }
  const Tensor& right() const { return arguments_[adds_ + 1].toTensor(); }
  bool is_half() const { return left().scalar_type() == kHalf || left().scalar_type() == kBFloat16; }

  const FunctionSchema& schema_;
  const ArrayRef<IValue> arguments_;
  const bool adds_;
};

// One call of an operator, from its arguments to its results.
class Call {
 public:
  explicit Call(const OperatorHandle& op)
      : op_(op), name_(op.schema().name().substr(strlen("aten::"))), copies_(name_ == "copy_") {}

  void run(Stack& stack) {
    const auto& arguments = op_.schema().arguments();
    const size_t first = stack.size() - arguments.size();
    for (size_t i = 0; i < arguments.size(); i++) {
      auto aliasing = arguments[i].alias_info();
      stack[first + i] = lower(stack[first + i], aliasing && aliasing->isWrite());
    }
    if (!kFree.count(name_)) launches++;
    if (report_wait && (waits_ || kWaiting.count(name_))) report_wait(name_.c_str());
    {
      impl::ExcludeDispatchKeyGuard below(autograd_dispatch_keyset_with_ADInplaceOrView | autocast_dispatch_keyset);
      std::optional<DrawingOn> drawing;
      if (op_.hasTag(at::Tag::nondeterministic_seeded)) drawing.emplace(device_->index());
      compute(stack, first);
    }
    for (auto& operand : operands_) {
      if (operand.written) follow(operand);
    }
    for (size_t i = first; i < stack.size(); i++) stack[i] = lift(stack[i]);
  }

 private:
  struct Operand {
    Tensor given, host;
    bool written;
  };

  void compute(Stack& stack, size_t first) {
    if (kProducts.count(name_)) {
      const Product product(op_.schema(), ArrayRef<IValue>(stack).slice(first));
      if (!product.runs_on_cpu_kernel()) {
        stack[first] = product.run();
        return stack.resize(first + 1);
      }
    }
    op_.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), &stack);
  }

  void use(Device device) {
    TORCH_CHECK(device.index() < kDevices, "CUDA error: invalid device ordinal");
    TORCH_CHECK(!device_ || *device_ == device || copies_, "Expected all tensors to be on the same device, ",
                "but found ", *device_, " and ", device, " in ", name_);
    device_ = device_.value_or(device);
  }

  IValue lower(const IValue& value, bool written) {
    if (value.isTensor()) return lower_tensor(value.toTensor(), written);
    if (value.isTensorList()) {
      List<Tensor> tensors;
      for (const auto& tensor : value.toTensorVector()) tensors.push_back(lower_tensor(tensor, written));
      return tensors;
    }
    if (value.isOptionalTensorList()) {
      List<std::optional<Tensor>> indices;
      for (const auto& index : value.toOptionalTensorVector()) indices.push_back(lower_index(index));
      return indices;
    }
    if (value.isStorage()) return host_of(storages_.emplace_back(value.toStorage()));
    if (value.isDevice() && value.toDevice().is_cuda()) {
      use(value.toDevice().has_index() ? value.toDevice() : current.getDevice());
      return Device(kCPU);
    }
    if (value.isGenerator()) {
      auto generator = value.toGenerator();
      TORCH_CHECK(generator.device().is_cuda(), "Expected a 'cuda' device type for generator but found 'cpu'");
      return generator.get<DeviceGenerator>()->host;
    }
    return value;
  }

  Tensor lower_tensor(const Tensor& tensor, bool written) {
    if (!tensor.defined()) return tensor;
    if (tensor.is_cuda()) {
      use(tensor.device());
      const auto& host = host_of(storages_.emplace_back(tensor.storage()));
      return operands_.emplace_back(tensor, alias(host, tensor), written).host;
    }
    bool number = tensor.unsafeGetTensorImpl()->is_wrapped_number() ||
        (tensor.dim() == 0 && !written && (op_.hasTag(at::Tag::pointwise) || kTakingNumbers.count(name_)));
    TORCH_CHECK(copies_ || number, "Expected all tensors to be on the same device, but found cuda and cpu in ", name_);
    waits_ |= copies_ && tensor.numel() > 0;
    return operands_.emplace_back(tensor, tensor, false).host;
  }

  // An index may be on the CPU, and is then copied. A mask has to be counted first.
  std::optional<Tensor> lower_index(const std::optional<Tensor>& index) {
    if (!index || !index->defined()) return index;
    waits_ |= index->is_cpu() || index->scalar_type() == kBool;
    return index->is_cpu() ? *index : lower_tensor(*index, false);
  }

  // The kernel may have resized what it wrote to, as with `out=`, or given it another storage.
  void follow(const Operand& operand) {
    auto& [given, host, _] = operand;
    auto storage = lift_storage(host.storage());
    if (storage.data() != host.storage().data()) {
      storage.set_data_ptr_noswap(allocate(host.storage(), storage.device()));
      storage.set_nbytes(host.storage().nbytes());
    }
    if (!storage.is_alias_of(given.storage())) given.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
    if (given.sizes() != host.sizes() || given.strides() != host.strides() ||
        given.storage_offset() != host.storage_offset()) {
      given.unsafeGetTensorImpl()->set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
    }
  }

  IValue lift(const IValue& value) {
    if (value.isTensor()) return lift_tensor(value.toTensor());
    if (!value.isTensorList()) return value;
    List<Tensor> tensors;
    for (const auto& tensor : value.toTensorVector()) tensors.push_back(lift_tensor(tensor));
    return tensors;
  }

  Tensor lift_tensor(const Tensor& result) {
    if (!result.defined()) return result;
    TORCH_CHECK_TYPE(has_float64 || result.scalar_type() != kDouble,
                     "Cannot convert a tensor to float64, as this device does not support it, in ", name_);
    for (const auto& operand : operands_) {
      if (operand.host.is_same(result)) return operand.given;
    }
    return alias(lift_storage(result.storage()), result);
  }

  Storage lift_storage(const Storage& host) {
    for (const auto& storage : storages_) {
      if (host_of(storage).is_alias_of(host)) return storage;
    }
    return storages_.emplace_back(Storage::use_byte_size_t(), host.nbytes(), allocate(host, *device_),
                                  GetCPUAllocator(), /*resizable=*/true);
  }

  const OperatorHandle& op_;
  const std::string name_;
  const bool copies_;  // the one operator that may cross devices
  bool waits_ = false;
  std::optional<Device> device_;
  std::vector<Operand> operands_;
  std::vector<Storage> storages_;
};

void run_on_host(const OperatorHandle& op, Stack* stack) { Call(op).run(*stack); }

struct Hooks : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool isPinnedPtr(const void*) const override { return false; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return kDevices; }
  Generator getNewGenerator(DeviceIndex index) const override {
    return at::make_generator<DeviceGenerator>(index < 0 ? current.getDevice().index() : index);
  }
};

}  // namespace

// What Python calls, through ctypes.
extern "C" {

void install() {
  impl::device_guard_impl_registry[static_cast<size_t>(kCUDA)] = &current;
  // Importing torch has made the hooks of a build without CUDA, for good. Ours take their place in memory.
  static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
}

void serve(const char* op) {
  static auto library = new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, __LINE__);
  library->impl(op, torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
}

void set_default_generator(DeviceGenerator* generator) { default_generators[generator->device().index()] = generator; }
void set_float64(bool supported) { has_float64 = supported; }
void set_wait_reporter(void (*reporter)(const char*)) { report_wait = reporter; }
int get_device() { return current.getDevice().index(); }
void set_device(int index) { current.setDevice(Device(kCUDA, index)); }
int64_t kernels_launched() { return launches; }
int64_t allocated_bytes(int index) { return allocated[index]; }
int64_t peak_bytes(int index) { return peak[index]; }
void reset_peak(int index) { peak[index] = allocated[index].load(); }
}
