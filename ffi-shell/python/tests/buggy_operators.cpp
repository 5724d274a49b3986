// Operators with the bugs that real kernels have had, for test_checks.py.

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty_like.h>
#include <torch/library.h>

#include <future>

namespace {

// Doubles `x`, and is wrong about where its output begins and ends by so many elements.
at::Tensor twice(const at::Tensor &x, int64_t before, int64_t after) {
    at::Tensor y = at::empty_like(x);
    volatile float *out = y.data_ptr<float>();
    for (int64_t i = -before; i < x.numel() + after; ++i) out[i] = 0 <= i && i < x.numel() ? 2 * x.data_ptr<float>()[i] : 1;
    return y;
}

// The sum of `x`, and of so many elements beside it.
double total(const at::Tensor &x, int64_t before, int64_t after) {
    const volatile float *in = x.data_ptr<float>();
    double sum = 0;
    for (int64_t i = -before; i < x.numel() + after; ++i) sum += in[i];
    return sum;
}

// Adds `x` to an output that it has forgotten to clear.
at::Tensor accumulate(const at::Tensor &x) {
    at::Tensor y = at::empty_like(x);
    for (int64_t i = 0; i < x.numel(); ++i) y.data_ptr<float>()[i] += x.data_ptr<float>()[i];
    return y;
}

std::future<double> queued;

// Queues work that reads the middle element of `x`, and perhaps writes to it, without keeping `x` alive.
void launch(const at::Tensor &x, bool writes) {
    volatile float *middle = x.data_ptr<float>() + x.numel() / 2;
    queued = std::async(std::launch::deferred, [=] {
        double seen = *middle;
        if (writes) *middle = 1;
        return seen;
    });
}

double finish() { return queued.get(); }

}  // namespace

TORCH_LIBRARY(buggy, library) {
    library.def("twice", twice);
    library.def("total", total);
    library.def("accumulate", accumulate);
    library.def("launch", launch);
    library.def("finish", finish);
}
