// Tells couloir's checks of torch's operators and their tensors.
//
// It listens to the dispatcher, as the profiler does. torch_npu's own hook would miss the CPU and every custom operator,
// and has room for only one listener.

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <ATen/record_function.h>

#include <algorithm>
#include <atomic>
#include <string_view>

#include "torch_operators.h"

namespace {

using Operands = c10::SmallVector<couloir_operand, 8>;

std::atomic<void *(*)(int)> current_npu_stream{nullptr};
std::atomic<void (*)()> after_npu_operator{nullptr};
std::atomic<bool> follows_cpu{false}, checks_before{false};
// What one of torch's own kernels calls is its own business.
thread_local bool is_in_aten = false;

struct Call final : at::ObserverContext {
    Operands operands;
};

// An operand is marked as written if it has any element that could be.
void gather(const c10::IValue &value, Operands &operands) {
    if (value.isList())
        for (const c10::IValue &item : value.toListRef()) gather(item, operands);
    bool is_tensor = value.isTensor() && value.toTensor().defined() && value.toTensor().has_storage();
    if (!is_tensor && !value.isStorage()) return;
    try {
        const c10::DataPtr &data = is_tensor ? value.toTensor().storage().data_ptr() : value.toStorage().data_ptr();
        if (data.get() == nullptr) return;
        // A subclass in Python would notice the question. The operators that it runs are heard of anyway.
        bool is_plain = is_tensor && !value.toTensor().unsafeGetTensorImpl()->is_python_dispatch();
        bool has_elements = is_plain && value.toTensor().numel() > 0;
        if (auto *stream_of = data.device().is_privateuseone() ? current_npu_stream.load() : nullptr)
            operands.push_back({data.get(), stream_of(data.device().index()), true, has_elements});
        if (data.device().is_cpu() && follows_cpu) operands.push_back({data.get(), nullptr, false, has_elements});
    } catch (const c10::Error &) {
        // Some kinds of tensor refuse to say where their data is.
    }
}

// Whether a subclass in Python will run the operator, by calling others.
bool is_subclass(const c10::IValue &value) {
    if (value.isList()) return std::any_of(value.toListRef().begin(), value.toListRef().end(), is_subclass);
    return value.isTensor() && value.toTensor().unsafeGetTensorImpl()->is_python_dispatch();
}

bool is_aten(std::string_view name) { return name.substr(0, 6) == "aten::"; }

bool has(std::string_view name, std::string_view part) { return name.find(part) != name.npos; }

std::unique_ptr<at::ObserverContext> begin(const at::RecordFunction &function) {
    // torch also marks the call of a subclass's `__torch_dispatch__`, which is no operator.
    if (is_in_aten || std::string_view(function.name()) == "PythonSubclass") return nullptr;
    auto call = std::make_unique<Call>();
    for (const c10::IValue &input : function.inputs()) gather(input, call->operands);
    for (couloir_operand &input : call->operands) input.is_written = false;
    couloir_python_begin_operator(function.name(), call->operands.data(), checks_before ? call->operands.size() : 0);
    is_in_aten = is_aten(function.name()) && std::none_of(function.inputs().begin(), function.inputs().end(), is_subclass);
    return call;
}

void end(const at::RecordFunction &function, at::ObserverContext *context) {
    if (context == nullptr) return;
    is_in_aten = false;
    std::string_view name = function.name();
    Operands &operands = static_cast<Call *>(context)->operands, outputs;
    for (const c10::IValue &output : function.outputs()) gather(output, outputs);

    // A write counts only if it is certain: see couloir_operand.
    bool overwrites = name == "aten::copy_" || name == "aten::fill_" || name == "aten::zero_";
    bool only_allocates = is_aten(name) && (has(name, "empty") || has(name, "resize"));
    bool is_view = is_aten(name) && name.back() != '_' && !outputs.empty() && !operands.empty();
    for (couloir_operand output : outputs) {
        auto input = std::find_if(operands.begin(), operands.end(), [&](auto &one) { return one.addr == output.addr; });
        is_view = is_view && input == operands.begin();
        if (input != operands.end()) {
            input->is_written |= overwrites && output.is_written;
        } else {
            output.is_written &= is_aten(name) && !only_allocates;
            operands.push_back(output);
        }
    }
    // These run no kernel, and would crowd those that do out of a block's story.
    bool is_idle = is_view || only_allocates || name == "aten::record_stream";
    couloir_python_end_operator(operands.data(), is_idle ? 0 : operands.size());
    if (auto *after = after_npu_operator.load()) after();
}

}  // namespace

void couloir_operators_follow(bool before, void *current_stream, void *abort_if_launch_failed) {
    if (current_stream == nullptr) {
        follows_cpu = true;
    } else {
        current_npu_stream = reinterpret_cast<void *(*)(int)>(current_stream);
        after_npu_operator = reinterpret_cast<void (*)()>(abort_if_launch_failed);
    }
    if (before) checks_before = true;
    [[maybe_unused]] static const at::CallbackHandle listening = at::addGlobalCallback(
        at::RecordFunctionCallback(begin, end).needsInputs(true).needsOutputs(true).scopes({at::RecordScope::FUNCTION}));
}
