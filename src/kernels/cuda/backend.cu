#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAStream.h>
#include <cuda_runtime.h>

#include "kernels/cuda/launches.h"
#include "kernels/cuda_build.h"

namespace rankone::kernels {
namespace cuda {
namespace {

extern __shared__ __align__(16) unsigned char shared_memory[];

struct DeviceCta {
  __device__ int64_t index() const { return blockIdx.x; }

  template <class T>
  __device__ T* shared() const {
    return reinterpret_cast<T*>(shared_memory);
  }

  template <class Function>
  __device__ __forceinline__ void each_thread(const Function& function) const {
    function(static_cast<int>(threadIdx.x));
    __syncthreads();
  }
};

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, Kernel::kResidentCtas)
    run_kernel(const __grid_constant__ Kernel kernel) {
  DeviceCta cta;
  kernel(cta);
}

struct CudaLauncher {
  static int most_shared_bytes() {
    int bytes = 0;
    C10_CUDA_CHECK(cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin,
                                          c10::cuda::current_device()));
    return bytes;
  }

  template <class Kernel>
  static void launch(const Kernel& kernel, int64_t ctas, int64_t shared_bytes) {
    constexpr int64_t kSharedBytesWithoutAsking = int64_t{48} << 10;
    if (shared_bytes > kSharedBytesWithoutAsking) {
      C10_CUDA_CHECK(cudaFuncSetAttribute(
          run_kernel<Kernel>, cudaFuncAttributeMaxDynamicSharedMemorySize, most_shared_bytes()));
    }
    run_kernel<<<ctas, Kernel::kThreads, shared_bytes, c10::cuda::getCurrentCUDAStream()>>>(kernel);
    C10_CUDA_KERNEL_LAUNCH_CHECK();
  }
};

}  // namespace
}  // namespace cuda

CudaBuild cuda_build() { return {.toolkit = RANKONE_CUDA_VERSION, .why_absent = ""}; }

const Backend* cuda_backend() {
  static const cuda::LaunchingBackend<cuda::CudaLauncher> kBackend;
  cudaFuncAttributes attributes;
  const cudaError_t status =
      cudaFuncGetAttributes(&attributes, cuda::run_kernel<cuda::ScalingKernel<float>>);
  // The build may hold no code for this GPU, or be newer than its driver. Any other error is the
  // device's, and the user must see it.
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction ||
      status == cudaErrorUnsupportedPtxVersion || status == cudaErrorInsufficientDriver ||
      status == cudaErrorJitCompilerNotFound || status == cudaErrorJitCompilationDisabled) {
    static_cast<void>(cudaGetLastError());
    return nullptr;
  }
  C10_CUDA_CHECK(status);
  return &kBackend;
}

}  // namespace rankone::kernels
